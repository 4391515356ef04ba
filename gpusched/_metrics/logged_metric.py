"""A `--metric` that the command gives to a library, or to `gpusched.log`."""

import math
from collections import deque
from collections.abc import Iterator

from gpusched._metrics.logged import SOURCES, Value, next_step

_MOST_HELD = 10_000
_DIGITS = range(2, 13)


class LoggedMetric:
    """Its values are held back, for a printed one or a preferred source may follow."""

    def __init__(self, after_step: int) -> None:
        self._after_step = after_step
        self._held: dict[str, deque[tuple[int, float]]] = {}
        self._latest: dict[str, tuple[int, float]] = {}

    def add(self, logged: Value) -> None:
        last_step, _ = self._latest.get(logged.source, (self._after_step, 0.0))
        point = self._latest[logged.source] = next_step(logged.step, last_step), logged.value
        self._held.setdefault(logged.source, deque(maxlen=_MOST_HELD)).append(point)

    def release(self, source: str | None) -> Iterator[tuple[int, float]]:
        """Steps and values."""
        while held := self._held.get(source or ""):
            yield held.popleft()

    @property
    def source(self) -> str | None:
        return next((source for source in SOURCES if source in self._latest), None)

    @property
    def last_value(self) -> float | None:
        return self._latest[self.source][1] if self.source else None


def is_rounding_of(printed: float, exact: float) -> bool:
    if math.isnan(printed) or math.isnan(exact):
        return math.isnan(printed) and math.isnan(exact)
    roundings = (float(f"{exact:.{digits}{form}}") for digits in _DIGITS for form in "fg")
    return printed == exact or printed in roundings
