"""A metric's curve in the study, as system attributes of its trial.

The script's own `trial.report` values stay as they are, and a resumed run or another node finds the
curves where it finds the trials. This is part of the stored format.
"""

from collections.abc import Mapping
from typing import Any

from gpusched._features.early_stop.fits import FitDetector, Start
from gpusched._features.early_stop.history import Point

REPORTED = "report"  # the name under which `trial.report` values are kept

# These are about the trial's latest attempt, which clears what an earlier one has left.
VERDICT = "gpusched:stopped_early"  # why
UNPLACED = "gpusched:curve_unplaced"  # it may go on from a checkpoint, yet counts its steps from 0
NAMES_FOLDS = "gpusched:curve_has_folds"
MIXED = "gpusched:curve_mixed"  # the name, and the form of line that gives two quantities under it
OF_ATTEMPT = VERDICT, UNPLACED, NAMES_FOLDS, MIXED
ATTEMPT = "gpusched:curve_attempt"  # whose points count; without it, the latest that has any

SCRIPT_ASKS = "gpusched:asks_pruner"  # on the study


def entry(name: str, attempt: int, source: str, point: Point) -> tuple[str, object]:
    """The key and the value of a point's attribute."""
    key = f"gpusched:curve:{name}:{attempt}:{source}:{point.place}"
    return key, [point.step, repr(point.value), int(point.start)]


def next_attempt(attrs: Mapping[str, Any], name: str) -> int:
    """A number for the points of an attempt that begins now."""
    used = [attrs.get(ATTEMPT, -1), *(attempt for attempt, *_ in _entries(attrs, name))]
    return int(max(used)) + 1


def points_by_source(attrs: Mapping[str, Any], name: str) -> dict[str, list[Point]]:
    """The points of the latest attempt."""
    entries = sorted(_entries(attrs, name))
    latest = attrs.get(ATTEMPT, entries[-1][0] if entries else 0)
    points: dict[str, list[Point]] = {}
    detectors: dict[str, FitDetector] = {}
    for attempt, source, place, (step, text, *start) in entries:
        if attempt == latest:
            value = float(text)
            if not start:  # Earlier releases did not store where a fit begins.
                start = [detectors.setdefault(source, FitDetector()).add(value)]
            points.setdefault(source, []).append(Point(place, step, value, Start(start[0])))
    return points


def _entries(attrs: Mapping[str, Any], name: str) -> list[tuple[int, str, int, Any]]:
    """Each has the attempt, the source, the point's place, and what is stored of the point."""
    prefix = f"gpusched:curve:{name}:"
    split = ((key[len(prefix) :].split(":"), attrs[key]) for key in attrs if key.startswith(prefix))
    return [(int(key[0]), key[1], int(key[2]), value) for key, value in split if len(key) == 3]
