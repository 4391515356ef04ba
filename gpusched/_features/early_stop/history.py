"""What one trial has given of the metric, whichever direction is the better one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpusched._features.early_stop.fits import FitDetector, Fits, trend_of
from gpusched._features.early_stop.rule import Curve

_FEWEST_FOR_TREND = 4  # of a trial that is not complete


class Point(NamedTuple):
    place: int  # among the trial's values, from 1; a long curve skips some
    step: int
    value: float


class History:
    """It grows with its trial, since a pruner looks at all trials for each new value."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.points: list[Point] = []
        self.curves = {1: Curve(number), -1: Curve(number)}  # by the sign that makes losses
        self.result: float | None = None  # the objective's value, if the trial is complete
        self.is_stopped = False
        self.fits = Fits.ONE
        self._detector = FitDetector()
        self._trend: int | None = None

    def updated(
        self, points: Sequence[Point], result: float | None = None, is_stopped: bool = False
    ) -> "History":
        """The history with all these points: this one, unless a further attempt has begun."""
        is_same = points[: len(self.points)] == self.points
        history = self if is_same else History(self.number)
        for point in points[len(history.points) :]:
            history.add(point)
        history.set_state(result, is_stopped and result is None)
        return history

    def set_state(self, result: float | None, is_stopped: bool) -> None:
        self.result, self.is_stopped = result, is_stopped
        for curve in self.curves.values():
            curve.is_complete, curve.is_stopped = result is not None, is_stopped

    def add(self, point: Point) -> None:
        self.points.append(point)
        for sign, curve in self.curves.items():
            curve.add(point.place, point.step, sign * point.value)
        self._detector.add(point.value)
        self.fits, self._trend = max(self.fits, self._detector.fits), None

    @property
    def may_have_begun_a_fit(self) -> bool:
        return self._detector.is_in_doubt

    @property
    def trend(self) -> int:
        """1 if training clearly makes the values fall, -1 if rise, and otherwise 0."""
        if len(self.points) < _FEWEST_FOR_TREND and self.result is None:
            return 0
        if self._trend is None:
            self._trend = trend_of([point.value for point in self.points])
        return self._trend


def points_of(values: Mapping[int, float]) -> list[Point]:
    """Makes points of all of a trial's values, by step."""
    return [Point(place, *item) for place, item in enumerate(sorted(values.items()), 1)]
