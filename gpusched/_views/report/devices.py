"""Plots of how the GPUs and CPU slots were used."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gpusched._model.units import show_duration
from gpusched._views.lines import show_slot
from gpusched._views.report.plots import Figure, axis, figure, label
from gpusched._views.timeline import Series, Span, Timeline

# Okabe and Ito's colours, which stay apart for colour-blind readers.
OUTCOMES = {
    "COMPLETE": ("complete", "#009e73"),
    "PRUNED": ("pruned", "#56b4e9"),
    "FAIL": ("failed", "#d55e00"),
    "INTERRUPTED": ("interrupted or moved", "#cc79a7"),
    "RESIZED": ("went on at another width", "#0072b2"),
    "DISCARDED": ("discarded and run again", "#8b8d98"),
    "RUNNING": ("running", "#e69f00"),
}
_SAMPLE_POINTS = 1000


def _time_axis(timeline: Timeline) -> tuple[Figure, float]:
    clock = timeline.clock
    name, unit = (
        ("hours", 3600) if clock > 10_800 else ("minutes", 60) if clock > 300 else ("seconds", 1)
    )
    return axis(f"{name} of running time", range=[0, clock / unit or 1]), unit


def _lanes(timeline: Timeline) -> dict[str, list[Span]]:
    """Groups the attempts by GPU, an unused one included, and then by CPU slot."""
    gpus = timeline.run.gpus
    lanes: dict[str, list[Span]] = {
        uuid: []
        for uuid in sorted(
            timeline.held, key=lambda uuid: (gpus[uuid].host, gpus[uuid].index, gpus[uuid].label)
        )
    }
    for span in sorted(
        timeline.spans, key=lambda span: ("", -1) if span.gpus else (span.node, span.slot)
    ):
        for key in span.gpus or [show_slot(span.node, span.slot)]:
            lanes.setdefault(key, []).append(span)
    return lanes


def _tracks(spans: Sequence[Span]) -> list[int]:
    """Gives each attempt a track in its lane, so that those that shared a GPU do not overlap."""
    free_from: list[float] = []
    tracks = []
    for span in spans:
        track = next((n for n, end in enumerate(free_from) if end <= span.start), len(free_from))
        free_from[track : track + 1] = [span.end]
        tracks.append(track)
    return tracks


def gantt_chart(timeline: Timeline) -> Figure:
    run, lanes, (x_axis, unit) = timeline.run, _lanes(timeline), _time_axis(timeline)
    bars: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for lane, spans in enumerate(lanes.values()):
        tracks = _tracks(spans)
        track_height = 0.8 / (max(tracks, default=0) + 1)
        for span, own_track in zip(spans, tracks, strict=True):
            track, height = (0, 0.8) if len(span.gpus) > 1 else (own_track, track_height)
            took = f"{show_duration(span.end - span.start)} {span.cause or ''}"
            took += f"<br>on {len(span.gpus)} GPUs" * (len(span.gpus) > 1)
            for name, value in [
                ("base", round(span.start / unit, 6)),
                ("x", round((span.end - span.start) / unit, 6)),
                ("y", round(lane - 0.4 + (track + 0.5) * height, 4)),
                ("width", round(height, 4)),
                ("customdata", span.number),
                ("hovertext", took.strip()),
            ]:
                bars[span.outcome][name].append(value)
    outline = 0.7 if max(map(len, lanes.values()), default=0) < 200 else 0  # or it hides the bars
    # A trial that fails at once must still be seen, so its outline has its own colour.
    lines = {"FAIL": {"width": 2 * outline, "color": OUTCOMES["FAIL"][1]}}
    data = [
        {"type": "bar", "orientation": "h", "name": name}
        | {"marker": {"color": colour, "line": lines.get(outcome, {"width": outline})}}
        | bars[outcome]
        for outcome, (name, colour) in OUTCOMES.items()
        if outcome in bars
    ]
    held = [  # behind the bars, so that what shows of it is idle time
        {"type": "rect", "x0": start / unit, "x1": end / unit, "y0": lane - 0.4, "y1": lane + 0.4}
        | {"layer": "below", "fillcolor": "rgba(136,136,136,0.22)", "line": {"width": 0}}
        for lane, key in enumerate(lanes)
        for start, end in timeline.held.get(key, [[0, timeline.clock]])
    ]
    restarts = [
        {"type": "line", "x0": at / unit, "x1": at / unit, "yref": "paper", "y0": 0, "y1": 1}
        | {"line": {"dash": "dot", "color": "#888"}}
        for at in timeline.restarts[:200]
    ]
    y_axis = {
        "tickvals": list(range(len(lanes))),
        "ticktext": [label(run.where([key])) for key in lanes],
        "range": [len(lanes) - 0.5, -0.5],
        "showgrid": False,
        "fixedrange": True,
    }
    return figure(
        "Timeline",
        data,
        x_axis,
        y_axis,
        barmode="overlay",
        shapes=held + restarts,
        height=110 + len(lanes) * (40 if len(lanes) <= 16 else 18),
    ) | {"note": "Grey is idle time. A dotted line is a resume or a further optimize call."}


def gpu_readings(timeline: Timeline) -> list[Figure]:
    return [
        _samples(timeline, "GPU memory", timeline.memory, "GiB in use", 2**30),
        _samples(timeline, "GPU utilisation", timeline.utilization, "percent", 1),
    ]


def _samples(
    timeline: Timeline, title: str, by_gpu: dict[str, Series], unit_name: str, scale: float
) -> Figure:
    """Plots a reading with a line for each GPU. A long run's samples are averaged in groups."""
    (x_axis, unit), gpus = _time_axis(timeline), timeline.run.gpus
    data = []
    for uuid, series in sorted(by_gpu.items(), key=lambda item: gpus[item[0]].index):
        size = math.ceil(len(series.x) / _SAMPLE_POINTS)
        starts = range(0, len(series.x), size)
        groups = [series.y[start : start + size] for start in starts]
        data.append(
            {
                "name": label(gpus[uuid].label),
                "mode": "lines+markers" if len(groups) < 30 else "lines",
                "x": [round(series.x[start] / unit, 4) for start in starts],
                "y": [round(sum(group) / len(group) / scale, 2) for group in groups],
            }
        )
    return figure(title, data, x_axis, axis(unit_name, rangemode="tozero"))
