"""Finds and deletes files below a run folder. It follows no link and enters no other mount."""

import errno
import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpusched._record.folder import RunFolder

_FOLDER = os.O_RDONLY | os.O_DIRECTORY


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path  # from the run folder
    status: os.stat_result

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


@contextmanager
def _opened(root: Path, inside: Path) -> Iterator[int]:
    """Opens a folder name by name, so that a link anywhere on the way is an OSError."""
    descriptor = os.open(root, _FOLDER)
    try:
        for name in inside.parts:
            outer = descriptor
            descriptor = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=outer)
            os.close(outer)
        yield descriptor
    finally:
        os.close(descriptor)


def entries_below(root: Path, inside: Path) -> list[Entry]:
    """Lists what can be read below a folder, each folder before its content."""
    found, unread = [], [inside]
    device = root.stat().st_dev
    while unread:
        with suppress(OSError), _opened(root, folder := unread.pop()) as descriptor:
            for name in os.listdir(descriptor) if os.fstat(descriptor).st_dev == device else ():
                entry = Entry(folder / name, os.lstat(name, dir_fd=descriptor))
                found.append(entry)
                unread += [entry.path] * entry.is_folder
    return found


def has_later_change(entries: Sequence[Entry], folder: RunFolder, end: float) -> bool:
    """Whether someone has put or changed a file there since `end`, or since the run's last event.

    A file that is moved in keeps its mtime, but not its ctime. That says nothing where the whole
    folder has been copied, as the log's own ctime shows.
    """
    logs = [node.events.stat() for node in folder.nodes().values() if node.has_log()]
    limit = min(end, max(log.st_mtime for log in logs))
    is_original = all(log.st_ctime == log.st_mtime for log in logs)
    last = max(log.st_ctime for log in logs)
    return any(
        entry.status.st_mtime > limit or (is_original and entry.status.st_ctime > last)
        for entry in entries
    )


def linked_from(
    root: Path, kept: Mapping[int, Sequence[Entry]], every: Mapping[int, Sequence[Entry]]
) -> set[int]:
    """Finds the trials into whose folders the kept ones' links lead, directly or not."""
    trials, found, unread = root.resolve() / "trials", set(kept), list(kept)
    while unread:
        number = unread.pop()
        links = [e.path for e in every[number] if stat.S_ISLNK(e.status.st_mode)]
        for link in [*links, Path("trials", str(number), "checkpoint")]:
            for target in _steps_of(root.resolve() / link):
                name = (*target.parts, "")[len(trials.parts) :][:1]
                if target.is_relative_to(trials) and name[0].isdecimal():
                    new = {int(name[0])} & every.keys() - found
                    found |= new
                    unread += new
    return found


def _steps_of(link: Path) -> Iterator[Path]:
    """Yields where a link points, and where that leads in the end."""
    with suppress(OSError):
        target = link.parent / os.readlink(link)
        yield Path(os.path.realpath(target.parent), target.name)
        yield Path(os.path.realpath(target))


def size_of(entries: Sequence[Entry]) -> int:
    """Adds up the bytes that deleting frees. A file with a hard link elsewhere frees none."""
    files = {e.status.st_ino: e.status for e in entries if stat.S_ISREG(e.status.st_mode)}
    names = Counter(entry.status.st_ino for entry in entries)
    return sum(file.st_size for inode, file in files.items() if names[inode] >= file.st_nlink)


def delete(root: Path, entries: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
    """Deletes the entries that are unchanged. Returns those that are gone, and the errors."""
    gone, faults = [], []
    for entry in reversed(entries):
        name, then = entry.path.name, entry.status
        try:
            with _opened(root, entry.path.parent) as folder:
                now = os.lstat(name, dir_fd=folder)
                if entry.is_folder:
                    os.rmdir(name, dir_fd=folder)
                elif os.path.samestat(now, then) and now.st_mtime_ns == then.st_mtime_ns:
                    os.unlink(name, dir_fd=folder)
                else:
                    raise OSError(0, "it has changed meanwhile")
            gone.append(entry)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                faults.append(f"{root / entry.path}: {error.strerror}")
    return gone, faults
