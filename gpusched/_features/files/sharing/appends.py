"""Knows which trial appended which part of a file, so that a discarded trial's can be cut out."""

import fcntl
import os
import re
import signal
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

from gpusched._features.files.sharing.writes import Writer

# For a program to open a file, add a line and close it. The second holds while they take longer.
_WRITE_SECONDS, _SHORT_WRITE_SECONDS = 1.0, 0.02
_NUMBER_FIELD = re.compile(rb"(^|[\s,;:=])[-+]?\d[\d.e+-]*($|[\s,;}])")
_LONGEST_HEADER = 2**16


@dataclass(eq=False)
class Part:
    """The bytes from `start` to the next part. It has several writers if their turns overlapped."""

    start: int
    writers: set[Writer | None]  # None stands for the script
    announced: float = 0.0  # when its last write was about to happen
    due: int = 0  # the least size of the file after that write


def _is_accepted(part: Part) -> bool:
    return all(writer is None or writer.is_accepted for writer in part.writers)


def is_open_for_writing(path: str) -> bool:
    """In any process. Only then is a read lease refused."""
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


def _header(path: str, start: int) -> bytes:
    """The line that starts there, unless it holds a number, as a table's rows do."""
    with suppress(OSError), open(path, "rb") as file:
        file.seek(start)
        line = file.readline(_LONGEST_HEADER)
        return line if line.endswith(b"\n") and not _NUMBER_FIELD.search(line) else b""
    return b""


class Appends:
    """Any thread may call it."""

    def __init__(self, inherited: Mapping[int, str]) -> None:
        """`inherited`: the files that the script holds open. Each write to them is announced."""
        self.inherited = {path: descriptor for descriptor, path in inherited.items()}
        self._parts: dict[str, list[Part]] = {}
        self._first: dict[str, tuple[int, int]] = {}  # its first size, and its lowest writer
        self._slow: set[str] = set()
        self._lock, self._script_turn = threading.Lock(), threading.Lock()
        self._no_callbacks = threading.Event()
        self._no_callbacks.set()

    def add(self, writer: Writer, path: str, count: int = 1) -> None:
        """Call it before the writer opens the file, or writes so many bytes to an inherited one."""
        if not self._no_callbacks.wait(self._patience(path)):
            self._slow.add(path)
        with self._lock:
            size, lowest = self._first.get(path, (_size(path), writer.number))
            self._first[path] = size, min(lowest, writer.number)
            parts = self._parts.setdefault(path, [])
            if not parts:
                parts.append(Part(_size(path), {None} if self._is_in_use(path) else set()))
            elif parts[-1].writers != {writer} and self._is_finished(path, parts[-1]):
                parts.append(Part(_size(path), set()))
            parts[-1].writers |= {writer} if self._no_callbacks.is_set() else {writer, None}
            parts[-1].announced, parts[-1].due = time.monotonic(), _size(path) + count

    def start_after(self, number: int, path: str) -> int | None:
        """Where the trials' lines begin, unless a trial before that one has added some."""
        size, lowest = self._first.get(path, (0, -1))
        return size if lowest >= number else None

    def _patience(self, path: str) -> float:
        return _SHORT_WRITE_SECONDS if path in self._slow else _WRITE_SECONDS

    def _is_in_use(self, path: str) -> bool:
        """Whether it may grow with no announcement."""
        return path not in self.inherited and is_open_for_writing(path)

    def _is_finished(self, path: str, part: Part) -> bool:
        """Waits a moment for its last writer, which may not even have opened the file yet."""
        while _size(path) < part.due or self._is_in_use(path):
            if time.monotonic() > part.announced + self._patience(path):
                self._slow.add(path)
                return not self._is_in_use(path)
            time.sleep((time.monotonic() - part.announced) / 10)
        self._slow.discard(path)
        if path in self.inherited and _size(path) > part.due:
            part.writers.add(None)
        return True

    @contextmanager
    def by_the_script(self) -> Iterator[None]:
        """Around callbacks, whose writes are not announced."""
        with self._script_turn:
            with self._lock:
                for path, parts in self._parts.items():
                    if parts[-1].writers != {None} and self._is_finished(path, parts[-1]):
                        parts.append(Part(_size(path), set()))
                    parts[-1].writers.add(None)
                self._no_callbacks.clear()
            try:
                yield
            finally:
                self._no_callbacks.set()

    def forget_accepted(self) -> None:
        with self._lock:
            for path, parts in [*self._parts.items()]:
                parts[:] = dropwhile(_is_accepted, parts)
                if not parts:
                    del self._parts[path]

    def mixed_with(self, discarded: Collection[Writer]) -> set[Writer]:
        """The open trials that must be discarded too, if these trials' lines are to be cut out."""
        found: set[Writer] = set()
        with self._lock:
            for path, parts in self._parts.items():
                writers = {each for each in parts[-1].writers if each and not each.is_accepted}
                is_written = _size(path) > parts[-1].start
                if is_written and writers == parts[-1].writers and writers.intersection(discarded):
                    found |= writers
        return found

    def repeats_header(self, writer: Writer, path: str) -> bool:
        """Whether the writer has added the table's header again, and that can be cut out."""
        with self._lock:
            own = [part for part in self._parts.get(path, ()) if writer in part.writers]
            if not own or not own[0].start or any(len(part.writers) > 1 for part in own):
                return False
            header = _header(path, own[0].start)
            row = own[0].start + len(header)
            has_row = row < _size(path) and not _header(path, row)
            return bool(header) and has_row and header == _header(path, 0)

    def cut(self, discarded: Collection[Writer], keep_in: Path) -> list[str]:
        """Moves what they appended to `keep_in`. Returns the files in which some of it stays."""
        lost = []
        with self._script_turn, self._lock:
            for path, parts in [*self._parts.items()]:
                if any(part.writers.intersection(discarded) for part in parts):
                    if not self._cut(path, parts, set(discarded), keep_in):
                        lost.append(path)
                    if not parts:
                        del self._parts[path]
        return lost

    def _cut(self, path: str, parts: list[Part], discarded: set[Writer], keep_in: Path) -> bool:
        """Returns whether nothing of theirs is left."""
        can_cut = self._is_finished(path, parts[-1]) and _size(path) >= parts[-1].start
        size, is_clean, spans, count = _size(path), True, [], 0
        for part, end in zip(parts, [*(each.start for each in parts[1:]), size], strict=True):
            start, part.start, part.due = part.start, part.start - count, part.due - count
            if part.writers <= discarded and can_cut:
                # Others have left the header out, since it was there.
                start = min(end, start or (len(_header(path, 0)) if end < size else 0))
                spans.append((start, end))
                count += end - start
                part.writers, part.due = {None}, 0
            elif part.writers & discarded:
                is_clean &= end <= start
                part.writers = part.writers - discarded | {None}
        if count:
            _remove_spans(path, spans, keep_in)
        if path in self.inherited and can_cut:
            with suppress(OSError):  # the script may have closed it
                if os.readlink(f"/proc/self/fd/{self.inherited[path]}") == path:
                    os.lseek(self.inherited[path], 0, os.SEEK_END)  # all trials share this offset
        is_theirs = any(path in w.writes and w.writes[path].before is None for w in discarded)
        if (
            is_theirs
            and can_cut
            and count == size
            and all(part.writers == {None} for part in parts)
        ):
            Path(path).unlink(missing_ok=True)
            parts.clear()
        return is_clean


def _remove_spans(path: str, spans: list[tuple[int, int]], keep_in: Path) -> None:
    """In place, since others hold the file open. The spans are in order."""
    with open(path, "r+b") as file, keep_in.open("ab") as kept:
        position = file.seek(spans[0][0])
        rest = bytearray()
        for start, end in spans:
            rest += file.read(start - position)
            kept.write(file.read(end - start))
            position = end
        rest += file.read()
        file.seek(spans[0][0])
        file.write(rest)
        file.truncate()
