"""What all plots share. A plot is the plain data that plotly.js draws.

A trace's `customdata` holds trial numbers. From them the page makes the text under the pointer,
and opens the trial on a click.
"""

import html
import math
from collections.abc import Sequence
from typing import Any

from gpusched._model.text import printable, shorten
from gpusched._record.ranking import best_first, sign_of
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views.lines import evenly
from gpusched._views.report.scales import scale_for_values
from gpusched._views.timeline import Series, Timeline

Figure = dict[str, Any]

BLUE, RED, AMBER, FAINT = "#2f8be0", "#d55e00", "#e69f00", "rgba(136,136,136,0.45)"
PRUNED_BLUE, GREEN = "#56b4e9", "#009e73"
_PRUNED_LINE = {"width": 1.5, "color": PRUNED_BLUE}
_PRUNED_AT_VALUE, _PRUNED_AT_EDGE = "pruned, at its last value", "pruned, without a value"
_EDGE_AXIS = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}


class Results:
    """A run's complete and pruned trials, with those from outside it that its log knows."""

    def __init__(self, timeline: Timeline, winner: int | None = None) -> None:
        """`winner` is the trial that `confirm` ranked first."""
        run = self.run = timeline.run
        every = [] if run.is_queue or not run.is_ranked else run.every_trial()
        self.trials = [
            trial
            for trial in every
            if trial.state == "COMPLETE" and len(trial.values or ()) == len(run.directions)
        ]
        self.pruned = [trial for trial in every if trial.state == "PRUNED"]
        self.front = run.front()
        self.leaders = self.front or [best for best in [run.best] if best and self.trials]
        self.winner = next((trial for trial in self.trials if trial.number == winner), None)
        self.reports = timeline.reports
        self._reports_are_values = self._compare_reports()

    def _compare_reports(self) -> bool:
        """Whether trials report the quantity that they return, and not a loss for an accuracy."""
        alike = [
            any(
                math.isclose(value, point, rel_tol=0.1)
                for point in (curve.y[-1], min(curve.y), max(curve.y))
            )
            for trial, value in zip(self.trials, column(self.trials, 0), strict=True)
            if (curve := self.reports.get(trial.number)) and curve.y
        ]
        return len(self.run.directions) == 1 and 2 * sum(alike) >= len(alike)

    def last_value(self, pruned: TrialSummary) -> float | None:
        """A pruned trial's last report, if that can stand on the objective's axis."""
        value = pruned.latest_value if self._reports_are_values else None
        return value if value is not None and math.isfinite(value) else None

    def ranked(self, index: int = 0) -> list[TrialSummary]:
        """The feasible trials, the best in one objective first."""
        return best_first(self.trials, self.run.directions[index], index) if self.trials else []


def label(text: str, limit: int = 160) -> str:
    """Escapes a text for plotly, which would follow tags and links in it."""
    return html.escape(printable(shorten(text, limit)), quote=False)


def figure(title: str, data: list[Figure], x: Figure, y: Figure, **layout: Any) -> Figure:
    traces = [trace for trace in data if trace["x"]]
    if any("yaxis" in trace for trace in traces):
        layout["yaxis2"] = _EDGE_AXIS
    return {"title": printable(title), "data": traces, "layout": {"xaxis": x, "yaxis": y, **layout}}


def axis(title: str, **more: Any) -> Figure:
    return {"title": {"text": title}, **more}


def of_objective(run: RunSummary, index: int) -> str:
    """The end of a title, where there are several objectives."""
    return f", {run.objective_name(index)}" if len(run.directions) > 1 else ""


def value_axis(results: Results, index: int) -> Figure:
    run = results.run
    values = [value for value in column(results.trials, index) if math.isfinite(value)]
    leaders = column(results.ranked(index)[:1], index)
    values += [v for v in map(results.last_value, results.pruned) if v is not None]
    title = label(f"{run.objective_name(index)}, to {run.directions[index]}", 60)
    return axis(title, **scale_for_values(values, leaders))


def column(trials: Sequence[TrialSummary], index: int) -> list[float]:
    return [(trial.values or ())[index] for trial in trials]


def thinned(curve: Series, most: int) -> tuple[list[int], list[float]]:
    """Samples a curve's steps and values. Where a retry repeats a step, its value counts."""
    values = dict(zip(curve.x, curve.y, strict=True))
    steps = evenly(sorted(values), most)
    return list(map(int, steps)), [float(f"{values[step]:.6g}") for step in steps]


def dots(
    results: Results, trials: Sequence[TrialSummary], x: Sequence[Any], index: int
) -> list[Figure]:
    """Traces of trials by one objective, with a marker for each standing.

    A pruned trial without a comparable value is drawn at the plot's worse edge, on a hidden axis.
    """
    size = 7 if len(trials) < 1000 else 4
    pruned = {"color": PRUNED_BLUE, "size": size, "symbol": "x-thin", "line": _PRUNED_LINE}
    leading = {"color": RED, "size": size + 4, "symbol": "diamond"}
    markers = {
        _PRUNED_AT_VALUE: pruned,
        _PRUNED_AT_EDGE: pruned,
        "trial": {"color": BLUE, "size": size, "opacity": 0.7},
        "infeasible": {"color": FAINT, "size": size, "symbol": "x"},
        **dict.fromkeys(("best", "best in the search", "front"), leading),
        "confirmed best": {"color": GREEN, "size": size + 7, "symbol": "star"},
    }
    traces: dict[str, Figure] = {
        name: {"name": name, "mode": "markers", "marker": marker}
        | {"x": [], "y": [], "customdata": []}
        for name, marker in markers.items()
    }
    traces[_PRUNED_AT_EDGE]["yaxis"] = "y2"
    marks = standings(results)
    for trial, at in zip(trials, x, strict=True):
        if trial.state != "PRUNED":
            kind, value = marks.get(trial.number, "trial"), (trial.values or ())[index]
        elif (last := results.last_value(trial)) is not None:
            kind, value = _PRUNED_AT_VALUE, last
        else:
            kind, value = _PRUNED_AT_EDGE, 0.5 + 0.48 * sign_of(results.run.directions[index])
        traces[kind]["x"].append(at)
        traces[kind]["y"].append(value)
        traces[kind]["customdata"].append(trial.number)
    return list(traces.values())


def standings(results: Results) -> dict[int, str]:
    """Gives the best and the infeasible trials the word that marks them in plots and table."""
    lead = "front" if results.front else "best in the search" if results.winner else "best"
    marks = {trial.number: lead for trial in results.leaders}
    marks |= {trial.number: "infeasible" for trial in results.trials if not trial.feasible}
    return marks | ({results.winner.number: "confirmed best"} if results.winner else {})
