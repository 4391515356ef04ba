"""Holds back the jobs below a `wait` until all jobs above it have ended."""

from collections.abc import Sequence
from functools import cached_property

import optuna
from optuna.trial import TrialState

from gpusched._engine.protocols import Hook
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._study import compat
from gpusched._study.job_list import job_of
from gpusched._study.storage.proxy import real_storage


class Waits(Hook):
    def __init__(
        self, waits: Sequence[int], study: optuna.Study, run: RunSummary, rerun_failed: bool
    ) -> None:
        """`waits` holds the number of jobs above each `wait`."""
        self._waits, self._run, self._rerun_failed = waits, run, rerun_failed
        # A queue's study is in memory, so reading it does not block the event loop.
        self._storage, self._study_id = real_storage(study), compat.study_id(study)

    @cached_property
    def _to_run_again(self) -> list[TrialSummary]:
        """First read before the first trial starts, when a resume has settled the earlier ones."""
        return self._run.to_run_again(self._run.calls[-1].started.call, self._rerun_failed)

    def holds_back_trials(self) -> bool:
        trials = self._storage.get_all_trials(self._study_id, deepcopy=False)
        running = [job_of(trial) for trial in trials if trial.state == TrialState.RUNNING]
        again = (trials[old.number] for old in self._to_run_again if old.replaced_by is None)
        waiting = (trial for trial in trials if trial.state == TrialState.WAITING)
        if not running or (coming := next(again, None) or next(waiting, None)) is None:
            return False
        return any(min(running) <= above < job_of(coming) for above in self._waits)
