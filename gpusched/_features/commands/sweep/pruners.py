"""Early stopping as a space file's `early_terminate` describes it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import optuna
from optuna.trial import FrozenTrial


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
        ranked = sorted(_rank(other[count - 1]) for other in everyone if len(other) >= count)
        own = _rank(curve[count - 1]) if self.strict else min(map(_rank, curve))
        return bool(ranked) and own > ranked[int(len(ranked) / self.eta)]


def _rank(value: float) -> float:
    return math.inf if math.isnan(value) else value


class EarlyTerminateBrackets(optuna.pruners.BasePruner):
    """A space file's `early_terminate`. A run's opening line shows this name."""

    def __init__(self, brackets: Brackets) -> None:
        self._brackets = brackets

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        sign = -1 if study.direction == optuna.study.StudyDirection.MAXIMIZE else 1
        count = self._brackets.reached_by(len(trial.intermediate_values))

        def curve(of: FrozenTrial, length: int | None) -> list[float]:
            values = of.intermediate_values
            return [sign * values[step] for step in sorted(values)[:length]]

        everyone = (curve(other, count) for other in study.get_trials(deepcopy=False))
        return self._brackets.stops(curve(trial, None), everyone)
