"""Decides whether a trial is stopped, so that only like is compared with like."""

import math
from collections.abc import Sequence
from statistics import fmean

from gpusched._features.early_stop.direction import MANY_RESULTS, agreement
from gpusched._features.early_stop.history import History
from gpusched._features.early_stop.rule import Verdict, is_among_leaders, judge

_FIT_REDUCTION = 2  # after its k-th fit a trial must be among the best 1 / (2 k) of all trials


def decide(
    own: History, rivals: Sequence[History], sign: int | None, objective: int
) -> Verdict | None:
    """None if the trial may go on. `sign` is the metric's direction, and `objective` the study's.

    Without a direction, a trial is stopped only if it is hopeless in both, and only once a curve
    has shown that training moves the metric.
    """
    if sign is not None:
        return _decide(own, rivals, sign, objective)
    trials = [own, *rivals]
    has_results = sum(trial.result is not None for trial in rivals) >= MANY_RESULTS
    if has_results or not (trends := [trial.trend for trial in trials if trial.trend]):
        return None  # With so many results and no direction, the metric says little about them.
    likely = 1 if sum(trends) >= 0 else -1
    if has_several_fits(trials, likely):
        return None
    if is_among_leaders(own.curves[-likely], [rival.curves[-likely] for rival in rivals]):
        return None
    return _decide(own, rivals, likely, objective)


def _decide(own: History, rivals: Sequence[History], sign: int, objective: int) -> Verdict | None:
    if has_several_fits([own, *rivals], sign):
        return _judge_by_fits(own, rivals, sign, objective)
    if own.may_have_begun_a_fit:
        return None
    return judge(own.curves[sign], [rival.curves[sign] for rival in rivals], sign)


def has_several_fits(trials: Sequence[History], sign: int) -> bool:
    """Whether the trials of this search train folds or stages."""
    if any(trial.has_certain_fits for trial in trials):
        return True

    def seems_to(trial: History) -> bool:
        return len(trial.fits) > 1 and trial.trend == sign

    if complete := [trial for trial in trials if trial.result is not None]:
        return 2 * sum(map(seems_to, complete)) > len(complete)
    return any(trial.names_folds or (seems_to(trial) and not trial.is_stopped) for trial in trials)


def _judge_by_fits(
    own: History, rivals: Sequence[History], sign: int, objective: int
) -> Verdict | None:
    """Compares the fits that a trial has finished with the same fits of the others.

    Fits differ in length, so steps say nothing. Complete trials must first have shown that all
    trials make as many fits, and that these first ones foretell the result, as a warm-up may not.
    """
    complete = [rival for rival in rivals if rival.result is not None]
    count, totals = len(own.fits) - 1, {len(rival.fits) for rival in complete}
    if len(complete) < MANY_RESULTS or len(totals) > 1 or not 0 < count < max(totals):
        return None
    if count + 1 == max(totals) and len(own.fits[-1]) > 3:  # It may be about to return.
        return None
    if agreement((rival.mean_of_fits(count), rival) for rival in complete) != sign * objective:
        return None
    last, best = _mean_losses(own, count, sign)
    others = [(_mean_losses(r, count, sign), r.number) for r in rivals if len(r.fits) > count]
    # The objective may use a fit's last value or its best, so a rival must be ahead by both.
    ahead = [(its[0], number) for its, number in others if its[0] < last and its[1] < best]
    if len(ahead) < (len(others) + 1) / (_FIT_REDUCTION * count):
        return None
    lowest, leader = min(ahead)
    return Verdict(sign * last, len(ahead), len(others), leader, sign * lowest, fits=count)


def _mean_losses(trial: History, count: int, sign: int) -> tuple[float, float]:
    """The means of the last and of the best losses of its first so many fits."""
    fits = [[sign * v if math.isfinite(v) else math.inf for v in fit] for fit in trial.fits[:count]]
    return fmean(fit[-1] for fit in fits), fmean(map(min, fits))
