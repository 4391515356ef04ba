"""Keeps the artifact store up with the trials' logs and checkpoints, from a thread of its own."""

import math
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from gpusched._record import archives
from gpusched._record.recorder import Recorder
from gpusched._study.artifacts import CHECKPOINT, Artifacts, listing
from gpusched._values.errors import one_line
from gpusched._values.events import Notice
from gpusched._values.units import counted

_LOOK_SECONDS = 1.0
_LOG_SECONDS = 30.0  # a running trial's log changes all the time
_LONGEST_PAUSE = 30.0
_LAST_TRIES = 4
_PACKING_TRIES = 3
_SECONDS_WHEN_STOPPING = 60.0
_UNSENT = ".not-uploaded"  # in a trial's folder, so that a resumed run knows


@dataclass
class _Parcel:
    """One trial's files."""

    number: int
    is_final: bool = False
    was_emptied: bool = False  # its checkpoint, by --keep-checkpoints
    due: float = 0.0
    logs_due: float = 0.0
    sent: dict[str, archives.Fingerprint] = field(default_factory=dict)


class Uploads:
    """Does nothing without a store."""

    def __init__(self, store: Artifacts | None, recorder: Recorder) -> None:
        assert recorder.summary.header
        self.store = store
        self.on_first_upload: Callable[[int], None] = lambda number: None  # in the thread
        self._recorder, self._run = recorder, recorder.summary.header.run_id
        self._parcels: dict[int, _Parcel] = {}
        self._changed = threading.Condition()
        self._failures = 0  # in a row
        self._paused_until = 0.0
        self._deadline = math.inf
        self._is_awaited = self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="gpusched-uploads", daemon=True)

    def begin(self) -> None:
        if self.store:
            for number in self._recorder.summary.trials:
                if self._marker(number).exists():
                    self.finish(number)
            self._thread.start()

    def follow(self, number: int) -> None:
        self._add(_Parcel(number, due=time.monotonic() + _LOOK_SECONDS))

    def finish(self, number: int, was_emptied: bool = False) -> None:
        """The trial's files will change no more."""
        self._add(_Parcel(number, is_final=True, was_emptied=was_emptied))

    def listings(self, number: int) -> dict[str, str]:
        paths = self._paths(number) if self.store else {}
        present = (name for name, path in paths.items() if archives.fingerprint(path))
        return dict(listing(self._run, number, name) for name in present)

    def hurry(self, at_once: bool) -> None:
        """The run is being stopped."""
        seconds = 0 if at_once else _SECONDS_WHEN_STOPPING
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    async def wait_for(self, number: int) -> None:
        await self._wait(lambda: number not in self._parcels)

    async def end(self) -> None:
        for parcel in [*self._parcels.values()]:
            if not parcel.is_final:  # the run broke off
                self.finish(parcel.number)
        await self._wait(lambda: not self._parcels)
        with self._changed:
            self._is_closed, left = True, len(self._parcels)
            self._changed.notify()
        if left:
            self._recorder.warn(
                f"The files of {counted(left, 'trial')} are not in the artifact store. They are "
                f"kept in {self._recorder.folder.path}, and `gpusched resume` uploads them."
            )
        elif self.store:
            self._thread.join()

    async def _wait(self, is_done: Callable[[], bool]) -> None:
        if not self.store:
            return
        with self._changed:
            self._is_awaited, self._paused_until = True, 0.0
            self._changed.notify()
        limit = self._failures + _LAST_TRIES
        while not is_done() and self._failures < limit and time.monotonic() < self._deadline:
            await anyio.sleep(0.02)

    def _add(self, parcel: _Parcel) -> None:
        if not self.store:
            return
        with suppress(OSError):
            self._marker(parcel.number).parent.mkdir(parents=True, exist_ok=True)
            self._marker(parcel.number).touch()
        with self._changed:
            if earlier := self._parcels.get(parcel.number):
                parcel.sent = earlier.sent
            self._parcels[parcel.number] = parcel
            self._changed.notify()

    def _marker(self, number: int) -> Path:
        return self._recorder.folder.trial(number) / _UNSENT

    def _paths(self, number: int) -> dict[str, Path]:
        folder = self._recorder.folder
        logs = (folder.output(number), folder.error(number))
        return {CHECKPOINT: folder.checkpoint(number)} | {path.name: path for path in logs}

    # ---- in the thread ----

    def _work(self) -> None:
        while parcel := self._next_due():
            began = time.monotonic()
            try:
                self._send(parcel)
            except Exception as error:
                self._note_failure(error)
            else:
                with self._changed:
                    if parcel.is_final and self._parcels[parcel.number] is parcel:
                        del self._parcels[parcel.number]
                        with suppress(OSError):
                            self._marker(parcel.number).unlink()
            now = time.monotonic()
            parcel.due = now + (0 if parcel.is_final else max(_LOOK_SECONDS, now - began))

    def _next_due(self) -> _Parcel | None:
        with self._changed:
            while not self._is_closed:
                parcel = min(self._parcels.values(), key=lambda p: p.due, default=None)
                wait = max(parcel.due, self._paused_until) - time.monotonic() if parcel else None
                if wait is not None and wait <= 0:
                    return parcel
                self._changed.wait(wait)
        return None

    def _note_failure(self, error: Exception) -> None:
        if not self._failures and not self._is_closed:
            self._recorder.warn(
                f"An upload of trial files failed, and will be tried again: {one_line(error)}"
            )
        pause = 0.5 if self._is_awaited else min(2.0 ** min(self._failures, 10), _LONGEST_PAUSE)
        self._failures, self._paused_until = self._failures + 1, time.monotonic() + pause

    def _send(self, parcel: _Parcel) -> None:
        with_logs = parcel.is_final or time.monotonic() >= parcel.logs_due
        for name, path in self._paths(parcel.number).items():
            if name == CHECKPOINT or with_logs:
                self._send_if_changed(parcel, name, path)
        if with_logs:
            parcel.logs_due = time.monotonic() + _LOG_SECONDS

    def _send_if_changed(self, parcel: _Parcel, name: str, path: Path) -> None:
        assert self.store
        state, key = archives.fingerprint(path), (self._run, parcel.number, name)
        if state == parcel.sent.get(name):
            return
        if not state:
            if name == CHECKPOINT and parcel.was_emptied:
                self.store.remove(*key)
            return
        if name == CHECKPOINT:
            state = self._send_folder(parcel.number, path)
        else:
            with path.open("rb") as file:
                self.store.write(*key, file)
        is_first, parcel.sent[name] = name not in parcel.sent, state
        if self._failures and not self._is_closed:
            self._recorder.write(Notice("Uploads work again."))
        self._failures = 0
        if is_first and not parcel.is_final:
            self.on_first_upload(parcel.number)

    def _send_folder(self, number: int, directory: Path) -> archives.Fingerprint:
        """Packed again if the trial wrote meanwhile, so that its files belong together."""
        assert self.store
        with tempfile.TemporaryFile(dir=directory.parent) as file:
            for tries_left in reversed(range(_PACKING_TRIES)):
                file.seek(0)
                file.truncate()
                state = archives.fingerprint(directory)
                with suppress(*([OSError] if tries_left else [])):  # a file went, or shrank
                    archives.pack(directory, file)
                    if archives.fingerprint(directory) == state:
                        break
            file.seek(0)
            self.store.write(self._run, number, CHECKPOINT, file)
        return state
