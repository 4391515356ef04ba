"""The event log: one JSON object a line, only ever appended to."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from gpusched._model.errors import SetupError
from gpusched._model.events import FORMAT, Event, decode_event, encode_event


class LineFile:
    """Appends whole lines. A line that could not be written leaves no part of itself."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        self._unsynced = False
        size = os.fstat(self._descriptor).st_size
        if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
            self.append(b"\n")  # or the next line would be lost with the torn one

    def append(self, line: bytes) -> None:
        written = 0
        try:
            while written < len(line):
                written += os.write(self._descriptor, line[written:])
        except OSError as error:
            os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - written)
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self._unsynced = True

    @property
    def position(self) -> int:
        """Where the last line that was appended here ends."""
        return os.lseek(self._descriptor, 0, os.SEEK_CUR)

    def read_from(self, offset: int) -> bytes:
        size = os.fstat(self._descriptor).st_size
        return os.pread(self._descriptor, size - offset, offset) if size > offset else b""

    def reopen(self) -> None:
        """Opens the file that has taken its path, under the same descriptor: `sync` may use it."""
        new = os.open(self.path, os.O_RDWR | os.O_APPEND)
        os.dup2(new, self._descriptor, inheritable=False)
        os.close(new)

    def sync(self) -> None:
        if self._unsynced:
            self._unsynced = False
            os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class EventLog(LineFile):
    def write(self, event: Event) -> None:
        event.time = event.time or time.time()
        self.append(encode_event(event))


class EventReader:
    """Reads a log, live or finished. Damaged lines are skipped; an unfinished one is awaited."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> Iterator[Event]:
        """The events written since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                if self._offset == 0:
                    self._check_format(line)
                self._offset += len(line)
                if event := decode_event(line):
                    yield event

    def _check_format(self, first_line: bytes) -> None:
        try:
            version = json.loads(first_line)["format"]
        except (ValueError, KeyError, TypeError, RecursionError):
            return
        if isinstance(version, int) and version > FORMAT:
            raise SetupError(
                f"{self._path.parent} was written by a newer gpusched (format {version}; "
                f"this one reads up to format {FORMAT}). Upgrade gpusched to open it."
            )
