"""A fixed order of the points of a brute-force search, whose space only the trials reveal.

The space is a tree with a level for each parameter. A point's index is read digit by digit: at a
parameter with n values, `index % n` picks one of them, shuffled by the seed, and `index // n` goes
on to the next parameter. Each new trial gets the lowest index whose point no trial has taken.
"""

import math
import random
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

from msgspec import Struct
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from gpusched._study.sampling.exhaustive import width

UNKNOWN = -1
"""In place of an index: which is the lowest depends on what a running trial does next."""

Path = tuple[float, ...]  # for each parameter so far, the position of its value among all


class _Node(Struct):
    width: int = 0  # how many values the next parameter has; 0 if no trial has asked for one
    children: dict[float, "_Node"] = {}
    has_finished: bool = False  # a trial has ended here
    # The index, counted from here, that has to wait to see whether a running trial goes further.
    open_from: int | None = None


def is_finite(span: BaseDistribution) -> bool:
    return math.isfinite(width(span))


def value_for(trial: FrozenTrial, index: int, span: Any, seed: int) -> Any:
    """Gives the value of the trial's next parameter at the point with this index."""
    path: Path = ()
    for count, position in _steps(trial):
        path, index = (*path, position), index // count
    count = int(width(span))
    position = _shuffled(seed, path, count)[index % count]
    if isinstance(span, CategoricalDistribution):
        return span.choices[position]
    exact = Decimal(str(span.low)) + position * Decimal(str(span.step))  # as Optuna's sampler
    return span.to_external_repr(float(exact))


def first_free(
    trials: list[FrozenTrial], seed: int, index_of: Callable[[FrozenTrial], int | None]
) -> int | None:
    """Finds the lowest index whose point is not taken. None means that all are."""
    root = _Node()
    ends = [(trial, _add(root, trial)) for trial in trials]
    for trial, node in ends:
        if trial.state.is_finished():
            node.has_finished = True
        elif (index := index_of(trial)) is not None:
            _destination(root, trial, index, seed).open_from = 1
        elif node.width:  # it was enqueued, or is another sampler's, and may go any way from here
            return UNKNOWN
        else:
            node.open_from = node.open_from or 0
    found = _lowest(root, (), seed)
    if found is None:
        return None
    lowest, is_sure = found
    return lowest if is_sure else UNKNOWN


def _steps(trial: FrozenTrial) -> Iterator[tuple[int, float]]:
    """Gives, for each of the trial's parameters, the number of values and its own's position."""
    for name, distribution in trial.distributions.items():
        span: Any = distribution
        value = float(span.to_internal_repr(trial.params[name]))
        if isinstance(span, CategoricalDistribution):
            yield len(span.choices), value
        elif span.step:
            yield int(width(span)), round((value - span.low) / span.step, 6)
        else:  # a float whose range is one value
            yield 1, 0.0


def _add(node: _Node, trial: FrozenTrial) -> _Node:
    for count, position in _steps(trial):
        node.width = count
        node = node.children.setdefault(position, _Node())
    return node


def _destination(node: _Node, trial: FrozenTrial, index: int, seed: int) -> _Node:
    """Follows a running trial's parameters, and then its index, as far as the tree is known."""
    path: Path = ()
    drawn = (position for _, position in _steps(trial))
    while node.width:
        position = next(drawn, float(_shuffled(seed, path, node.width)[index % node.width]))
        path, index = (*path, position), index // node.width
        node = node.children.setdefault(position, _Node())
    return node


def _lowest(node: _Node, path: Path, seed: int) -> tuple[int, bool] | None:
    """Finds the lowest index below a node that may be free, and whether it surely is."""
    if not node.width:
        return None if node.has_finished else (node.open_from or 0, node.open_from is None)
    found = []
    for digit, position in enumerate(_shuffled(seed, path, node.width)):
        below = _lowest(node.children.get(position, _Node()), (*path, float(position)), seed)
        if below and below[0] == 0:  # no later digit can give a lower index
            return digit, below[1]
        if below:
            found.append((digit + node.width * below[0], below[1]))
    return min(found, default=None)


@lru_cache(maxsize=4096)
def _shuffled(seed: int, path: Path, count: int) -> list[int]:
    return random.Random(repr((seed, path))).sample(range(count), count)
