"""The pruner of a run with `--early-stop`: it finds the curves, and says why it stops a trial."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import optuna
from optuna.trial import FrozenTrial, TrialState

from gpusched._features.early_stop import stored
from gpusched._features.early_stop.decision import decide
from gpusched._features.early_stop.direction import find_direction
from gpusched._features.early_stop.fits import Fits
from gpusched._features.early_stop.history import History, points_of
from gpusched._features.early_stop.pruner import RIVAL_STATES, result_of
from gpusched._features.early_stop.rule import Verdict
from gpusched._metrics.choosing import curve_source, preference
from gpusched._model.units import counted
from gpusched._study import compat
from gpusched._worker.logged import REPORT


@dataclass(frozen=True)
class _Histories:
    """Those of one trial."""

    by_source: dict[str, History]
    main: str | None


class EarlyStop(optuna.pruners.BasePruner):
    """A run's opening line shows this name."""

    def __init__(self, name: str | None, given: int | None, objective: int) -> None:
        """Without a name it goes by `trial.report`. The signs make losses of values and results."""
        self.name, self.given, self.objective = name, given, objective
        self.sign = given  # the metric's direction, as last found
        self.on_found: Callable[[int], None] = lambda sign: None
        self._running: dict[int, _Histories] = {}
        self._finished: dict[int, _Histories] = {}

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        trials = {each.number: each for each in study.get_trials(False, RIVAL_STATES)}
        trial = copy.copy(trial)  # It has this attempt's reports, but not the latest attributes.
        trial.system_attrs = trials.pop(trial.number, trial).system_attrs
        if trial.system_attrs.get(stored.VERDICT):
            return True
        own = self._histories_of(trial)
        placed = (other for other in trials.values() if stored.UNPLACED not in other.system_attrs)
        others = list(map(self._histories_of, placed))
        if not (in_use := own.by_source.keys() & {each.main for each in (own, *others)}):
            return False
        source = min(filter(None, in_use), key=preference)
        rivals = [
            other.by_source[source]
            for other in others
            if source in other.by_source and other.main in (source, None)
        ]
        history = own.by_source[source]
        if not self.given:
            self._note_direction([history, *rivals])
        if verdict := decide(history, rivals, self.sign):
            reason = self._reason(history, verdict)
            storage = compat.storage_of(study)
            storage.set_trial_system_attr(compat.trial_id(trial), stored.VERDICT, reason)
        return verdict is not None

    def _note_direction(self, trials: Sequence[History]) -> None:
        before, self.sign = self.sign, find_direction(trials, self.objective, self.name)
        if self.sign and self.sign != before:
            self.on_found(self.sign)

    def histories(self, trials: Sequence[FrozenTrial]) -> list[History]:
        """Of each trial that has a curve, the one from its main source."""
        return [each.by_source[each.main] for each in map(self._histories_of, trials) if each.main]

    def for_sampler(self, trials: list[FrozenTrial]) -> list[FrozenTrial]:
        """The trials, with the metric of stopped ones turned to the study's direction.

        Samplers rank trials that were pruned at one step by their last values, as the objective's.
        """
        if self.sign != -self.objective:
            return trials
        return [_negated(trial) if self._ends_on_metric(trial) else trial for trial in trials]

    def _ends_on_metric(self, trial: FrozenTrial) -> bool:
        """Whether it is pruned, and its intermediate values are not another quantity's."""
        if trial.state != TrialState.PRUNED or not (values := trial.intermediate_values):
            return False
        last, own = values[max(values)], self._histories_of(trial).by_source.values()
        return not self.name or any(history.points[-1].value == last for history in own)

    def _histories_of(self, trial: FrozenTrial) -> _Histories:
        if known := self._finished.get(trial.number):
            return known
        attrs, before = trial.system_attrs, self._running.pop(trial.number, _Histories({}, None))
        if self.name:
            points = stored.points_by_source(attrs, self.name)
        else:
            points = {REPORT: points_of(values)} if (values := trial.intermediate_values) else {}
        # One with a verdict may still be unwinding.
        is_stopped = trial.state == TrialState.PRUNED or bool(attrs.get(stored.VERDICT))
        by_source = {}
        for source, own in points.items():
            history = before.by_source.get(source) or History(trial.number)
            history = by_source[source] = history.updated(own, result_of(trial), is_stopped)
            fits = Fits(attrs.get(stored.fits_key(self.name, source), Fits.ONE))
            history.fits = max(history.fits, fits)
        histories = _Histories(by_source, curve_source({s: len(own) for s, own in points.items()}))
        (self._finished if trial.state.is_finished() else self._running)[trial.number] = histories
        return histories

    def _reason(self, history: History, verdict: Verdict) -> str:
        value = f"{verdict.value:.6g}" if math.isfinite(verdict.value) else "not finite"
        what = self.name or "the reported value"
        head = f"stopped early at step {history.points[-1].step}: {what} is {value}"
        if not verdict.ahead:
            return f"{head} for the second time in a row, so the trial has diverged"
        leader = f"against {verdict.leaders_value:.6g} of trial {verdict.leader}"
        rank = f"it is behind {verdict.ahead} of {counted(verdict.rivals, 'other trial')}"
        return f"{head}, {leader} at step {verdict.leaders_step}; {rank}"


def _negated(trial: FrozenTrial) -> FrozenTrial:
    negated = copy.copy(trial)
    negated.intermediate_values = {step: -v for step, v in trial.intermediate_values.items()}
    negated.values = trial.values and [-value for value in trial.values]
    return negated
