"""Finds out from the trials whether lower or higher values of the metric are better.

A direction is the sign that makes a value a loss: 1 to minimize, and -1 to maximize. A curve's
trend alone cannot settle it: a loss that overfits from the start rises as an accuracy does.
"""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import combinations

from gpusched._features.early_stop.history import History

MANY_RESULTS = 5
_FEWEST_RESULTS = 3
_MOST_RESULTS = 30  # the time to compare them grows with their square
_CLEAR_SHARE = 0.8
_FEWEST_TRENDS = 2  # more curves must move in the expected direction than against it
_LOSS = re.compile(r"(?i)loss|err|mse|mae|nll|ppl|perplexity|entropy")
_SCORE = re.compile(r"(?i)acc|auc|f1|iou|bleu|rouge|reward")


def find_direction(trials: Sequence[History], objective: int, name: str | None) -> int | None:
    """The direction that the trials show, if any. `objective` is the study's.

    `name` is the metric's, or None for reported values.
    """
    complete = [trial for trial in trials if trial.result is not None][:_MOST_RESULTS]
    if complete and (sign := _by_results(complete, objective)):
        return sign
    # Optuna takes reported values for the objective's, which a complete trial would have shown.
    expected = _suggested_by(name) if name else 0 if complete else objective
    support = expected * sum(trial.trend for trial in trials)
    is_refuted = _shown_by_results(complete, objective) == -expected
    needed = 1 if name and expected == objective else _FEWEST_TRENDS
    return expected if support >= needed and not is_refuted else None


def _shown_by_results(complete: Sequence[History], objective: int) -> int:
    """The direction in which the trials with the better results end, if it is clear, or else 0."""
    if len(complete) < _FEWEST_RESULTS:
        return 0
    return objective * _agreement((trial.points[-1].value, trial) for trial in complete)


def _suggested_by(name: str) -> int:
    """The direction that a name suggests, or 0. It counts only once curves have borne it out."""
    return 0 if "neg" in name.lower() else bool(_LOSS.search(name)) - bool(_SCORE.search(name))


def _by_results(complete: Sequence[History], objective: int) -> int:
    best = min(complete, key=lambda trial: objective * (trial.result or 0.0))
    if all(map(_returns_the_metric, complete)):
        is_no_coincidence = len({trial.result for trial in complete}) > 1
        if is_no_coincidence or best.trend != -objective:
            return objective
    sign = _shown_by_results(complete, objective)
    # The most accurate model may overfit most, and so end on the highest loss.
    if not sign or objective * _agreement((t.points[0].value, t) for t in complete) == -sign:
        return 0
    return sign if best.trend == sign or len(complete) >= MANY_RESULTS else 0


def _agreement(values: Iterable[tuple[float, History]]) -> int:
    """1 if complete trials' results clearly rise with these values, -1 if they fall, or else 0.

    Each pair of trials weighs as much as their results differ, so near ties count for little.
    """
    pairs = [(value, trial.result or 0.0) for value, trial in values]
    finite = sorted(pair for pair in pairs if all(map(math.isfinite, pair)))
    rises = [high[1] - low[1] for low, high in combinations(finite, 2) if low[0] < high[0]]
    total = sum(abs(high[1] - low[1]) for low, high in combinations(finite, 2))
    if not abs(sum(rises)) > _CLEAR_SHARE * total:
        return 0
    return 1 if sum(rises) > 0 else -1


def _returns_the_metric(trial: History) -> bool:
    """Whether its result is the last or an extreme value of its curve, up to printed digits."""
    values, result = [point.value for point in trial.points], trial.result or 0.0
    ends = values[-1], min(values), max(values)
    return len(trial.points) > 1 and any(math.isclose(end, result, rel_tol=1e-3) for end in ends)
