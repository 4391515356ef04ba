"""Uploads the trials' logs and checkpoints to an artifact store whenever they change."""

import math
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from gpusched._engine.attempt import Attempt
from gpusched._engine.protocols import Hook
from gpusched._features.artifacts.store import CHECKPOINT, Artifacts, listing
from gpusched._model.errors import one_line
from gpusched._model.events import Notice
from gpusched._model.outcome import Outcome
from gpusched._model.units import counted
from gpusched._record import checkpoints
from gpusched._record.recorder import Recorder
from gpusched._record.trial_summary import UNFINISHED_CAUSES

_LOOK_SECONDS = 1.0
_LOG_SECONDS = 30.0  # a running trial's log changes all the time
_LONGEST_PAUSE = 30.0
_LAST_TRIES = 4
_PACKING_TRIES = 3
_SECONDS_WHEN_STOPPING = 60.0
_SILENT_WAIT_SECONDS = 3.0
UNSENT = ".not-uploaded"  # marks a trial's folder, so that a resumed run uploads it


@dataclass
class _TrialFiles:
    """What has been uploaded of one trial's files, and when to look at them again."""

    number: int
    is_final: bool = False
    was_emptied: bool = False  # --keep-checkpoints has emptied its checkpoint
    due: float = 0.0
    logs_due: float = 0.0
    sent: dict[str, checkpoints.Fingerprint] = field(default_factory=dict)


class Uploads(Hook):
    def __init__(
        self, store: Artifacts, recorder: Recorder, attach: Callable[[int, dict[str, str]], None]
    ) -> None:
        """`attach` gives a running trial system attributes. It is called from either thread."""
        assert recorder.summary.header
        self._store, self._attach = store, attach
        self._recorder, self._run = recorder, recorder.summary.header.run_id
        self._unsent: dict[int, _TrialFiles] = {}
        self._changed = threading.Condition()
        self._failures = 0  # in a row
        self._paused_until = 0.0
        self._deadline = math.inf
        self._is_awaited = self._is_closed = self._has_explained_wait = False
        self._thread = threading.Thread(target=self._work, name="gpusched-uploads", daemon=True)

        for number in recorder.summary.trials:
            if self._marker(number).exists():
                self._add(_TrialFiles(number, is_final=True))
        self._thread.start()

    async def before_attempt(self, attempt: Attempt) -> None:
        if attempt.index == 0:
            self._add(_TrialFiles(attempt.number, due=time.monotonic() + _LOOK_SECONDS))

    async def before_tell(self, number: int, outcome: Outcome) -> None:
        self._add(_TrialFiles(number, is_final=True))
        if outcome.cause in UNFINISHED_CAUSES:  # once told, another node may run it again
            await self._wait(lambda: number not in self._unsent)
        self._list_files(number)

    def on_emptied(self, number: int) -> None:
        """Removes the stored checkpoint, after --keep-checkpoints has emptied the local one."""
        self._add(_TrialFiles(number, is_final=True, was_emptied=True))

    def _list_files(self, number: int) -> None:
        with suppress(OSError):
            present = (
                name for name, p in self._paths(number).items() if checkpoints.fingerprint(p)
            )
            self._attach(number, dict(listing(self._run, number, name) for name in present))

    def on_halt(self, at_once: bool) -> None:
        seconds = 0 if at_once else _SECONDS_WHEN_STOPPING
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    async def after_run(self) -> None:
        for files in [*self._unsent.values()]:
            if not files.is_final:  # the run broke off
                self._add(_TrialFiles(files.number, is_final=True))
        await self._wait(lambda: not self._unsent)
        with self._changed:
            self._is_closed, left = True, len(self._unsent)
            self._changed.notify()
        if left:
            self._recorder.warn(
                f"The files of {counted(left, 'trial')} are not in the artifact store. They are "
                f"kept in {self._recorder.folder.path}, and `gpusched resume` uploads them."
            )
        else:
            self._thread.join()

    async def _wait(self, is_done: Callable[[], bool]) -> None:
        with self._changed:
            self._is_awaited, self._paused_until = True, 0.0
            self._changed.notify()
        limit, explain_at = self._failures + _LAST_TRIES, time.monotonic() + _SILENT_WAIT_SECONDS
        while not is_done() and self._failures < limit and time.monotonic() < self._deadline:
            await anyio.sleep(0.02)
            if time.monotonic() > explain_at and not self._has_explained_wait:
                self._has_explained_wait = True
                text = "Waiting for uploads to the artifact store. Ctrl-C twice skips them."
                self._recorder.write(Notice(text))

    def _add(self, files: _TrialFiles) -> None:
        with suppress(OSError):
            self._marker(files.number).parent.mkdir(parents=True, exist_ok=True)
            self._marker(files.number).touch()
        with self._changed:
            if earlier := self._unsent.get(files.number):
                files.sent = earlier.sent
            self._unsent[files.number] = files
            self._changed.notify()

    def _marker(self, number: int) -> Path:
        return self._recorder.folder.trial(number) / UNSENT

    def _paths(self, number: int) -> dict[str, Path]:
        folder = self._recorder.folder
        logs = (folder.output(number), folder.error(number))
        return {CHECKPOINT: folder.checkpoint(number)} | {path.name: path for path in logs}

    # ---- in the thread ----

    def _work(self) -> None:
        while files := self._next_due():
            began = time.monotonic()
            try:
                self._send(files)
            except Exception as error:
                self._note_failure(error)
            else:
                with self._changed:
                    if files.is_final and self._unsent[files.number] is files:
                        del self._unsent[files.number]
                        with suppress(OSError):
                            self._marker(files.number).unlink()
            now = time.monotonic()
            files.due = now + (0 if files.is_final else max(_LOOK_SECONDS, now - began))

    def _next_due(self) -> _TrialFiles | None:
        with self._changed:
            while not self._is_closed:
                files = min(self._unsent.values(), key=lambda p: p.due, default=None)
                wait = max(files.due, self._paused_until) - time.monotonic() if files else None
                if wait is not None and wait <= 0:
                    return files
                self._changed.wait(wait)
        return None

    def _note_failure(self, error: Exception) -> None:
        if not self._failures and not self._is_closed:
            self._recorder.warn(
                f"An upload of trial files failed, and will be tried again: {one_line(error)}"
            )
        pause = 0.5 if self._is_awaited else min(2.0 ** min(self._failures, 10), _LONGEST_PAUSE)
        self._failures, self._paused_until = self._failures + 1, time.monotonic() + pause

    def _send(self, files: _TrialFiles) -> None:
        with_logs = files.is_final or time.monotonic() >= files.logs_due
        for name, path in self._paths(files.number).items():
            if name == CHECKPOINT or with_logs:
                self._send_if_changed(files, name, path)
        if with_logs:
            files.logs_due = time.monotonic() + _LOG_SECONDS

    def _send_if_changed(self, files: _TrialFiles, name: str, path: Path) -> None:
        state, key = checkpoints.fingerprint(path), (self._run, files.number, name)
        if state == files.sent.get(name):
            return
        if not state:
            if name == CHECKPOINT and files.was_emptied:
                self._store.remove(*key)
            return
        if name == CHECKPOINT:
            state = self._send_folder(files.number, path)
        else:
            with path.open("rb") as file:
                self._store.write(*key, file)
        is_first, files.sent[name] = name not in files.sent, state
        if self._failures and not self._is_closed:
            self._recorder.write(Notice("Uploads work again."))
        self._failures = 0
        if is_first and not files.is_final:
            self._list_files(files.number)

    def _send_folder(self, number: int, directory: Path) -> checkpoints.Fingerprint:
        """Uploads a checkpoint as one archive, packed again if the trial wrote to it meanwhile."""
        with tempfile.TemporaryFile(dir=directory.parent) as file:
            for tries_left in reversed(range(_PACKING_TRIES)):
                file.seek(0)
                file.truncate()
                state = checkpoints.fingerprint(directory)
                with suppress(*([OSError] if tries_left else [])):  # a file went, or shrank
                    checkpoints.pack(directory, file)
                    if checkpoints.fingerprint(directory) == state:
                        break
            file.seek(0)
            self._store.write(self._run, number, CHECKPOINT, file)
        return state
