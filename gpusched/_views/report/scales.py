"""Chooses a plot's axis so that a trial that diverged does not flatten the others."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Scale = dict[str, Any]  # part of an axis in plotly's layout

LINEAR: Scale = {"type": "linear", "exponentformat": "e"}
_WIDE = 100  # the ratio of values from which a linear axis flattens the small ones
_GAP = 30  # the ratio of an outlier's size to the next smaller one
_REFERENCE_CURVES = 3
_REACH = 4  # how far a curve may lie from the best ones, in multiples of their size


def log_scale(low: float, high: float) -> Scale:
    """A log scale with every tick written out: plotly's own would label 20 and 200 both as 2."""
    first, last = math.floor(math.log10(low)), math.floor(math.log10(high))
    scale: Scale = {"type": "log", "exponentformat": "e"}
    if high > 300 * low:
        return scale | {"dtick": math.ceil((last - first) / 5)}
    ticks = [float(f"{digit}e{power}") for power in range(first, last + 1) for digit in (1, 2, 5)]
    ticks = [tick for tick in ticks if low <= tick <= high]
    return scale | ({"tickvals": ticks, "ticktext": [f"{t:g}" for t in ticks]} if ticks[2:] else {})


def outliers(values: Sequence[float]) -> set[float]:
    """Finds the values whose size lies beyond a wide gap above most of the others."""
    sizes = sorted(abs(value) for value in values if value)
    for size, next_size in itertools.pairwise(sizes[(len(sizes) - 1) // 2 :]):
        if next_size > _GAP * size:
            return {value for value in values if abs(value) > size}
    return set()


def needs_log_scale(values: Sequence[float]) -> bool:
    return bool(values) and min(values) > 0 and max(values) > _WIDE * statistics.median(values)


def scale_for_values(values: Sequence[float], best: Sequence[float]) -> Scale:
    """Chooses the axis for finite values. It leaves out outliers, but never the best."""
    far = outliers(values) - set(best)
    shown = [value for value in values if value not in far]
    return _scale(shown, needs_log_scale(shown), is_cut=bool(far))


def scale_for_curves(best: Iterable[Sequence[float]], others: Iterable[Sequence[float]]) -> Scale:
    """Fits the curves that stay near the best ones, unless most of them do not."""
    leading = _extents(best)
    every = leading + _extents(others)
    if not every:
        return LINEAR
    reference = leading[:_REFERENCE_CURVES] or every
    low = statistics.median_high(low for low, _ in reference)
    high = statistics.median_low(high for _, high in reference)
    reach = _REACH * max(high - low, abs(low), abs(high))
    near = [ends for ends in every if low - reach <= ends[0] and ends[1] <= high + reach]
    lowest, highest = min(low for low, _ in every), max(high for _, high in every)
    if 2 * len(near) < len(every):
        every_end = [end for ends in every for end in ends]
        return (
            log_scale(lowest, highest) if lowest > 0 else scale_for_values(every_end, [low, high])
        )
    shown = [end for ends in near + leading[:1] for end in ends]
    is_log = 0 < _WIDE * min(shown) < max(shown)
    return _scale(shown, is_log, is_cut=lowest < min(shown) or highest > max(shown))


def _extents(curves: Iterable[Sequence[float]]) -> list[tuple[float, float]]:
    finite = ([value for value in curve if math.isfinite(value)] for curve in curves)
    return [(min(values), max(values)) for values in finite if values]


def _scale(shown: Sequence[float], is_log: bool, is_cut: bool) -> Scale:
    """Makes an axis. With `is_cut`, it spans only the values that are to be shown."""
    scale = log_scale(min(shown), max(shown)) if is_log else LINEAR
    if not is_cut:
        return scale
    low, high = map(math.log10 if is_log else float, (min(shown), max(shown)))
    margin = 0.06 * (high - low or abs(high) or 1)
    return scale | {"range": [low - margin, high + margin]}


def note_on(scale: Scale) -> str:
    """Tells the reader of values that the axis leaves out."""
    return "Some values lie far outside the plot; a double click shows all." * ("range" in scale)
