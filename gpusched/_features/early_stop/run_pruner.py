"""The pruner of a run with `--early-stop`: it finds the curves, and says why it stops a trial."""

from collections.abc import Iterator
from dataclasses import dataclass

import optuna
from optuna.trial import FrozenTrial, TrialState

from gpusched._features.early_stop import stored
from gpusched._features.early_stop.pruner import RIVAL_STATES, empty_curve, reported_curve
from gpusched._features.early_stop.rule import Curve, Verdict, judge
from gpusched._metrics.logged import REPORT
from gpusched._model.units import counted
from gpusched._study import compat


@dataclass(frozen=True)
class _Curves:
    by_source: dict[str, Curve]
    main: str | None


class EarlyStop(optuna.pruners.BasePruner):
    """A run's opening line shows this name."""

    def __init__(self, name: str | None, sign: int) -> None:
        """Without a name it goes by `trial.report`. `sign` makes a value a loss."""
        self._name, self._sign = name, sign
        self.is_off = False
        self._finished: dict[int, _Curves] = {}

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        trials = {each.number: each for each in study.get_trials(False, RIVAL_STATES)}
        latest = trials.pop(trial.number, trial)  # it has the latest attributes
        if stored.VERDICT in latest.system_attrs:
            return True
        own = self._curves_of(latest if self._name else trial)
        others = [
            self._curves_of(other)
            for other in trials.values()
            if stored.UNPLACED not in other.system_attrs
        ]
        in_use = own.by_source.keys() & {curves.main for curves in (own, *others)}
        if self.is_off or not in_use:
            return False
        source = min(filter(None, in_use), key=stored.preference)
        curve = own.by_source[source]
        rivals = [
            other.by_source[source]
            for other in others
            if source in other.by_source and other.main in (source, None)
        ]
        if verdict := judge(curve, rivals):
            reason = self._reason(curve, verdict)
            storage = compat.storage_of(study)
            storage.set_trial_system_attr(compat.trial_id(trial), stored.VERDICT, reason)
        return verdict is not None

    def main_curves(self, trials: list[FrozenTrial]) -> Iterator[tuple[FrozenTrial, Curve]]:
        for trial in trials:
            if (curves := self._curves_of(trial)).main:
                yield trial, curves.by_source[curves.main]

    def _curves_of(self, trial: FrozenTrial) -> _Curves:
        if known := self._finished.get(trial.number):
            return known
        by_source = {}
        if self._name:
            for source, points in stored.points_by_source(trial.system_attrs, self._name).items():
                curve = by_source[source] = empty_curve(trial)
                for count, step, value in points:
                    curve.add(count, step, self._sign * value)
        elif trial.intermediate_values:
            by_source[REPORT] = reported_curve(trial, self._sign)
        for curve in by_source.values():  # it may still be unwinding
            curve.is_stopped |= not curve.is_complete and stored.VERDICT in trial.system_attrs
        lengths = {source: len(curve.steps) for source, curve in by_source.items()}
        curves = _Curves(by_source, stored.main_source(lengths))
        if trial.state != TrialState.RUNNING:
            self._finished[trial.number] = curves
        return curves

    def _reason(self, curve: Curve, verdict: Verdict) -> str:
        loss, what = curve.losses[-1], self._name or "the reported value"
        value = "not finite" if loss == float("inf") else f"{self._sign * loss:.6g}"
        head = f"stopped early at step {curve.steps[-1]}: {what} is {value}"
        if not verdict.ahead:
            return f"{head} for the second time in a row, so the trial has diverged"
        return (
            f"{head}, against {self._sign * verdict.loss:.6g} of trial {verdict.leader} at step "
            f"{verdict.step}; it is behind {verdict.ahead} of "
            f"{counted(verdict.rivals, 'other trial')}"
        )
