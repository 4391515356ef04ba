"""A named metric's curve in the study, as system attributes of its trial.

The script's own `trial.report` values stay as they are, and a resumed run or another node finds the
curves where it finds the trials. This is part of the stored format.
"""

from collections.abc import Mapping
from typing import Any

from gpusched._metrics.logged import SOURCES

VERDICT = "gpusched:stopped_early"  # why
UNPLACED = "gpusched:curve_unplaced"  # it may go on from a checkpoint, yet counts its steps from 0
SCRIPT_ASKS = "gpusched:asks_pruner"  # on the study

Point = tuple[int, int, float]  # count, step, value


def printed_source(form: int, in_process: bool) -> str:
    """Each form of line makes a curve of its own, since a plainer one may yet appear."""
    return f"output {form}{'a' if in_process else 'b'}"


def is_from_log(source: str) -> bool:
    return source.startswith("output ") and source.endswith("b")


def preference(source: str) -> tuple[int, str]:
    """The lowest is preferred."""
    return SOURCES.index(source) if source in SOURCES else len(SOURCES), source


def key_of(name: str, attempt: int, source: str, count: int) -> str:
    return f"gpusched:curve:{name}:{attempt}:{source}:{count}"


def points_by_source(attrs: Mapping[str, Any], name: str) -> dict[str, list[Point]]:
    """Of the latest attempt that has any."""
    prefix, attempts = f"gpusched:curve:{name}:", dict[int, dict[str, list[Point]]]()
    for key, stored in attrs.items():
        if key.startswith(prefix) and len(parts := key[len(prefix) :].split(":")) == 3:
            attempt, source, count = parts
            points = attempts.setdefault(int(attempt), {}).setdefault(source, [])
            points.append((int(count), stored[0], float(stored[1])))
    latest = attempts[max(attempts)] if attempts else {}
    return {source: sorted(points) for source, points in latest.items()}


def main_source(lengths: Mapping[str, int]) -> str | None:
    """The preferred one with more than one value. A single one may be only a summary."""
    return min((each for each in lengths if lengths[each] > 1), key=preference, default=None)
