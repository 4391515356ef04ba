"""Follows a command for its trial: reports its values, and asks whether it may go on."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from gpusched._metrics.choosing import Unreadable
from gpusched._metrics.reading import Metric, NamedMetric
from gpusched._metrics.result import ResultMetric, step_after
from gpusched._metrics.scanning import Lines
from gpusched._metrics.stream import MetricStream
from gpusched._model.assignment import SUSPENDABLE, assignment
from gpusched._model.messages import Log
from gpusched._model.text import known_secrets
from gpusched._worker import logged, patches, process_tree
from gpusched._worker.client import Client, Suspended
from gpusched._worker.logged import REPORT, Value

__all__ = ["Progress", "Unreadable", "stoppers"]

EVERY_VALUE_UP_TO = 10_000

_TRACEBACK = b"Traceback (most recent call last):\n"
_SLOW_PACE = 0.1  # seconds between the values that are stored beyond that
_ASK_EVERY = 0.05
_LAST_WORDS = 0.25  # a command that ends this soon after a poor value has simply finished


class Stopper(Protocol):
    """What follows the command beside `--metric`, and may have it ended."""

    stream: MetricStream

    def values_since_verdict(self) -> int | None:
        """None for as long as the command may go on."""

    def terminate(self) -> None: ...


stoppers: list[Stopper] = []  # of this trial's process


class Progress:
    def __init__(
        self, trial: Any, metrics: Sequence[Metric], after_step: int | None = None
    ) -> None:
        """Values without a step of their own are counted on from `after_step`."""
        self._trial, self._after_step = trial, -1 if after_step is None else after_step
        self.stream = stoppers[0].stream if stoppers else MetricStream()
        self._metrics = [
            ResultMetric(trial, metric, self.stream, self._after_step, self._on_step)
            for metric in metrics
        ]
        self.settled: dict[str, float] = {}  # results that a tracker has given, by name
        self.listeners: dict[bytes, Callable[[bytes], None]] = {}  # by a report's first word
        self.listeners[logged.WORD] = lambda line: self.stream.put(logged.parse(line))
        if any(isinstance(metric, NamedMetric) for metric in metrics) and assignment():
            patches.enable_in_children("metrics")
        self._reported: dict[int, tuple[int, float]] = {}  # the latest step and value, by rank
        self._reports, self._report_count = Lines(), 0
        self._values_before_traceback: int | None = None
        self._stored: set[int] = set()
        self._store_at = self._ask_at = 0.0
        self._has_news = self._ends_on_bad_report = False
        self._end_at = self._stop_at = math.inf
        self.bad_report: str | None = None
        self._suspended: Suspended | None = None

    def on_output(self, data: bytes) -> None:
        before, traceback, rest = data.rpartition(_TRACEBACK)
        if traceback:
            self.stream.put_output(before + traceback)
            self._values_before_traceback = self._value_count()
        self.stream.put_output(rest)
        for metric in () if self._goes_by_reports() or self.settled else self._metrics:
            metric.warn_if_mixed()

    @property
    def ends_in_traceback(self) -> bool:
        """Whether the command has printed a traceback, and given no value since."""
        return self._values_before_traceback == self._value_count()

    def _value_count(self) -> int:
        return self._report_count + sum(metric.count for metric in self._metrics)

    def _on_step(self, value: Value, step: int) -> None:
        if not self._goes_by_reports():
            self._store(value, step)

    def log(self, step: int, numbers: dict[str, float]) -> None:
        """Records numbers in the event log, as `gpusched.log` does."""
        if (given := assignment()) and given.address:
            with self._noting_suspension():
                Client(given.address).post(Log(step, numbers))

    def _goes_by_reports(self) -> bool:
        return bool(self._reported) and len(self._metrics) <= 1

    def on_report(self, data: bytes) -> None:
        for line in filter(bytes.strip, self._reports.feed(data).splitlines()):
            word, _, rest = line.partition(b" ")
            try:
                if word in self.listeners:
                    self.listeners[word](rest)
                    continue
                value, given, rank = _parse_report(line)
            except ValueError:
                self._complain(line)
                continue
            self._ends_on_bad_report = False
            self._report_count += 1
            if rank in self._reported or len(self._reported) < EVERY_VALUE_UP_TO:
                step = step_after(self._reported.get(rank, (self._after_step,))[0], given)
                self._reported[rank] = step, value
                if rank == 0:
                    self._store(Value(REPORT, REPORT, None if given is None else step, value), step)

    def _complain(self, line: bytes) -> None:
        is_first, self._ends_on_bad_report = self.bad_report is None, True
        text = known_secrets().hide(line.decode(errors="replace"))
        self.bad_report = f"the report {text[:80]!r} is not VALUE or VALUE STEP"
        if is_first:
            print(f"gpusched: {self.bad_report}; such lines are skipped", file=sys.stderr)

    def _store(self, value: Value, step: int) -> None:
        if len(self._metrics) > 1:  # Optuna has no curves for several objectives.
            return
        if self._is_due(step):
            self._stored.add(step)
            with self._noting_suspension():
                self._trial.report(value.value, step)
            self._has_news = True
        self.stream.put(value._replace(source=REPORT, name=REPORT))

    def _is_due(self, step: int) -> bool:
        if step in self._stored:  # Optuna keeps a step's first value.
            return False
        if self._end_at < math.inf:
            self._end_at = 0  # The value that was pruned was not the command's last.
            return False
        if len(self._stored) >= EVERY_VALUE_UP_TO:
            if (now := time.monotonic()) < self._store_at:
                return False
            self._store_at = now + _SLOW_PACE
        return True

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
            if self._ends_on_bad_report:
                raise Unreadable(f"{self.bad_report}, and it was the command's last")
            return [self._reported[min(self._reported)][1]]
        self.stream.end_output()
        return [
            self.settled[metric.name] if metric.name in self.settled else metric.conclude()
            for metric in self._metrics
        ] or [None]

    def names_seen(self) -> list[str]:
        return self.stream.names_seen()

    def last_lines(self, count: int) -> list[str]:
        return self.stream.last_lines(count)


def _parse_report(line: bytes) -> tuple[float, int | None, int]:
    """A line of the report descriptor, `VALUE [STEP [RANK]]`. Raises ValueError."""
    value, *rest = line.split()
    if len(rest) > 2:
        raise ValueError("too many fields")
    step, rank = [*map(int, rest), None, None][:2]
    return float(value), step, rank or 0
