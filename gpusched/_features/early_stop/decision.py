"""Decides whether a trial is stopped, so that only like is compared with like."""

from collections.abc import Sequence

from gpusched._features.early_stop.direction import MANY_RESULTS
from gpusched._features.early_stop.fits import Fits
from gpusched._features.early_stop.history import History
from gpusched._features.early_stop.rule import Verdict, is_among_leaders, judge


def decide(own: History, rivals: Sequence[History], sign: int | None) -> Verdict | None:
    """None if the trial may go on. `sign` is the metric's direction, if that is known."""
    if own.may_have_begun_a_fit or has_several_fits([own, *rivals]):
        return None
    if not (sign := sign or _sign_that_is_safe(own, rivals)):
        return None
    return judge(own.curves[sign], [rival.curves[sign] for rival in rivals], sign)


def _sign_that_is_safe(own: History, rivals: Sequence[History]) -> int:
    """The direction of the curves, if the trial would not lead in the opposite one; or else 0."""
    if sum(rival.result is not None for rival in rivals) >= MANY_RESULTS:
        return 0  # With so many results and no direction, the metric says little about them.
    if not (trends := [trial.trend for trial in (own, *rivals) if trial.trend]):
        return 0
    sign = 1 if sum(trends) >= 0 else -1
    return 0 if is_among_leaders(own.curves[-sign], [r.curves[-sign] for r in rivals]) else sign


def has_several_fits(trials: Sequence[History]) -> bool:
    """Whether the trials of this search train folds or stages, whose steps are not comparable.

    A noisy curve may only seem to, so complete trials have the last word on what is just likely.
    """
    if not (several := [trial for trial in trials if trial.fits]):
        return False
    if any(trial.fits >= Fits.SEVERAL for trial in several):
        return True
    if complete := [trial for trial in trials if trial.result is not None]:
        return 2 * sum(trial.fits == Fits.LIKELY_SEVERAL for trial in complete) >= len(complete)
    return any(t.fits == Fits.MAYBE_SEVERAL or not t.is_stopped for t in several)
