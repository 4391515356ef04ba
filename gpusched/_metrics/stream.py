"""The one way by which a trial's printed and logged values reach those who follow a metric."""

import threading
from collections.abc import Callable

from gpusched._metrics.choosing import Chooser
from gpusched._metrics.scanning import Lines, Sample, without_escapes
from gpusched._worker.logged import REPORT, Value

_MOST_NAMES = 1000

Listener = Callable[[Value], None]


class MetricStream:
    """Any thread may call it. Listeners are called one at a time."""

    def __init__(self) -> None:
        self.on_any_value: list[Listener] = []  # whatever is logged or reported
        self.on_any_output: list[Callable[[bytes, bool], None]] = []  # lines, and `in_process`
        self._followed: list[tuple[Chooser, Listener]] = []
        self._lines = {True: Lines(), False: Lines()}
        self._sample = Sample()
        self._names: dict[str, None] = {}
        self._lock, self._is_reading = threading.RLock(), False

    def follow(self, chooser: Chooser, listener: Listener) -> None:
        """Gives the listener each value of the chooser's metric, from every source."""
        self._followed.append((chooser, listener))

    def put(self, value: Value) -> None:
        """Takes a value that was logged or reported."""
        with self._lock:
            if value.name and value.source != REPORT and len(self._names) < _MOST_NAMES:
                self._names[value.name] = None
            for listener in self.on_any_value:
                listener(value)
            for chooser, listener in self._followed:
                if chooser.take(value):
                    listener(value)

    def put_output(self, data: bytes, in_process: bool = False) -> None:
        """Takes some output: from the trial's log or pipe, or else as its Python writes it."""
        with self._lock:
            if not in_process:
                self._sample.add(data)
            if self._is_reading or not (self._followed or self.on_any_output):
                return  # A signal handler may print in the middle of a reading.
            self._is_reading = True
            try:
                self._read(without_escapes(self._lines[in_process].feed(data)), in_process)
            finally:
                self._is_reading = False

    def _read(self, lines: bytes, in_process: bool) -> None:
        for chooser, listener in self._followed:
            for value in chooser.read(lines, in_process):
                listener(value)
        for on_output in self.on_any_output:
            on_output(lines, in_process)

    def end_output(self) -> None:
        """Reads what is left of the last line, and of the last progress bar."""
        with self._lock:
            self._read(without_escapes(self._lines[False].feed(b"\n")), False)
            for chooser, listener in self._followed:
                for value in chooser.read_last():
                    listener(value)

    def names_seen(self) -> list[str]:
        """The names that were logged, or printed before a number."""
        with self._lock:
            return [*self._names, *self._sample.names()]

    def last_lines(self, count: int) -> list[str]:
        return self._sample.last_lines(count)
