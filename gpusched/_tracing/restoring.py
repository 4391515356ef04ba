"""Puts saved files back, also under the handles with which this process holds them open."""

import ctypes
import errno
import fcntl
import gc
import io
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import lexists

from gpusched._tracing import databases
from gpusched._tracing.views import is_folder, is_within

# A backup's trees, each with its files at their absolute paths: those that were removed or
# emptied, and those that were only opened for a change in place.
REPLACED, UPDATED = "replaced", "updated"
_CHUNK = 2**20
_ARCHIVES = "bz2", "gzip", "lzma", "tarfile", "zipfile"


@dataclass
class Handles:
    """How this process holds one file open for writing."""

    descriptors: list[int] = field(default_factory=list)
    streams: list[io.IOBase] = field(default_factory=list)
    is_mapped: bool = False
    is_managed: bool = False  # by a library that remembers the file's layout, as HDF5 does

    @property
    def is_native(self) -> bool:
        return not (self.streams or self.is_mapped)


def restore(
    backup: str,
    storages: Sequence[str],
    within: Sequence[str] = ("/",),
    goes_on: bool = False,
    displaced: str | None = None,
) -> list[str]:
    """Empties the backup into its places, and returns the paths of the files that had differed.

    A study's storage, which others may be writing, comes back only if it has lost trials.
    `goes_on`: this process will use its open files further. `displaced`: a folder in which to keep
    what has to make way.
    """
    restored, open_files = [], None
    for kind in (REPLACED, UPDATED):
        for path in _saved_files(f"{backup}/{kind}", "", within):
            copy = f"{backup}/{kind}{path}"
            if open_files is None:
                open_files = _open_for_writing() if goes_on else {}
            handles = open_files.get(path)
            if _needs_restoring(path, copy, handles, kind, storages):
                if displaced and lexists(path) and not is_folder(path):
                    os.makedirs(os.path.dirname(displaced + path), exist_ok=True)
                    shutil.copy2(path, displaced + path, follow_symlinks=False)
                _put_back(path, copy, handles, kind)
                restored.append(path)
            with suppress(FileNotFoundError):
                os.unlink(copy)
    return restored


def keep_regenerated(
    backup: str, is_from_setup: Callable[[str, int], bool], displaced: str
) -> dict[str, bool]:
    """Moves a saved file to `displaced` if it holds only the script's setup, which is now another.

    Trials must not read the old version of a config or a data set that the script has written anew.
    `is_from_setup` gets a path and its saved version's time in nanoseconds. The result has each
    such path, and whether its saved version was moved.
    """
    found = {}
    for path in _saved_files(f"{backup}/{REPLACED}", "", ("/",)):
        copy = f"{backup}/{REPLACED}{path}"
        are_files = all(os.path.isfile(each) and not os.path.islink(each) for each in (path, copy))
        if are_files and is_from_setup(path, os.stat(copy).st_mtime_ns):
            found[path] = not (databases.is_database(copy) or _begins_with(copy, path))
            if found[path]:
                os.makedirs(os.path.dirname(displaced + path), exist_ok=True)
                os.replace(copy, displaced + path)
    return found


def _saved_files(tree: str, folder: str, within: Sequence[str]) -> Iterator[str]:
    """Makes each folder again before it gives the files in it."""
    for name in sorted(os.listdir(tree + folder)) if is_folder(tree + folder) else ():
        path = f"{folder}/{name}"
        if not any(is_within(path, each) or is_within(each, path) for each in within):
            continue
        if not is_folder(tree + path):
            yield path
            continue
        if not is_folder(path):
            with suppress(FileNotFoundError):
                os.unlink(path)
            os.mkdir(path)
            shutil.copymode(tree + path, path)
        yield from _saved_files(tree, path, within)
        with suppress(OSError):  # it holds files that are not wanted yet
            os.rmdir(tree + path)


def _needs_restoring(
    path: str, copy: str, handles: Handles | None, kind: str, storages: Sequence[str]
) -> bool:
    if os.path.islink(copy):
        return not (os.path.islink(path) and os.readlink(path) == os.readlink(copy))
    if os.path.islink(path) or not os.path.isfile(path):
        return True
    if kind == UPDATED and path in storages:
        return databases.is_database(copy) and "trials" in databases.shrunk_tables(path, copy)
    if databases.is_database(copy):  # new rows stay: the script may hold their keys
        return kind == REPLACED or bool(databases.shrunk_tables(path, copy))
    if kind == REPLACED:
        return os.path.getsize(path) != os.path.getsize(copy) or not _begins_with(path, copy)
    return not ((handles and handles.is_managed) or _begins_with(path, copy))


def _begins_with(path: str, beginning: str) -> bool:
    with open(path, "rb") as whole, open(beginning, "rb") as start:
        while chunk := start.read(_CHUNK):
            if whole.read(len(chunk)) != chunk:
                return False
    return True


def _is_text(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.read(_CHUNK)


def _put_back(path: str, copy: str, handles: Handles | None, kind: str) -> None:
    if databases.is_database(copy):
        try:
            if (handles or kind == UPDATED) and databases.copy(copy, path):
                return
        except databases.Locked as locked:
            raise OSError(locked.errno, locked.strerror, path) from None
        for journal in set(databases.files_of(path)) - {path}:
            os.unlink(journal)
    if handles and not os.path.islink(copy):
        if handles.is_managed or (handles.is_native and not _is_text(copy)):
            raise OSError(errno.EBUSY, "a library has emptied it and holds it open", path)
        _write_under(handles, path, copy, moves_to_end=kind == REPLACED)
        return
    if is_folder(path):
        shutil.rmtree(path)
    try:
        os.replace(copy, path)
    except OSError as failure:
        if failure.errno != errno.EXDEV:
            raise
        with suppress(FileNotFoundError):
            os.unlink(path)
        shutil.copy2(copy, path, follow_symlinks=False)


def _write_under(handles: Handles, path: str, copy: str, moves_to_end: bool) -> None:
    with open(copy, "rb") as source, open(path, "r+b") as target:
        shutil.copyfileobj(source, target)
        if not handles.is_mapped:
            target.truncate()
        target.flush()
        os.fsync(target.fileno())
    if moves_to_end:
        for descriptor in handles.descriptors:
            os.lseek(descriptor, 0, os.SEEK_END)
        for stream in handles.streams:
            stream.seek(0, os.SEEK_END)


def _open_for_writing() -> dict[str, Handles]:
    """By path. It flushes them, so that no header which waits in a buffer is written later."""
    ctypes.CDLL(None).fflush(None)
    gc.unfreeze()  # or frozen objects would not be found
    kinds = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO
    streams: dict[int, list[io.IOBase]] = {}
    archived: set[int] = set()
    for each in gc.get_objects():
        with suppress(OSError, ValueError, AttributeError, TypeError):
            if issubclass(type(each), kinds) and each.writable() and each.seekable():
                each.flush()
                streams.setdefault(each.fileno(), []).append(each)
            elif type(each).__module__ in _ARCHIVES:
                parts = (part for part in vars(each).values() if isinstance(part, kinds))
                archived.update(part.fileno() for part in parts)
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        mapped = {line.rstrip("\n").split(maxsplit=5)[-1] for line in maps}
    found: dict[str, Handles] = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if (mode := fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE) == os.O_RDONLY:
                continue
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            handles = found.setdefault(path, Handles(is_mapped=path in mapped))
            handles.descriptors.append(descriptor)
            handles.streams += streams.get(descriptor, [])
            handles.is_managed |= descriptor in archived
            if mode == os.O_RDWR and descriptor not in streams:
                with open(f"/proc/self/fdinfo/{descriptor}") as facts:
                    handles.is_managed |= "\nlock:" in facts.read() or not handles.is_mapped
    return found
