"""Early stopping as a space file's `early_terminate` describes it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Brackets:
    counts: tuple[int, ...]  # a trial is judged once it has given so many values
    eta: float
    strict: bool

    def reached_by(self, length: int) -> int | None:
        return max((count for count in self.counts if count <= length), default=None)

    def stops(self, curve: Sequence[float], everyone: Iterable[Sequence[float]]) -> bool:
        """Whether the curve misses the best 1/eta at its latest bracket. Lower is better."""
        if (count := self.reached_by(len(curve))) is None:
            return False
        rivals = sorted(_rank(other[count - 1]) for other in everyone if len(other) >= count)
        own = _rank(curve[count - 1]) if self.strict else min(map(_rank, curve))
        return bool(rivals) and own > rivals[int(len(rivals) / self.eta)]


def _rank(value: float) -> float:
    return math.inf if math.isnan(value) else value
