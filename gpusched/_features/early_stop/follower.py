"""In a trial's process: follows its curve from every source, and asks whether it may go on."""

import re
import threading
from dataclasses import dataclass, field
from pathlib import Path

import optuna

from gpusched._features.early_stop import stored
from gpusched._features.early_stop.rule import next_count
from gpusched._metrics import logged
from gpusched._metrics.reading import most_like, parse_metric
from gpusched._metrics.scanning import (
    Finding,
    Lines,
    Sample,
    Scanner,
    without_escapes,
)
from gpusched._model.assignment import Assignment
from gpusched._model.text import known_secrets, shorten
from gpusched._worker import remote
from gpusched._worker.client import Client, remark

_PROGRESS_BAR = re.compile(r"%\||s/step|it/s|ETA:")
_MOST_NAMES = 1000


@dataclass
class _Series:
    count: int = 0
    due: int = 1  # the count that is judged next
    step: int = -1
    value: float = 0.0
    kept: dict[int, float] = field(default_factory=dict)  # by step


class Follower:
    """Any thread may call it."""

    def __init__(
        self, trial: optuna.Trial, given: Assignment, name: str | None, is_command: bool
    ) -> None:
        self.has_verdict = False
        self.values_since_verdict = 0
        self._trial, self._given, self._name = trial, given, name
        self._client, self._lock = Client(given.address), threading.RLock()
        self._is_command = is_command
        self._may_go_on = given.attempt > 0 or any(Path(given.checkpoint_dir).glob("*"))
        self._series: dict[str, _Series] = {}
        self._has_reported = self._library_trains = self._is_scanning = False
        self._names: dict[str, None] = {}
        self._samples = {True: Sample(), False: Sample()}
        self._readers = {
            in_process: (Lines(), Scanner(parse_metric(name)))
            for in_process in (True, False)
            if name
        }
        self._judged_source = self._unreadable = ""
        self._has_doubted = False

    def on_value(self, value: logged.Value) -> None:
        with self._lock:
            is_report = value.source == logged.REPORT
            self._has_reported |= is_report
            self._library_trains |= value.name == logged.BEGINS
            if len(self._names) < _MOST_NAMES and not is_report:
                self._names[value.name] = None
            if value.name == (self._name or logged.REPORT):
                by = f"{value.source} or wandb.log" if value.source == logged.LOG else value.source
                self._add(value.source, value.step, value.value, f"logged by {by}")

    def on_output(self, data: bytes, in_process: bool = False) -> None:
        """`in_process`: as Python writes it, which is sooner than the log has it."""
        with self._lock:
            self._samples[in_process].add(data)
            if self._is_scanning or not self._name:  # a signal handler may print meanwhile
                return
            if self._is_outranked(stored.printed_source(0, in_process)):
                return
            lines, scanner = self._readers[in_process]
            self._is_scanning = True
            try:
                for finding in scanner.scan(without_escapes(lines.feed(data))):
                    self._on_finding(finding, in_process)
            finally:
                self._is_scanning = False

    def _on_finding(self, finding: Finding, in_process: bool) -> None:
        reading, printed = finding.reading, finding.reading.printed
        if self._library_trains and _PROGRESS_BAR.search(finding.line):
            return  # it is redrawn by the clock, and the library logs the same by the epoch
        line = shorten(finding.line.strip(), 300)
        if printed.value is None:
            self._unreadable = f" It cannot be read from `{_hidden(line)}`: {printed.doubt}."
            return
        if printed.doubt and not (self._has_doubted or self.has_verdict):
            self._has_doubted = True
            read = f"--early-stop {self._name} read {printed.value:.12g} from `{_hidden(line)}`"
            remark(f"{read}, but {printed.doubt}.", topic="early stop doubt")
        source = stored.printed_source(reading.form, in_process)
        is_step = reading.step is not None and reading.step <= logged.LARGEST_STEP
        self._add(source, reading.step if is_step else None, printed.value, f"printed: `{line}`")

    def _main_source(self) -> str | None:
        return stored.main_source({source: each.count for source, each in self._series.items()})

    def _is_outranked(self, source: str) -> bool:
        main = self._main_source()
        return main is not None and stored.preference(main) < stored.preference(source)

    def _add(self, source: str, step: int | None, value: float, origin: str) -> None:
        if self._is_outranked(source):
            return
        if self.has_verdict:
            self.values_since_verdict += source == self._judged_source
            return
        is_counted = step is None or (self._is_command and step == 0)
        if self._may_go_on and is_counted and not self._series:
            remote.set_system_attr(self._trial, stored.UNPLACED, True)
        series = self._series.setdefault(source, _Series())
        series.count, series.value = series.count + 1, value
        series.step = logged.next_step(step, series.step)
        if series.count < series.due:
            return
        series.due = next_count(series.count)
        if self._name:
            series.kept[series.step] = value
            key = stored.key_of(self._name, self._given.attempt, source, series.count)
            remote.set_system_attr(self._trial, key, [series.step, repr(value)])
            if series.count == 2 and source == min(self._series, key=stored.preference):
                text = f"--early-stop follows {self._name} as it is {_hidden(origin)}."
                remark(text, warning=False, topic="early stop source")
        self._judged_source = source
        self.has_verdict = self._client.call("should_prune")

    @property
    def may_need_log(self) -> bool:
        """Whether its curve may be in output that only the trial's log has."""
        main = self._main_source()
        return main is None or stored.is_from_log(main)

    def curve_to_report(self) -> dict[int, float]:
        """The named metric's values by step, unless the trial has reported values of its own."""
        with self._lock:
            if self._has_reported or not self._series:
                return {}
            series = self._series[self._main_source() or min(self._series, key=stored.preference)]
            return series.kept | {series.step: series.value}

    def complaint(self) -> str | None:
        """What to tell the user, if the trial has returned without a curve."""
        with self._lock:
            if self._main_source():
                return None
            has = "only one value of" if self._series else "no value of"
            seen = [*filter(None, self._names)]
            seen += [name for sample in self._samples.values() for name in sample.names()]
        names = ", ".join(most_like(self._name or "", seen)) or "none"
        text = (
            f"Trial {self._given.number} has ended with {has} {self._name or 'trial.report'}, and "
            f"--early-stop stops nothing without a curve.{self._unreadable} Names seen: {names}."
        )
        if self._name and self._has_reported:
            text += " It has reported values, which --early-stop report would go by."
        return text


def _hidden(text: str) -> str:
    return str(known_secrets().hide(text))
