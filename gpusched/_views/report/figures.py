"""The report's plots in their order, and those of the results."""

import itertools
from collections.abc import Iterator, Sequence

from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views.lines import evenly
from gpusched._views.report import plots, scales
from gpusched._views.report.devices import OUTCOMES, gantt_chart, gpu_readings
from gpusched._views.report.parameters import parameter_figures
from gpusched._views.report.plots import Figure, Results, axis, column, figure, label
from gpusched._views.timeline import Series, Timeline

_COLOURS = "#d55e00", "#2f8be0", "#009e73", "#e69f00", "#cc79a7", "#9467bd", "#17becf", "#a6761d"
_BEST_CURVES, _BEST_POINTS = len(_COLOURS), 200
_OTHER_CURVES, _OTHER_POINTS = 200, 50
MOST_METRICS, _MOST_PAIRS, _MOST_OBJECTIVES = 12, 6, 6


def figures(timeline: Timeline, results: Results, left_out: list[str]) -> list[Figure]:
    """The plots that have something to show. What they omit is added to `left_out`."""
    run, trials = results.run, results.trials
    objectives = range(
        min(len(run.directions), _MOST_OBJECTIVES) if trials or results.pruned else 0
    )
    pairs = list(itertools.combinations(objectives, 2))
    for what, count, most in [
        ("objectives", len(run.directions), _MOST_OBJECTIVES),
        ("pairs of objectives", len(pairs), _MOST_PAIRS),
        ("metrics", len(timeline.metrics), MOST_METRICS),
    ]:
        if count > most:
            left_out.append(f"The plots have the first {most} of {count} {what}.")
    made = [
        gantt_chart(timeline),
        *(_history(results, index) for index in objectives),
        *(_front(results, *pair) for pair in pairs[:_MOST_PAIRS]),
        *parameter_figures(results, objectives, left_out),
        *_learning_curves(timeline, results, left_out),
        *gpu_readings(timeline),
    ]
    return [one for one in made if one["data"] or one.get("says_why")]


def _history(results: Results, index: int) -> Figure:
    run, trials = results.run, results.trials
    feasible = [trial for trial in trials if trial.feasible and run.has_run(trial)]
    better = max if run.directions[index] == "maximize" else min
    best = {
        "name": "this run's best so far" if run.added else "best so far",
        "mode": "lines",
        "x": [trial.number for trial in feasible],
        "y": list(itertools.accumulate(column(feasible, index), better)),
        "line": {"shape": "hv", "color": plots.AMBER},
        "hoverinfo": "skip",
    }
    shown = [*trials, *results.pruned]
    data = [*plots.dots(results, shown, [trial.number for trial in shown], index), best]
    title = "Optimisation history" + plots.of_objective(run, index)
    y_axis = plots.value_axis(results, index)
    return figure(title, data, axis("trial"), y_axis) | {"note": scales.note_on(y_axis)}


def _front(results: Results, a: int, b: int) -> Figure:
    run, trials = results.run, results.trials
    which = f", {run.objective_name(a)} and {run.objective_name(b)}"
    return figure(
        "Pareto front" + which * (len(run.directions) > 2),
        plots.dots(results, trials, column(trials, a), b),
        *(plots.value_axis(results, index) for index in (a, b)),
    )


def _learning_curves(timeline: Timeline, results: Results, left_out: list[str]) -> Iterator[Figure]:
    run = timeline.run
    leaders = evenly(results.front, _BEST_CURVES) or results.ranked()
    if results.winner:
        leaders = [results.winner, *(trial for trial in leaders if trial is not results.winner)]
    metrics = dict(itertools.islice(timeline.metrics.items(), MOST_METRICS))
    if max(map(len, [timeline.reports, *metrics.values()])) > _BEST_CURVES + _OTHER_CURVES:
        left_out.append(
            f"The plots of learning curves have the best {_BEST_CURVES} trials and a sample of "
            f"{_OTHER_CURVES} others."
        )
    yield _curves(run, "Learning curves", "reported value", timeline.reports, leaders)
    for name, curves in metrics.items():
        yield _curves(run, f"Learning curves: {name}", label(name, 60), curves, leaders)


def _curves(
    run: RunSummary,
    title: str,
    y_title: str,
    curves: dict[int, Series],
    leaders: Sequence[TrialSummary],
) -> Figure:
    best = [trial.number for trial in leaders if trial.number in curves][:_BEST_CURVES]
    others = [number for number in curves if number not in best]
    sample = evenly(others, _OTHER_CURVES)
    name = "others" if len(sample) == len(others) else f"{len(sample)} of {len(others)} others"
    # One trace for all the other curves draws much faster than one for each.
    rest = _trace(name, mode="lines", line={"color": plots.FAINT, "width": 1})
    # A line of one point is invisible, so every curve has a mark at its end.
    ends = {
        state: _trace(word, mode="markers", marker={"color": colour, "symbol": symbol, "size": 7})
        for state, symbol in [("PRUNED", "x"), ("FAIL", "x"), ("INTERRUPTED", "square")]
        for word, colour in [OUTCOMES[state]]
    }
    plain_ends = _trace("", mode="markers", marker={"color": plots.FAINT}, showlegend=False)
    for number in sample:
        x, y = plots.thinned(curves[number], _OTHER_POINTS)
        _extend(rest, number, [*x, None], [*y, None])
        trial = run.trials[number]
        state = "INTERRUPTED" if trial.cause == "interrupted" else trial.state
        _extend(ends.get(state, plain_ends), number, x[-1:], y[-1:])
    data = [rest, plain_ends, *ends.values()]
    for number, colour in zip(best, _COLOURS, strict=False):
        x, y = plots.thinned(curves[number], _BEST_POINTS)
        mode = "lines+markers" if len(x) < 3 else "lines"
        data.append(_trace(f"trial {number}", mode=mode, line={"color": colour}))
        _extend(data[-1], number, x, y)
    which = "Trials of the front" if len(run.directions) > 1 else "The best trials"
    scale = scales.scale_for_curves([curves[n].y for n in best], [curves[n].y for n in sample])
    note = f"{which} are in colour. A mark shows where another ended. {scales.note_on(scale)}"
    return figure(title, data, axis("step"), axis(y_title, **scale)) | {"note": note.strip()}


def _trace(name: str, **style: object) -> Figure:
    return {"name": name, "x": [], "y": [], "customdata": [], "hoverinfo": "text+x+y", **style}


def _extend(trace: Figure, number: int, x: Sequence[object], y: Sequence[object]) -> None:
    trace["x"] += x
    trace["y"] += y
    trace["customdata"] += [number] * len(x)
