"""What one trial has given of the metric, whichever direction is the better one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from gpusched._features.early_stop.fits import FEWEST_VALUES, FitDetector, Start
from gpusched._features.early_stop.rule import Curve

_FEWEST_FOR_TREND = 4


class Point(NamedTuple):
    place: int  # among the trial's values, from 1; a long curve skips some
    step: int
    value: float
    start: Start = Start.NO


@dataclass(frozen=True)
class History:
    """It has at least one point."""

    number: int
    points: Sequence[Point]
    result: float | None = None  # the objective's value, if the trial is complete
    is_stopped: bool = False
    names_folds: bool = False  # its output speaks of a fold, so more fits are likely to follow

    @cached_property
    def _stretches(self) -> list[list[Point]]:
        """The points, cut wherever a fit may begin."""
        stretches: list[list[Point]] = []
        for point in self.points:
            if point.start or not stretches:
                stretches.append([])
            stretches[-1].append(point)
        return stretches

    @cached_property
    def fits(self) -> list[list[float]]:
        """The values of each fit. One value after a fit is taken for a summary, and left out."""
        fits = [[point.value for point in self._stretches[0]]]
        for stretch in self._stretches[1:]:
            values = [point.value for point in stretch]
            is_certain = stretch[0].start == Start.CERTAIN
            if is_certain or (not self.has_certain_fits and _trains_again(fits[-1], values)):
                fits.append(values)
            else:
                fits[-1] += values
        return fits[:-1] if len(fits) > 1 and len(fits[-1]) == 1 else fits

    @cached_property
    def has_certain_fits(self) -> bool:
        """Whether the program itself has shown that it fits more than once."""
        return any(point.start == Start.CERTAIN for point in self.points[:-1])

    @property
    def may_have_begun_a_fit(self) -> bool:
        """Whether its latest values may be a further fit's first, which is too soon to tell."""
        *earlier, last = self._stretches
        if not earlier or len(last) >= FEWEST_VALUES:
            return False
        return last[0].start == Start.CERTAIN or bool(_trend([p.value for p in earlier[-1]]))

    @cached_property
    def trend(self) -> int:
        """1 if training clearly makes the first fit's values fall, -1 if rise, and otherwise 0."""
        is_enough = len(self.fits[0]) >= _FEWEST_FOR_TREND or len(self.fits) > 1
        return _trend(self.fits[0]) if is_enough or self.result is not None else 0

    def mean_of_fits(self, count: int | None = None) -> float:
        """The mean of the last values of its fits, or of the first so many."""
        return _mean([fit[-1] for fit in self.fits[:count]])

    @cached_property
    def curves(self) -> dict[int, Curve]:
        """Its values as losses, by the sign that makes them so."""
        curves = {}
        for sign in (1, -1):
            curve = curves[sign] = Curve(self.number, self.result is not None, self.is_stopped)
            for point in self.points:
                curve.add(point.place, point.step, sign * point.value)
        return curves


def points_of(values: Iterable[tuple[int, float]]) -> list[Point]:
    """Makes points of all of a trial's steps and values, in order."""
    detector = FitDetector()
    return [
        Point(place, step, value, detector.add(value, step))
        for place, (step, value) in enumerate(values, 1)
    ]


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if all(map(math.isfinite, values)) else math.nan


def _trend(values: Sequence[float]) -> int:
    """A curve that turns round, as in overfitting, has none: its first value is at neither end."""
    if len(values) < FEWEST_VALUES or not all(map(math.isfinite, values)):
        return 0
    first, *later = values
    half = len(later) // 2
    sign = 1 if median(later[half:]) < first else -1
    behind_first = sum(sign * value >= sign * first for value in later)
    goes_on = sign * median(later[half:]) < sign * median(later[:half])
    return sign if goes_on and behind_first <= len(later) // 10 else 0


def _trains_again(before: Sequence[float], after: Sequence[float]) -> bool:
    """Whether the values after a jump repeat the course of those before, as no spike's do."""
    if len(after) < FEWEST_VALUES or not (sign := _trend(before)):
        return False
    gains, earlier = (
        [sign * (one - other) for one, other in pairwise(values[:FEWEST_VALUES])]
        for values in (after, before)
    )
    return min(gains + earlier) > 0 and 1 / 3 < sum(gains) / sum(earlier) < 3
