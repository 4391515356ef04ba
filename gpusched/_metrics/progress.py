"""What a command has made known so far; tells its trial, and asks whether to go on."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from gpusched._metrics import libraries, logged
from gpusched._metrics.logged import LARGEST_STEP
from gpusched._metrics.logged_metric import LoggedMetric, is_rounding_of
from gpusched._metrics.printed_metric import PrintedMetric, Unreadable
from gpusched._metrics.reading import Metric, NamedMetric, Reading
from gpusched._metrics.scanning import Lines, Sample, without_escapes
from gpusched._model.assignment import SUSPENDABLE, assignment
from gpusched._model.messages import Log
from gpusched._model.text import known_secrets
from gpusched._worker import process_tree
from gpusched._worker.children.environment import watch_in_children
from gpusched._worker.client import Client, Suspended

__all__ = ["Progress", "Unreadable", "stoppers"]

EVERY_VALUE_UP_TO = 10_000

_SLOW_PACE = 0.1  # between the values that are stored beyond that
_ASK_EVERY = 0.05
_LAST_WORDS = 0.25  # a command that ends this soon after a poor value has simply finished
_MOST_NAMES = 1000


class Stopper(Protocol):
    """What follows the command beside `--metric`, and may have it ended."""

    on_value: Callable[[logged.Value], None]
    on_output: Callable[[bytes], None]

    def values_since_verdict(self) -> int | None:
        """None for as long as the command may go on."""

    def terminate(self) -> None: ...


stoppers: list[Stopper] = []  # of this trial's process


class _Series:
    """The values from one source."""

    def __init__(self, step: int) -> None:
        self.value: float | None = None
        self.step = step

    def add(self, value: float | None, step: int | None) -> None:
        is_given = step is not None and 0 <= step <= LARGEST_STEP
        self.value = value
        self.step = step or 0 if is_given else min(self.step + 1, LARGEST_STEP)


class Progress:
    def __init__(
        self, trial: Any, metrics: Sequence[Metric], after_step: int | None = None
    ) -> None:
        """Values without a step of their own are counted on from `after_step`."""
        self._trial, self._after_step = trial, -1 if after_step is None else after_step
        self._printed = [(PrintedMetric(trial, m), _Series(self._after_step)) for m in metrics]
        self._names = [metric.name for metric in metrics]
        self._logged: dict[str, _Series] = {}  # by name; they take the place of printed values
        self.listeners: dict[bytes, Callable[[bytes], None]] = {}  # by a report's first word
        self.listeners[logged.WORD] = self._on_metric
        named = [metric.name for metric in metrics if isinstance(metric, NamedMetric)]
        self._from_libraries = {name: LoggedMetric(self._after_step) for name in named}
        self._logged_names: dict[str, None] = {}
        if named and assignment():
            watch_in_children(libraries.__name__)
        self._reported: dict[int, _Series] = {}  # by rank
        self._output, self._reports = Lines(), Lines()
        self._sample = Sample()
        self._stored: set[int] = set()
        self._store_at = self._ask_at = 0.0
        self._has_news = False
        self._end_at = self._stop_at = math.inf
        self.bad_report: str | None = None
        self._suspended: Suspended | None = None

    def on_output(self, data: bytes) -> None:
        self._sample.add(data)
        self._scan(data)
        for stopper in stoppers:
            stopper.on_output(data)

    def _scan(self, data: bytes) -> None:
        if self._printed and not self._goes_by_reports():
            lines = without_escapes(self._output.feed(data))
            for metric, series in self._not_logged():
                self._add(metric.readings(lines), series)

    def _not_logged(self) -> list[tuple[PrintedMetric, _Series]]:
        named = zip(self._names, self._printed, strict=True)
        return [printed for name, printed in named if name not in self._logged]

    def on_logged(self, name: str, value: float, is_step: bool) -> None:
        """A metric's value as a library was given it. One that is no step is only a result."""
        series = self._logged.setdefault(name, _Series(self._after_step))
        series.value = value
        if is_step and not self._goes_by_reports():
            series.add(value, None)
            self._store(series)

    def _on_metric(self, line: bytes) -> None:
        value = logged.parse(line)
        if value.name and len(self._logged_names) < _MOST_NAMES:
            self._logged_names[value.name] = None
        if value.name in self._from_libraries:
            self._from_libraries[value.name].add(value)
            metric, series = self._printed[self._names.index(value.name)]
            if series.value is None and value.name not in self._logged:
                self._store_logged(value.name, metric.usual_source())
        for stopper in stoppers:
            stopper.on_value(value)

    def _store_logged(self, name: str, source: str | None) -> None:
        for step, value in self._from_libraries[name].release(source):
            if not self._goes_by_reports():
                (point := _Series(step)).value = value
                self._store(point)

    def log(self, step: int, numbers: dict[str, float]) -> None:
        """As if the command had called `gpusched.log`."""
        if (given := assignment()) and given.address:
            with self._noting_suspension():
                Client(given.address).post(Log(step, numbers))

    def _goes_by_reports(self) -> bool:
        return bool(self._reported) and len(self._printed) <= 1

    def _add(self, readings: Iterable[Reading], series: _Series) -> None:
        for reading in readings:
            series.add(reading.printed.value, reading.step)
            self._store(series)

    def on_report(self, data: bytes) -> None:
        for line in filter(bytes.strip, self._reports.feed(data).splitlines()):
            word, _, rest = line.partition(b" ")
            try:
                if word in self.listeners:
                    self.listeners[word](rest)
                    continue
                value, step, rank = _parse_report(line)
            except ValueError:
                self._complain(line)
                continue
            if rank in self._reported or len(self._reported) < EVERY_VALUE_UP_TO:
                self._reported.setdefault(rank, _Series(self._after_step)).add(value, step)
                if rank == 0:
                    self._store(self._reported[0])

    def _complain(self, line: bytes) -> None:
        if self.bad_report is None:
            text = known_secrets().hide(line.decode(errors="replace"))
            self.bad_report = f"the report {text[:80]!r} is not VALUE or VALUE STEP"
            print(f"gpusched: {self.bad_report}; such lines are skipped", file=sys.stderr)

    def _store(self, series: _Series) -> None:
        if len(self._printed) > 1 or series.step in self._stored:
            return  # Optuna has no curves for several objectives, and keeps a step's first value
        if self._end_at < math.inf:
            self._end_at = 0  # it was not the last value
            return
        if len(self._stored) >= EVERY_VALUE_UP_TO:
            if (now := time.monotonic()) < self._store_at:
                return
            self._store_at = now + _SLOW_PACE
        self._stored.add(series.step)
        with self._noting_suspension():
            self._trial.report(series.value, series.step)
        self._has_news = True

    @contextmanager
    def _noting_suspension(self) -> Iterator[None]:
        """The command has not waited for the answer: the steps that it has taken since count."""
        try:
            yield
        except Suspended as suspended:
            self._suspended = suspended
            del os.environ[SUSPENDABLE]

    def next_look(self) -> float:
        return min(self._ask_at if self._has_news else self._end_at, self._stop_at)

    def wants_end(self) -> bool:
        if self._has_news and not self._suspended and time.monotonic() >= self._ask_at:
            self._has_news = False
            with self._noting_suspension():
                if self._trial.should_prune():
                    self._end_at = time.monotonic() + _LAST_WORDS
            self._ask_at = time.monotonic() + _ASK_EVERY
        if self._suspended:
            raise self._suspended
        for stopper in stoppers:
            if (later := stopper.values_since_verdict()) is not None:
                self._stop_at = 0 if later else min(self._stop_at, time.monotonic() + _LAST_WORDS)
        return time.monotonic() >= min(self._end_at, self._stop_at)

    def terminate(self) -> None:
        if stoppers and not self._suspended:
            stoppers[0].terminate()
        else:
            process_tree.terminate_descendants()

    def finish(self) -> list[float | None]:
        """The last value of each metric. What was reported goes first.

        Raises Unreadable.
        """
        self.on_report(b"\n")
        if self._goes_by_reports():
            return [self._reported[min(self._reported)].value]
        self._scan(b"\n")
        named = zip(self._names, self._printed, strict=True)
        return [self._result(name, *printed) for name, printed in named] or [None]

    def _result(self, name: str, metric: PrintedMetric, series: _Series) -> float | None:
        """A printed value goes before a library's, unless it is only that one rounded."""
        if name in self._logged:
            return self._logged[name].value
        self._add(metric.last_readings(), series)
        library = self._from_libraries.get(name)
        if not library or not (source := library.source) or (exact := library.last_value) is None:
            metric.conclude()
            return series.value
        try:
            metric.conclude()
        except Unreadable:
            series.value = None
        if series.value is None:
            metric.give_way_to(source)
            self._store_logged(name, source)
        elif not is_rounding_of(series.value, exact):
            metric.prefer_to(source, exact)
            return series.value
        return exact

    def names_seen(self) -> list[str]:
        return [*self._logged_names, *self._sample.names()]

    def last_lines(self, count: int) -> list[str]:
        return self._sample.last_lines(count)


def _parse_report(line: bytes) -> tuple[float, int | None, int]:
    """A line of the report descriptor, `VALUE [STEP [RANK]]`. Raises ValueError."""
    value, *rest = line.split()
    if len(rest) > 2:
        raise ValueError("too many fields")
    step, rank = [*map(int, rest), None, None][:2]
    return float(value), step, rank or 0
