"""A named metric's curve in the study, as system attributes of its trial.

The script's own `trial.report` values stay as they are, and a resumed run or another node finds the
curves where it finds the trials. This is part of the stored format.
"""

from collections.abc import Mapping
from typing import Any

from gpusched._features.early_stop.history import Point

VERDICT = "gpusched:stopped_early"  # why
UNPLACED = "gpusched:curve_unplaced"  # it may go on from a checkpoint, yet counts its steps from 0
SCRIPT_ASKS = "gpusched:asks_pruner"  # on the study


def fits_key(name: str | None, source: str) -> str:
    """The key under which a trial says that a source's values are not one training's."""
    return f"gpusched:curve_fits:{name or ''}:{source}"


def entry(name: str, attempt: int, source: str, point: Point) -> tuple[str, object]:
    """The key and the value of a point's attribute."""
    key = f"gpusched:curve:{name}:{attempt}:{source}:{point.place}"
    return key, [point.step, repr(point.value)]


def points_by_source(attrs: Mapping[str, Any], name: str) -> dict[str, list[Point]]:
    """The points of the latest attempt that has any."""
    prefix, attempts = f"gpusched:curve:{name}:", dict[int, dict[str, list[Point]]]()
    for key, stored in attrs.items():
        if key.startswith(prefix) and len(parts := key[len(prefix) :].split(":")) == 3:
            attempt, source, place = parts
            points = attempts.setdefault(int(attempt), {}).setdefault(source, [])
            points.append(Point(int(place), stored[0], float(stored[1])))
    latest = attempts[max(attempts)] if attempts else {}
    return {source: sorted(points) for source, points in latest.items()}
