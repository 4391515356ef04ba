"""Puts complete and pruned trials in one order, though a pruned trial has no final value."""

import bisect
import math
import statistics
from collections.abc import Sequence
from typing import Any

from gpusched._record.ranking import sign_of
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary


def has_partial_result(trial: TrialSummary) -> bool:
    """Whether it was pruned after a report. One pruned sooner says nothing of its parameters."""
    return trial.state == "PRUNED" and trial.step is not None


def curve_sign(run: RunSummary, trials: Sequence[TrialSummary]) -> int:
    """Gives the factor that turns a reported value into a loss.

    A study that maximises may report a loss, so this goes by the curves: complete trials end at
    better values than pruned ones.
    """
    complete, pruned = (
        [value for t in trials if t.state == state and math.isfinite(value := _last_report(t))]
        for state in ("COMPLETE", "PRUNED")
    )
    if not (complete and pruned):
        return sign_of(run.directions[0])
    return 1 if statistics.median(complete) <= statistics.median(pruned) else -1


def _last_report(trial: TrialSummary) -> float:
    return math.nan if trial.latest_value is None else trial.latest_value


def trial_ranks(run: RunSummary, trials: Sequence[TrialSummary], index: int) -> list[float]:
    """Ranks the trials in one objective, from 0 for the best to 1.

    Pruned trials follow the complete ones: first by how far they got, then by their last report.
    """
    sign, reported_sign = sign_of(run.directions[index]), curve_sign(run, trials)

    def loss(trial: TrialSummary) -> tuple[float, ...]:
        if trial.state == "COMPLETE" and trial.values:
            return 0, sign * trial.values[index]
        if math.isnan(last := _last_report(trial)):
            return (2,)
        return 1, -(trial.step or 0), reported_sign * last

    return ranks(list(map(loss, trials)))


def ranks(values: Sequence[Any]) -> list[float]:
    """Ranks values from 0 for the lowest to 1. Equal values share the mean of their ranks."""
    ordered = sorted(values)
    return [
        (bisect.bisect_left(ordered, value) + bisect.bisect_right(ordered, value)) / 2 / len(values)
        for value in values
    ]
