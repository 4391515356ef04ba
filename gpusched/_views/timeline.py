"""A run's attempts, curves and GPU readings over time, and its table of trials."""

import csv
import io
import json
import re
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from gpusched._model import events as ev
from gpusched._model.text import printable
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views.feed import is_discard
from gpusched._views.lines import job_of

# Where the list separator is a semicolon or a tab, a spreadsheet starts a cell after each.
_FORMULA = re.compile(r"""(^|[;\t\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


class Series:
    __slots__ = ("x", "y")

    def __init__(self) -> None:
        self.x, self.y = array("d"), array("d")

    def add(self, x: float, y: float) -> None:
        self.x.append(x)
        self.y.append(y)

    def cut(self, x: float) -> None:
        """Drop the points from x on."""
        self.y = array("d", (y for at, y in zip(self.x, self.y, strict=True) if at < x))
        self.x = array("d", (at for at in self.x if at < x))


@dataclass(slots=True)
class Span:
    """One attempt. Times are on the run's own clock, which stands still until a resume."""

    number: int
    gpus: tuple[str, ...]
    slot: int
    start: float
    end: float
    outcome: str = "RUNNING"  # or a state, INTERRUPTED, RESIZED or DISCARDED
    cause: str | None = None
    node: str = ""


@dataclass
class Timeline:
    run: RunSummary
    with_curves: bool = True
    spans: list[Span] = field(default_factory=list)
    restarts: list[float] = field(default_factory=list)
    held: dict[str, list[list[float]]] = field(default_factory=dict)  # by GPU: [from, to]
    memory: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))  # bytes
    utilization: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    reports: dict[int, Series] = field(default_factory=lambda: defaultdict(Series))
    metrics: dict[str, dict[int, Series]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(Series))
    )
    user_attrs: dict[int, dict[str, Any]] = field(default_factory=dict)
    _open: dict[int, Span] = field(default_factory=dict)
    _reporter: dict[int, int] = field(default_factory=dict)  # by trial: the attempt last heard
    _holding: dict[str, list[float]] = field(default_factory=dict)
    _earlier_calls: float = 0.0

    @property
    def clock(self) -> float:
        return self._earlier_calls + (self.run.calls[-1].elapsed if self.run.calls else 0.0)

    def apply(self, event: ev.Event) -> None:
        self.run.apply(event)
        match event:
            case ev.Reported():
                if self.with_curves:
                    if self._reporter.get(event.number, event.attempt) != event.attempt:
                        self.reports[event.number].cut(event.step)  # as the study does
                    self._reporter[event.number] = event.attempt
                    self.reports[event.number].add(event.step, event.value)
            case ev.Logged():
                for name, value in event.metrics.items() if self.with_curves else ():
                    self.metrics[name][event.number].add(event.step, value)
            case ev.AttemptStarted():
                now = self.clock
                span = Span(event.number, event.gpus, event.slot, now, now, node=event.node)
                self.spans.append(span)
                self._open[event.number] = span
            case ev.AttemptEnded() if event.number in self._open:
                span, cause = self._open.pop(event.number), event.outcome.cause
                cut_short = cause == "interrupted" or (cause == "gpu-lost" and not event.final)
                span.end, span.cause = self.clock, cause
                span.outcome = "INTERRUPTED" if cut_short else event.outcome.state
                if cause == "resized":
                    span.outcome = "RESIZED"
            case ev.TrialFinished() | ev.TrialAdded() if event.user_attrs:
                self.user_attrs[event.number] = event.user_attrs
            case ev.GpusSampled():
                self._sample(event)
            case ev.RunStarted():
                self._earlier_calls = sum(call.elapsed for call in self.run.calls[:-1])
                if self.clock and len(self.run.current_starts()) == 1:  # not a further node
                    self.restarts.append(self.clock)
                self._follow_pool()
            case ev.RunEnded() | ev.GpuAdded() | ev.GpuWithdrawn():
                self._follow_pool()
        if is_discard(event):
            self._discard(event.number)

    def _discard(self, number: int) -> None:
        if span := next((span for span in reversed(self.spans) if span.number == number), None):
            span.outcome, span.cause = "DISCARDED", "conflict"
        for curves in [self.reports, *self.metrics.values()]:
            curves.pop(number, None)

    def catch_up(self, live: bool) -> None:
        """Bring what is still open up to the last event. Only a live run's trials go on."""
        for period in self._holding.values():
            period[1] = self.clock
        for span in self._open.values():
            span.end, span.outcome = self.clock, "RUNNING" if live else "INTERRUPTED"

    def _follow_pool(self) -> None:
        """Open and close periods so that they match the summary's GPUs and attempts."""
        for uuid in self.run.pool - self._holding.keys():
            self._holding[uuid] = [self.clock, self.clock]
            self.held.setdefault(uuid, []).append(self._holding[uuid])
        for uuid in self._holding.keys() - self.run.pool:
            self._holding.pop(uuid)[1] = self.clock
        for number in self._open.keys() - self.run.active.keys():
            span = self._open.pop(number)
            span.end, span.outcome = self.clock, "INTERRUPTED"

    def _sample(self, event: ev.GpusSampled) -> None:
        clock = self.clock
        for gpu in event.gpus:
            if gpu.total_memory is not None and gpu.free_memory is not None:
                self.memory[gpu.uuid].add(clock, gpu.total_memory - gpu.free_memory)
            if gpu.utilization is not None:
                self.utilization[gpu.uuid].add(clock, gpu.utilization)


def timeline_of(
    folder: RunFolder, live: bool, with_curves: bool = True, now: float | None = None
) -> Timeline:
    """Reads a run's history. With `now`, a run that has not ended is extended to that time."""
    timeline = Timeline(folder.empty_summary(), with_curves)
    for event in folder.read_events():
        timeline.apply(event)
    if now:
        timeline.run.advance_to(now)
    timeline.catch_up(live)
    return timeline


def trial_table(timeline: Timeline, folder: RunFolder) -> tuple[list[str], list[list[Any]]]:
    """The columns and the rows. Names follow Optuna's `trials_dataframe`."""
    run = timeline.run
    objectives = len(run.calls[-1].started.directions) if run.calls else 1
    values = ["value"] if objectives == 1 else [f"values_{n}" for n in range(objectives)]
    records = [_record(trial, values, timeline) for trial in run.every_trial()]
    names = dict.fromkeys(name for record in records for name in record)
    columns = [
        *("number", "state", *values),
        *(name for name in names if name.startswith("params_")),
        *(["command"] if any(record["command"] for record in records) else []),
        *(["node"] if folder.is_shared else []),
        *("cause", "device", "attempts", "datetime_start", "seconds", "step"),
        *(name for name in names if name.startswith(("metrics_", "user_attrs_"))),
        "message",
    ]
    return columns, [[record.get(name) for name in columns] for record in records]


def _record(trial: TrialSummary, value_names: list[str], timeline: Timeline) -> dict[str, Any]:
    attempts = trial.attempts
    seconds = [attempt.seconds for attempt in attempts if attempt.ended]
    began = datetime.fromtimestamp(attempts[0].started).astimezone() if attempts else None
    return {
        "number": trial.number,
        "state": trial.state,
        **dict(zip(value_names, trial.values or (), strict=False)),
        "command": job_of(trial, timeline.run),
        "cause": trial.cause,
        "device": timeline.run.place_of(trial) if attempts else None,
        "node": trial.node,
        "attempts": sum(not attempt.discarded for attempt in attempts),
        "datetime_start": began and began.isoformat(timespec="seconds"),
        "seconds": round(sum(seconds), 3) if seconds else None,
        "step": trial.step,
        "message": trial.outcome.message if trial.outcome else None,
        **_named("params", trial.params),
        **_named("metrics", trial.metrics or {}),
        **_named("user_attrs", timeline.user_attrs.get(trial.number, {})),
    }


def _named(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {
        f"{prefix}_{name}": json.dumps(value, ensure_ascii=False)
        if isinstance(value, dict | list)
        else value
        for name, value in values.items()
    }


def csv_of(folder: RunFolder) -> str:
    """Writes a row for each trial. No spreadsheet takes a user's text in it for a formula."""
    columns, rows = trial_table(timeline_of(folder, live=False, with_curves=False), folder)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in [columns, *rows])
    return text.getvalue()


def _inert(cell: Any) -> Any:
    return _FORMULA.sub(r"\1'", printable(cell)) if isinstance(cell, str) else cell
