"""Stores trials' reports, so that a retry is judged on its own and not on the dead attempt's.

A retry whose first report is at a later step has gone on from a checkpoint, and keeps the steps
before that one.
"""

import copy
import math
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import optuna
from msgspec import Struct
from msgspec.structs import replace
from optuna.storages import RDBStorage
from optuna.study import StudyDirection

from gpusched._model.errors import one_line
from gpusched._model.messages import Report
from gpusched._model.outcome import Outcome
from gpusched._record.checkpoints import fingerprint
from gpusched._record.recorder import Recorder
from gpusched._study import compat
from gpusched._study.storage.mirror import Mirror
from gpusched._study.storage.proxy import real_storage

_TIME_SLICE = 0.02  # how long one trial's reports may hold the thread
_RUNG = "completed_rung_"  # successive halving keeps the value with which a trial passed each


class _Retries(Struct):
    attempts: int = 0  # how many had begun when the trial was last heard of
    inherited: set[int] = set()  # steps of earlier attempts
    undecided: bool = False  # it is not yet known which of them still hold
    has_checkpoint: bool = False
    queued_attrs: dict[str, Any] = {}  # the user attributes that it had before its first attempt


class Reports:
    def __init__(self, study: optuna.Study, recorder: Recorder) -> None:
        self._study, self._recorder = study, recorder
        self._retries: dict[int, _Retries] = {}
        self.mirror: Mirror | None = None

    def hear_from(self, trial: optuna.Trial) -> _Retries:
        """Notes when a retry begins. Call it before each request; the first precedes any save."""
        retries = self._retries.setdefault(trial.number, _Retries())
        attempts = self._recorder.summary.trials[trial.number].attempts
        if retries.attempts < len(attempts):
            ended, steps = attempts[max(retries.attempts - 1, 0) : -1], _values_of(trial)
            if not retries.attempts:
                retries.queued_attrs = dict(compat.cached_trial(trial).user_attrs)
            elif any(attempt.discarded for attempt in ended):
                with suppress(RuntimeError):
                    self._reset_attrs(trial, retries.queued_attrs)
            if steps and not all(attempt.resized for attempt in ended):
                retries.inherited, retries.undecided = set(steps), True
                saved = fingerprint(self._recorder.folder.checkpoint(trial.number))
                retries.has_checkpoint = bool(saved)
                if any(attempt.discarded for attempt in ended):
                    with suppress(RuntimeError):  # `tell` says what is wrong with the storage
                        self._decide(trial, retries, 0)
            retries.attempts = len(attempts)
        return retries

    def _reset_attrs(self, trial: optuna.Trial, queued: dict[str, Any]) -> None:
        """Deletes those of a discarded attempt. A journal cannot, so there they become None."""
        attrs, trial_id = compat.cached_trial(trial).user_attrs, compat.trial_id(trial)
        for key in [key for key in attrs if key not in queued or attrs[key] is not queued[key]]:
            trial.set_user_attr(key, queued.get(key))
        if not (added := attrs.keys() - queued.keys()):
            return
        compat.cached_trial(trial).user_attrs = dict(queued)
        if self.mirror:
            self.mirror.revise(trial_id, {}, set(), added)
        elif isinstance(backend := compat.backend_of(real_storage(self._study)), RDBStorage):
            compat.delete_reports(backend, trial_id, (), (), added)

    def store(self, trial: optuna.Trial, reports: deque[Report]) -> None:
        """Takes some reports from the front. Optuna keeps an attempt's first value for a step."""
        retries, until = self.hear_from(trial), time.monotonic() + _TIME_SLICE
        while reports and time.monotonic() < until:
            # In memory Optuna copies the whole curve for each call, so one call takes them all.
            count = len(reports) if self.mirror else 1
            batch, new = [reports[place] for place in range(count)], dict[int, float]()
            try:
                if retries.undecided:
                    self._decide(trial, retries, batch[0].step)
                for report in batch:
                    if report.step in retries.inherited or report.step not in _values_of(trial):
                        retries.inherited.discard(report.step)
                        new.setdefault(report.step, report.value)
                self.revise(compat.trial_id(trial), new)
                _values_of(trial).update(new)
            except Exception as error:
                self._recorder.warn(f"A reported value was not stored: {one_line(error)}")
            for _ in batch:
                reports.popleft()

    def should_prune(self, trial: optuna.Trial) -> bool:
        retries = self.hear_from(trial)
        if retries.attempts <= 1 or not _values_of(trial):
            return trial.should_prune()
        own = copy.copy(compat.cached_trial(trial))
        own.intermediate_values = {} if retries.undecided else own.intermediate_values
        attrs = compat.storage_of(self._study).get_trial_system_attrs(compat.trial_id(trial))
        void = [key for key in attrs if key.startswith(_RUNG) and attrs[key] == self._worst()]
        own.system_attrs = {key: value for key, value in attrs.items() if key not in void}
        return self._study.pruner.prune(self._study, own)

    def close(self, trial: optuna.Trial, outcome: Outcome) -> Outcome:
        """Drops stale reports unless the trial failed, and gives a pruned retry its own value."""
        retries = self.hear_from(trial)
        del self._retries[trial.number]
        if retries.undecided and outcome.state != "FAIL":
            with suppress(RuntimeError):  # finished by another worker, or no storage: `tell` says
                self._decide(trial, retries, None)
        return with_last_value(outcome, _values_of(trial)) if retries.attempts > 1 else outcome

    def _decide(self, trial: optuna.Trial, retries: _Retries, first_step: int | None) -> None:
        is_unordered = isinstance(self._study.pruner, optuna.pruners.WilcoxonPruner)
        if first_step is None or is_unordered:
            kept_below = math.inf if retries.has_checkpoint else 0
        else:
            kept_below = first_step
        kept = {step: value for step, value in _values_of(trial).items() if step < kept_below}
        attrs = compat.storage_of(self._study).get_trial_system_attrs(compat.trial_id(trial))
        rungs = [f"{_RUNG}{n}" for n in range(len(attrs)) if f"{_RUNG}{n}" in attrs]
        while rungs and attrs[rungs[0]] in kept.values():
            del rungs[0]
        retries.undecided = False
        compat.cached_trial(trial).intermediate_values = kept
        self.revise(compat.trial_id(trial), {}, retries.inherited - kept.keys(), rungs)

    def revise(
        self,
        trial_id: int,
        reports: dict[int, float],
        dropped: Collection[int] = (),
        rungs: Collection[str] = (),
    ) -> None:
        """Stores reports and deletes others, or overwrites them with what pruners ignore."""
        storage = compat.storage_of(self._study)
        backend = compat.backend_of(real_storage(self._study))
        can_delete = isinstance(backend, RDBStorage) and (dropped or rungs)
        if not (can_delete and compat.delete_reports(backend, trial_id, dropped, rungs)):
            for key in rungs:
                storage.set_trial_system_attr(trial_id, key, self._worst())
            reports = dict.fromkeys(dropped, math.nan) | reports
        if self.mirror:
            self.mirror.revise(trial_id, reports, {*dropped, *rungs})
            return
        for step, value in reports.items():
            storage.set_trial_intermediate_value(trial_id, step, value)

    def _worst(self) -> float:
        return -math.inf if self._study.direction == StudyDirection.MAXIMIZE else math.inf


def with_last_value(outcome: Outcome, values: dict[int, float]) -> Outcome:
    """Gives a pruned trial its last value, since the storage's last may be another attempt's."""
    last = values[max(values)] if values else math.nan
    return (
        replace(outcome, values=(last,))
        if outcome.state == "PRUNED" and not math.isnan(last)
        else outcome
    )


def _values_of(trial: optuna.Trial) -> dict[int, float]:
    return compat.cached_trial(trial).intermediate_values
