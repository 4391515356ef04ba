"""The trackers' part in a run: what trials take over from the script, and what they leave open."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from gpusched._engine.mailbox import SerialThread
from gpusched._engine.protocols import Hook
from gpusched._features.trackers.extension import PatchLibraries
from gpusched._features.trackers.mlflow_state import MlflowState
from gpusched._features.trackers.open_runs import END_RUNS, left_open
from gpusched._features.trackers.wandb_callback import (
    CallbackInTrial,
    InOrder,
    is_wandb_callback,
    unless_called_in_trial,
)
from gpusched._features.trackers.wandb_state import WandbState
from gpusched._model.errors import one_line
from gpusched._record.trial_summary import TrialSummary

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._study.parts import Parts

_LONGEST_WAIT = 60.0


@contextmanager
def trackers(search: "Search") -> Iterator[Callable[["Parts"], Hook]]:
    search.work.extensions += [PatchLibraries(), MlflowState.of_script()]
    if wandb := WandbState.of_script():
        search.work.extensions.append(wandb)
    callbacks = search.hooks.callbacks
    multirun = [c for c in callbacks if is_wandb_callback(c) and vars(c).get("_as_multirun")]
    search.work.extensions += [CallbackInTrial(callback, search.work) for callback in multirun]

    def make_hook(parts: "Parts") -> Hook:
        for index, callback in enumerate(callbacks):
            if callback in multirun:
                callbacks[index] = unless_called_in_trial(callback, parts.recorder.folder)
            elif is_wandb_callback(callback):
                callbacks[index] = InOrder(callback, parts.recorder.summary.trials.__contains__)
        return EndMlflowRuns(parts)

    yield make_hook
    for callback in callbacks:
        if isinstance(callback, InOrder):
            callback.release()


class EndMlflowRuns(Hook):
    """A trial that is killed cannot end its runs, which would be RUNNING for ever."""

    def __init__(self, parts: "Parts") -> None:
        self._recorder, self._disk_thread = parts.recorder, parts.disk_thread
        self._thread: SerialThread | None = None
        self._has_given_up = False

    async def during_run(self) -> None:
        for trial in list(self._recorder.summary.trials.values()):  # those of a killed run
            self._consider(trial)

    def after_tell(self, number: int) -> None:
        self._consider(self._recorder.summary.trials[number])

    def _consider(self, trial: TrialSummary) -> None:
        if trial.state != "COMPLETE" or len(trial.attempts) > 1:
            self._disk_thread.post(lambda: self._look(trial.number))

    def _look(self, number: int) -> None:
        if left_open(self._recorder.folder.trial(number)):
            if self._thread is None:  # a tracking server may be slow
                self._thread = SerialThread(self._disk_thread.mailbox)
                self._thread.serve_in_thread("mlflow")
            self._thread.post(lambda: self._end_runs(number))

    def _end_runs(self, number: int) -> None:
        found = {} if self._has_given_up else left_open(self._recorder.folder.trial(number))
        for (python, cwd, uri), notes in found.items():
            command = [python, "-c", END_RUNS, "KILLED", uri, *(note.name for note in notes)]
            try:
                ended = subprocess.run(
                    command,
                    cwd=cwd,
                    capture_output=True,
                    timeout=_LONGEST_WAIT,
                    start_new_session=True,
                )
                reason = ended.returncode and os.fsdecode(ended.stderr).strip().rpartition("\n")[2]
            except subprocess.TimeoutExpired:
                reason, self._has_given_up = "MLflow does not answer", True
            except OSError as error:
                reason = one_line(error)
            if reason != 0:
                self._recorder.warn(f"MLflow still shows trial {number}'s run as RUNNING: {reason}")
                continue
            with suppress(OSError):
                for note in notes:
                    note.unlink()
                notes[0].parent.rmdir()

    async def after_run(self) -> None:
        await self._disk_thread.call(self._close)

    def _close(self) -> None:
        if self._thread:
            self._thread.close()
