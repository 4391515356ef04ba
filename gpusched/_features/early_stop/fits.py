"""Finds out whether a trial trains several times, as with folds or stages."""

import math
import re
from collections import deque
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from statistics import median

_COUNTER = re.compile(r"(?i)^\s*\[(\d{1,18})\]|\b(?:epoch|ep|round|iter\w*|step)\W{0,4}(\d{1,18})")
_FOLD = re.compile(rb"(?i)(?<![a-z])fold[\W_]{0,4}(\d{1,9})")
_FEWEST_VALUES = 3  # that show a course
_RECENT_VALUES = 10
_MOST_VALUES = 1000  # beyond these, a fit's course is known


class Fits(IntEnum):
    """What is known of the trainings that a trial's values come from. The numbers are stored."""

    ONE = 0
    MAYBE_SEVERAL = 1  # the output speaks of a fold, or counts boosting rounds
    LIKELY_SEVERAL = 2  # the values jump, and then repeat their course
    SEVERAL = 3  # the steps start again, or the program has begun another fit or fold
    MIXED = 4  # the lines give two quantities under one name


class FitDetector:
    """Takes the values of one trial in turn."""

    def __init__(self) -> None:
        self.fits = Fits.ONE
        self._suspected = Fits.ONE  # until the next values tell
        self._values: list[float] = []
        self._recent: deque[float] = deque(maxlen=_RECENT_VALUES)  # since the latest jump
        self._trend = 0  # before that jump
        self._length = 0  # of the fit that the program has begun last
        self._counter = 0
        self._fold: int | None = None
        self._is_announced = False

    @property
    def is_in_doubt(self) -> bool:
        """Whether the latest values may be a further fit's first, which is too soon to tell."""
        return self._suspected > Fits.ONE

    def announce(self) -> None:
        """Notes that the program begins a fit."""
        self._is_announced = True

    def add(self, value: float, counter: int | None = None, fold: int | None = None) -> None:
        """`counter` is the program's own step or epoch, and `fold` the one that it named last."""
        counter = self._counter if counter is None else counter
        begins = self._is_announced or counter < self._counter or self._fold not in (None, fold)
        # Fits of one value, as from `fit(epochs=1)` in a loop, make up one curve.
        if begins and self._length > 1:
            self._suspected = Fits.SEVERAL
        elif begins and self._suspected == Fits.SEVERAL:  # That value was only a summary.
            self._suspected = Fits.ONE
        elif not self._suspected and self._is_jump(value):
            self._trend = trend_of(self._values)
            self._suspected = Fits.LIKELY_SEVERAL if self._trend else Fits.ONE
            self._recent.clear()
        self._length = 1 if begins else self._length + 1
        self._is_announced, self._counter, self._fold = False, counter, fold
        self._recent.append(value)
        if len(self._values) < _MOST_VALUES:
            self._values.append(value)
        self.fits = max(self.fits, self._settle_doubt())

    def _settle_doubt(self) -> Fits:
        if self._suspected == Fits.SEVERAL and self._length > 1:
            self._suspected = Fits.ONE
            return Fits.SEVERAL
        if self._suspected == Fits.LIKELY_SEVERAL and len(self._recent) == _FEWEST_VALUES:
            self._suspected = Fits.ONE
            if self._repeats_its_start():
                return Fits.LIKELY_SEVERAL
        return Fits.MAYBE_SEVERAL if self._fold is not None and self._length > 1 else Fits.ONE

    def _is_jump(self, value: float) -> bool:
        """Whether it undoes much of the progress so far, or dwarfs it as an easy fold's may."""
        if len(self._recent) < _FEWEST_VALUES:
            return False
        progress, jump = self._values[0] - self._recent[-1], value - self._recent[-1]
        if not progress or -3 < jump / progress < 1 / 4:
            return False
        later = list(self._recent)[len(self._recent) // 2 :]
        return min(abs(progress), abs(jump)) > 1.5 * max(abs(b - a) for a, b in pairwise(later))

    def _repeats_its_start(self) -> bool:
        """Whether the values since the jump take the course of the first ones, as no spike's do."""
        gains, earlier = (
            [self._trend * (one - other) for one, other in pairwise(values)]
            for values in (self._recent, self._values[:_FEWEST_VALUES])
        )
        return min(gains + earlier) > 0 and 1 / 3 < sum(gains) / sum(earlier) < 3


def trend_of(values: Sequence[float]) -> int:
    """1 if training clearly makes the values fall, -1 if rise, and otherwise 0.

    A curve that turns round, as in overfitting, has no trend: its first value is at neither end.
    """
    if len(values) < _FEWEST_VALUES or not all(map(math.isfinite, values)):
        return 0
    first, *later = values
    half = len(later) // 2
    sign = 1 if median(later[half:]) < first else -1
    behind_first = sum(sign * value >= sign * first for value in later)
    goes_on = sign * median(later[half:]) < sign * median(later[:half])
    return sign if goes_on and behind_first <= len(later) // 10 else 0


def counter_in(line: str) -> int | None:
    """The epoch or step that a line of output gives first."""
    match = _COUNTER.search(line)
    return int(match[1] or match[2]) if match else None


def is_boosting_round(line: str) -> bool:
    """Whether it begins as LightGBM's and XGBoost's lines do. They often train folds unnamed."""
    match = _COUNTER.match(line)
    return bool(match and match[1])


def fold_in(output: bytes) -> int | None:
    """The number of the fold that some output names last."""
    numbers = _FOLD.findall(output)
    return int(numbers[-1]) if numbers else None
