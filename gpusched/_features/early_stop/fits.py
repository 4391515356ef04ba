"""Finds where one fit ends and the next begins, in a trial that trains folds or stages."""

import re
from collections import deque
from enum import IntEnum
from itertools import pairwise

_COUNTER = re.compile(r"(?i)^\s*\[(\d{1,18})\]|\b(?:epoch|ep|round|iter\w*|step)\W{0,4}(\d{1,18})")
_FOLD = re.compile(rb"(?i)(?<![a-z])fold[\W_]{0,4}(\d{1,9})")
FEWEST_VALUES = 3  # of a fit whose end is to show in its values alone
_RECENT_VALUES = 10
_MOST_JUMPS = 100  # more are noise, and each has values stored that would be skipped


class Start(IntEnum):
    """Whether a value is the first of a further fit. The numbers are stored."""

    NO = 0
    LIKELY = 1  # the value jumps, as at a new beginning
    CERTAIN = 2  # the steps start again, or the program has said so


class FitDetector:
    """Takes the values of one trial in turn."""

    def __init__(self) -> None:
        self._first = 0.0
        self._recent: deque[float] = deque(maxlen=_RECENT_VALUES)
        self._counter: int | None = None
        self._is_announced = False
        self._jumps = 0

    def announce(self) -> None:
        """Notes that the program begins a fit."""
        self._is_announced = True

    def add(self, value: float, counter: int | None = None) -> Start:
        """Says whether the value begins a fit. `counter` is the program's own step or epoch."""
        counts_again = counter is not None and counter < (self._counter or 0)
        is_certain, self._is_announced = self._is_announced or counts_again, False
        self._counter = self._counter if counter is None else counter
        start = Start.NO
        if is_certain:  # Fits of one value, as from `fit(epochs=1)` in a loop, make up one curve.
            start = Start.CERTAIN if len(self._recent) > 1 else Start.NO
        elif self._jumps < _MOST_JUMPS and self._is_jump(value):
            start, self._jumps = Start.LIKELY, self._jumps + 1
        if is_certain or start or not self._recent:
            self._first = value
            self._recent.clear()
        self._recent.append(value)
        return start

    def _is_jump(self, value: float) -> bool:
        """Whether it moves by a quarter of the fit's progress, and far more than those before."""
        if len(self._recent) < FEWEST_VALUES:
            return False
        later = list(self._recent)[len(self._recent) // 2 :]
        progress, jump = later[-1] - self._first, later[-1] - value
        usual_move = max(abs(after - before) for before, after in pairwise(later))
        is_clear = min(abs(progress), abs(jump)) > 1.5 * usual_move
        return is_clear and abs(jump) >= abs(progress) / 4


def counter_in(line: str) -> int | None:
    """The epoch or step that a line of output gives first."""
    match = _COUNTER.search(line)
    return int(match[1] or match[2]) if match else None


def fold_in(output: bytes) -> int | None:
    """The number of the fold that some output names last."""
    numbers = _FOLD.findall(output)
    return int(numbers[-1]) if numbers else None
