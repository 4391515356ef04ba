"""The study's best trials, where this run did not run them."""

import copy
import time
from contextlib import suppress

import anyio
import optuna
from optuna.trial import FrozenTrial

from gpusched._engine.mailbox import SerialThread
from gpusched._engine.protocols import Hook
from gpusched._model.errors import one_line
from gpusched._model.events import BestElsewhere, OtherTrial
from gpusched._model.text import as_json
from gpusched._record.recorder import Recorder

_SHORTEST_PAUSE = 1.0
_SHARE = 0.02  # of the study thread's time, at most


class BestWatcher(Hook):
    """Logs the best trials as Optuna names them, so that views agree with `study.best_trial`."""

    def __init__(self, study: optuna.Study, recorder: Recorder, study_thread: SerialThread) -> None:
        """Copies the study before the run wraps its storage, so that no read is retried."""
        self._study, self._recorder, self._study_thread = copy.copy(study), recorder, study_thread
        self._described: set[int] = set()

    async def during_run(self) -> None:
        while True:
            took = await self._study_thread.call(self._timed_look)
            await anyio.sleep(max(_SHORTEST_PAUSE, took / _SHARE))

    async def after_run(self) -> None:
        try:
            await self._study_thread.call(self._look)
        except Exception as error:
            self._recorder.warn(
                "The study could not be read at the end, so a better trial from outside this run "
                f"may be missing here: {one_line(error)}"
            )

    def _timed_look(self) -> float:
        began = time.monotonic()
        with suppress(Exception):  # the last look tells of a storage that cannot be read
            self._look()
        return time.monotonic() - began

    def _look(self) -> None:
        """Reads the best trials, in the study's thread. Raises whatever the storage does."""
        run = self._recorder.summary
        if run.is_confirmation:  # its study is a copy of the search's, whose best is known
            return
        if why := run.waiting.get("storage"):
            raise ConnectionError(why)  # rather than wait for it once more
        found = [
            trial
            for trial in self._best()
            if trial.number not in run.trials or run.trials[trial.number].state != "COMPLETE"
        ]
        if [trial.number for trial in found] != list(run.elsewhere):
            new = tuple(
                OtherTrial(trial.number, tuple(trial.values), as_json(trial.params))
                for trial in found
                if trial.number not in self._described
            )
            self._described.update(trial.number for trial in new)
            self._recorder.write(BestElsewhere(tuple(trial.number for trial in found), new))

    def _best(self) -> list[FrozenTrial]:
        if len(self._study.directions) > 1:
            return self._study.best_trials
        try:
            return [self._study.best_trial]
        except ValueError:  # none is complete, or none is feasible
            return []
