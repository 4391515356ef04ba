"""Puts the versions of accepted trials at the real paths, and keeps those that may be needed."""

import os
import shutil
import threading
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from gpusched._features.files import trees
from gpusched._features.files.sharing.history import LAST_WRITER, History
from gpusched._features.files.sharing.workspace import Workspace
from gpusched._features.files.sharing.writes import WriteLog, Writer
from gpusched._tracing.views import is_folder

Holders = Mapping[str, int]  # for each record, the trial whose value stands


class Store:
    """Its methods block. Hold `lock` while calling them, or while reading the real paths."""

    def __init__(self, folder: Path, log: WriteLog) -> None:
        self.lock = threading.Lock()
        self.histories: dict[str, History] = {}
        self._folder, self._log = folder, log
        self._holders: Holders = {}
        self._untold: dict[int, list[str]] = {}  # the files of trials whose callbacks are to come

    def _version(self, number: int, path: str) -> Path:
        return self._folder / str(number) / path.lstrip("/")

    def history(self, writer: Writer, path: str) -> History:
        """It begins with the trials that wrote the path while that was shared."""
        if path not in self.histories:
            earlier = [w for w in self._log.others(writer, path) if w.writes[path].replaces]
            earlier = [other for other in earlier if other.is_accepted]
            history = History({LAST_WRITER, *(earlier or [writer])[0].records})
            for other in earlier:
                history.add(other.number, other.records, has_read_it=False)
                history.placed = other.number
            if not earlier:
                return history
            self.histories[path] = history
        return self.histories[path]

    def commit(self, writer: Writer, workspace: Workspace, holders: Holders) -> list[str]:
        """Takes over an accepted trial's changes, and returns their paths."""
        self._holders, changes = holders, workspace.changes()
        for path in changes:
            own = workspace.place(path)
            if is_folder(str(own)):
                trees.link(own, Path(path))
            elif (start := workspace.appended_from(path)) is not None:
                _append(own, start, path)
            elif os.path.lexists(own) or not is_folder(path):
                history = self._add(writer, path, path in workspace.read)
                trees.move(own, self._version(writer.number, path))
                history.stored.add(writer.number)
                self._settle(path)
        for path in reversed(changes):
            if not os.path.lexists(workspace.place(path)) and is_folder(path):
                with suppress(OSError):  # it holds the files of others
                    os.rmdir(path)
        trees.remove(workspace.folder)
        return changes

    def adopt(self, writer: Writer, holders: Holders) -> None:
        """For a trial that ran alone on the real paths, after one with a higher number."""
        self._holders = holders
        for path, write in writer.writes.items():
            history = self.history(writer, path)
            if write.replaces and write.backup and history.placed is not None:
                trees.move(write.backup, self._version(history.placed, path))
                history.stored.add(history.placed)
                # Its reads were not seen, so only a record can show that its version must go.
                self._add(writer, path, not history.rules_with(writer.records) - {LAST_WRITER})
                history.placed = writer.number
                self._settle(path)

    def _add(self, writer: Writer, path: str, has_read_it: bool) -> History:
        history = self.histories[path] = self.history(writer, path)
        history.add(writer.number, writer.records, has_read_it)
        self._untold.setdefault(writer.number, []).append(path)
        return history

    def _settle(self, path: str) -> None:
        history = self.histories[path]
        candidates = history.candidates(self._holders)
        needed = {*candidates, *(n for n, paths in self._untold.items() if path in paths)}
        if candidates[0] in history.stored:
            self._place(path, candidates[0], needed)
        for number in history.stored - needed:
            self._version(number, path).unlink(missing_ok=True)
        history.stored &= needed

    def _place(self, path: str, number: int, needed: Set[int | None]) -> None:
        history = self.histories[path]
        if history.placed is not None and history.placed in needed:
            if os.path.lexists(path):
                trees.link(Path(path), self._version(history.placed, path))
            history.stored.add(history.placed)
        trees.move(self._version(number, path), Path(path))
        history.stored.remove(number)
        history.placed = number

    @contextmanager
    def showing(self, number: int) -> Iterator[None]:
        """While it lasts, the real paths hold what that trial would have left for its callbacks."""
        if number not in self._untold:
            yield
            return
        with self.lock:
            for path in self._untold[number]:
                history = self.histories[path]
                if number in history.stored and LAST_WRITER in history.rules:
                    self._place(path, number, {history.placed})
            try:
                yield
            finally:
                self.release(number)

    def release(self, number: int) -> None:
        """The trial has been told, so its versions stay only if they may have to."""
        for path in self._untold.pop(number, ()):
            self._settle(path)

    def close(self, completed: Set[int]) -> dict[str, Path]:
        """Removes the stored versions. Returns those that may belong at their paths instead."""
        doubtful = {}
        for path, history in self.histories.items():
            last = history.candidates(self._holders)[-1]
            if last in history.stored and completed <= history.writers:
                doubtful[path] = self._version(last, path)
        if not doubtful:
            shutil.rmtree(self._folder, ignore_errors=True)
        return doubtful


def _append(source: Path, start: int, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with source.open("rb") as own, open(path, "ab") as real:
        own.seek(start)
        shutil.copyfileobj(own, real)
