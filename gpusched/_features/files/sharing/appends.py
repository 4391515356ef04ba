"""Knows which trial appended which part of a file, so that a discarded trial's can be cut out."""

import fcntl
import os
import signal
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpusched._features.files.sharing.writes import Writer

_WRITE_SECONDS = 0.05  # for a program to open a file, add a line and close it


@dataclass(eq=False)
class Part:
    """The bytes from `start` to the next part. It has several writers if their turns overlapped."""

    start: int
    writers: set[Writer | None]  # None stands for the script
    opened: float = 0.0  # when the file was last opened for it
    size_then: int = 0


def _has_writer(path: str) -> bool:
    """Whether any process has it open for writing. Only then is a read lease refused."""
    try:
        with open(path, "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # which, unlike SIGIO, is ignored
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _size(path: str) -> int:
    with suppress(OSError):
        return os.path.getsize(path)
    return 0


def _is_finished(path: str, part: Part) -> bool:
    """Waits a moment for its last writer, which may not even have opened the file yet."""
    while time.monotonic() < part.opened + _WRITE_SECONDS:
        if _size(path) > part.size_then and not _has_writer(path):
            return True
        time.sleep(0.001)
    return not _has_writer(path)


class Appends:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Part]] = {}
        self._lock = threading.Lock()

    def add(self, writer: Writer, path: str) -> None:
        """Call it before the writer opens the file."""
        with self._lock:
            parts = self._parts.setdefault(path, [])
            if not parts:
                parts.append(Part(_size(path), {None} if _has_writer(path) else set()))
            elif parts[-1].writers != {writer} and _is_finished(path, parts[-1]):
                parts.append(Part(_size(path), set()))
            parts[-1].writers.add(writer)
            parts[-1].opened, parts[-1].size_then = time.monotonic(), _size(path)

    def before_callbacks(self) -> None:
        """What is appended from now on is the script's."""
        with self._lock:
            for path, parts in self._parts.items():
                if parts[-1].writers != {None} and not _has_writer(path):
                    parts.append(Part(_size(path), {None}))

    def forget_accepted(self) -> None:
        with self._lock:
            for path, parts in [*self._parts.items()]:
                while parts and all(w is None or w.is_accepted for w in parts[0].writers):
                    del parts[0]
                if not parts:
                    del self._parts[path]

    def cut(self, discarded: Collection[Writer], keep_in: Path) -> list[str]:
        """Moves what they appended to `keep_in`. Returns the files in which some of it stays."""
        with self._lock:
            lost = []
            for path, parts in [*self._parts.items()]:
                if any(part.writers.intersection(discarded) for part in parts):
                    if not _cut(path, parts, set(discarded), keep_in):
                        lost.append(path)
                    if not parts:
                        del self._parts[path]
            return lost


def _cut(path: str, parts: list[Part], discarded: set[Writer], keep_in: Path) -> bool:
    """Returns whether nothing of theirs is left."""
    size, is_clean = _size(path), True
    can_cut = size >= parts[-1].start and not _has_writer(path)
    for part in reversed(parts.copy()):
        later = parts[parts.index(part) + 1 :]
        end = later[0].start if later else size
        is_header = part.start == 0 and end < size  # others have left it out, since it was there
        if part.writers <= discarded and can_cut and not is_header:
            _remove_bytes(path, part.start, end, keep_in)
            size -= end - part.start
            for each in later:
                each.start -= end - part.start
            parts.remove(part)
        elif part.writers & discarded:
            is_clean &= end <= part.start
            part.writers = part.writers - discarded | {None}
    is_theirs = any(path in w.writes and w.writes[path].before is None for w in discarded)
    if is_theirs and not (parts or size):
        Path(path).unlink(missing_ok=True)
    return is_clean


def _remove_bytes(path: str, start: int, end: int, keep_in: Path) -> None:
    if start < end:
        with open(path, "r+b") as file, keep_in.open("ab") as kept:
            file.seek(start)
            kept.write(file.read(end - start))
            rest = file.read()
            file.seek(start)
            file.write(rest)
            file.truncate()
