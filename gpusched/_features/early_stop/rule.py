"""Judges one learning curve by those of the other trials."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

REDUCTION = 3  # after its k-th value a trial must be among the best 1 / (3 k) of all trials
_EVERY_VALUE_UP_TO = 50
_EARLIEST_SHARE = 1 / 200  # of the longest curve; a single batch says nothing


@dataclass(slots=True)
class Curve:
    """A trial's values as losses: lower is better, and NaN is infinite."""

    number: int
    is_complete: bool = False
    is_stopped: bool = False
    counts: list[int] = field(default_factory=list)  # from 1; a long curve may skip some values
    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    best: float = math.inf

    def add(self, count: int, step: int, loss: float) -> None:
        loss = math.inf if math.isnan(loss) else loss
        self.counts.append(count)
        self.steps.append(step)
        self.losses.append(loss)
        self.best = min(self.best, loss)

    @property
    def has_diverged(self) -> bool:
        return self.best < math.inf and self.losses[-2:] == [math.inf, math.inf]


@dataclass(frozen=True)
class Verdict:
    """Why a trial is stopped. If none is ahead, it has diverged."""

    value: float
    ahead: int = 0
    rivals: int = 0
    leader: int = -1  # the trial that was furthest ahead, with its value and step there
    leaders_value: float = math.nan
    leaders_step: int = 0


def next_count(count: int) -> int:
    """Which value to judge after this one. Of a long curve, one in every 2% is enough."""
    return count + 1 + count // _EVERY_VALUE_UP_TO


def judge(own: Curve, rivals: Sequence[Curve], sign: int = 1) -> Verdict | None:
    """None if the trial may go on. No curve is empty. `sign` makes a loss a value again."""
    count, step, value = own.counts[-1], own.steps[-1], sign * own.losses[-1]
    if own.has_diverged:
        return Verdict(value)
    if not _is_time(count, step, rivals) or _holds_record(own, rivals):
        return None
    loss, ahead = _projected(own), []
    for rival in rivals:
        if rival.losses[-1] < loss:  # one that has since fallen back sets no standard
            place = _same_place(rival, count, step)
            if place >= 0 and rival.losses[place] < loss:
                ahead.append((rival.losses[place], rival.number, rival.steps[place]))
    places = 1 if loss == math.inf else (len(rivals) + 1) / (REDUCTION * count)
    if not ahead or len(ahead) < places:
        return None
    lowest, leader, at_step = min(ahead)
    return Verdict(value, len(ahead), len(rivals), leader, sign * lowest, at_step)


def is_among_leaders(own: Curve, rivals: Sequence[Curve]) -> bool:
    """Whether its latest loss is the best of the trials not stopped, or would pass at its step."""
    count, step, loss = own.counts[-1], own.steps[-1], own.losses[-1]
    if loss == math.inf:
        return False
    if not any(rival.losses[-1] < loss and not rival.is_stopped for rival in rivals):
        return True
    places = ((rival, _same_place(rival, count, step)) for rival in rivals)
    ahead = sum(place >= 0 and rival.losses[place] < loss for rival, place in places)
    return ahead < (len(rivals) + 1) / (REDUCTION * count)


def _same_place(rival: Curve, count: int, step: int) -> int:
    """By step and by count, so that neither a larger batch nor rarer values are a handicap."""
    return min(bisect_right(rival.steps, step), bisect_right(rival.counts, count)) - 1


def _is_time(count: int, step: int, rivals: Sequence[Curve]) -> bool:
    """A trial that may have taken its last step is left to save its model and return."""
    longest = max([count, *(rival.counts[-1] for rival in rivals)])
    may_be_last = any(rival.is_complete and rival.steps[-1] == step for rival in rivals)
    return longest > 1 and count >= longest * _EARLIEST_SHARE and not may_be_last


def _holds_record(own: Curve, rivals: Sequence[Curve]) -> bool:
    """So one trial always completes, and an objective that returns its best epoch loses nothing."""
    return not any(
        rival.best < own.best and not (rival.is_stopped or rival.has_diverged) for rival in rivals
    )


def _projected(curve: Curve) -> float:
    """A trial that is improving is credited with its last gain once more."""
    loss = curve.losses[-1]
    gain = curve.losses[-2] - loss if len(curve.losses) > 1 else 0.0
    return loss - gain if 0 < gain < math.inf else loss
