"""Ranks trials by their values, and parameter sets by their repeats, with a verdict."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from gpusched._record.trial_summary import TrialSummary
from gpusched._record.trial_summary import sign_of as sign_of

LEVEL = 0.95

Kind = Literal["clear winner", "too close to call", "fixed seed", "no verdict"]


@dataclass(frozen=True)
class Sample:
    """What the repeats of one parameter set gave."""

    trial: int
    values: dict[int, float]  # the finite ones, by seed
    failed: int = 0
    infeasible: int = 0

    @property
    def mean(self) -> float | None:
        return statistics.mean(self.values.values()) if self.values else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return interval(list(self.values.values()))


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    text: str
    winner: int | None = None


FIXED_SEED = Verdict(
    "fixed seed",
    "The repeats of a set give the same value: the script fixes its own seed, or draws no random "
    "numbers.",
)


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Computes Student's confidence interval for the mean."""
    if len(values) < 2:
        return None
    reach = _t_quantile(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return statistics.mean(values) - reach, statistics.mean(values) + reach


@cache
def _t_quantile(freedom: int) -> float:
    """Finds where the two tails of the t distribution hold 1 - LEVEL."""
    import mpmath

    def excess(t: float) -> object:
        tails = mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True)
        return tails - (1 - LEVEL)

    return float(mpmath.findroot(excess, 1.9, solver="newton"))  # each quantile lies above


def best_first(
    trials: Iterable[TrialSummary], direction: str, index: int = 0
) -> list[TrialSummary]:
    """Sorts the trials that can be best by one objective. Among equals, the lowest number leads."""
    sign = sign_of(direction)
    candidates = (trial for trial in trials if trial.is_candidate and trial.values)
    return sorted(candidates, key=lambda trial: (sign * (trial.values or ())[index], trial.number))


def ranked(samples: Sequence[Sample], direction: str) -> list[Sample]:
    """Sorts by mean. Sets that broke a constraint come later, and those without a value last."""
    sign = sign_of(direction)
    return sorted(samples, key=lambda s: (not s.values, s.infeasible > 0, sign * (s.mean or 0)))


def judge(ranking: Sequence[Sample], direction: str) -> Verdict:
    """Names the leader a clear winner if a paired, two-sided t-test tells it from each rival.

    As it must pass every test, their level needs no correction for the number of rivals.
    """
    leader, *others = ranking
    repeated = [sample for sample in ranking if len(sample.values) > 1]
    if not leader.values:
        return _undecided("no repeat gave a value")
    if repeated and all(len(set(sample.values.values())) == 1 for sample in repeated):
        return FIXED_SEED
    if leader.infeasible:
        return _undecided("every set broke a constraint or failed")
    if not others:
        return _undecided("there is only one parameter set")
    if leader.failed:
        return _undecided(
            f"trial {leader.trial} has the best mean, but not all its repeats ended well"
        )
    if len(leader.values) < 2:
        return _undecided("one seed cannot tell a difference from luck")
    gaps = {
        rival.trial: _gaps(leader, rival, direction) for rival in others if not rival.infeasible
    }
    leads = {trial: span for trial, each in gaps.items() if (span := interval(each))}
    if not leads:
        return _undecided(f"no other set can be compared with trial {leader.trial}")
    closest = next((trial for trial in leads if leads[trial][0] <= 0), next(iter(leads)))
    low, high = leads[closest]
    lead = (
        f"lead over trial {closest} is {statistics.mean(gaps[closest]):.3g} on the same seeds "
        f"({LEVEL:.0%} interval {low:.3g} to {high:.3g})"
    )
    if low <= 0:
        advice = "More --seeds may decide it." if low < high else "They give the same values."
        text = f"Too close to call: trial {leader.trial}'s {lead}. {advice}"
        return Verdict("too close to call", text)
    among = "" if len(leads) == len(gaps) else " among the sets with results"
    text = f"Trial {leader.trial} is a clear winner{among}: its {lead}."
    return Verdict("clear winner", text, leader.trial)


def _gaps(leader: Sample, rival: Sample, direction: str) -> list[float]:
    """Computes by how much the leader is better, on each seed that both have."""
    common = [seed for seed in leader.values if seed in rival.values]
    return [sign_of(direction) * (rival.values[seed] - leader.values[seed]) for seed in common]


def _undecided(reason: str) -> Verdict:
    return Verdict("no verdict", f"No verdict: {reason}.")
