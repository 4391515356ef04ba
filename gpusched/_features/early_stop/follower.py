"""In a trial's process: stores its curve in the study, and asks whether it may go on."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import optuna

from gpusched._features.early_stop import stored
from gpusched._features.early_stop.fits import (
    FitDetector,
    Fits,
    counter_in,
    fold_in,
    is_boosting_round,
)
from gpusched._features.early_stop.history import Point
from gpusched._features.early_stop.rule import next_count
from gpusched._metrics.choosing import Chooser, curve_source, is_from_log, preference
from gpusched._metrics.reading import most_like, parse_metric
from gpusched._metrics.stream import MetricStream
from gpusched._model.assignment import Assignment
from gpusched._worker import logged, remote
from gpusched._worker.client import Client, remark
from gpusched._worker.logged import Value

_PROGRESS_BAR = re.compile(r"%\||s/step|it/s|ETA:")
_NO_POINT = Point(0, -1, 0.0)


@dataclass
class _Series:
    """The values from one source."""

    latest: Point = _NO_POINT
    due: int = 1  # the place of the next value that is stored and judged
    kept: dict[int, float] = field(default_factory=dict)  # the stored values, by step
    detector: FitDetector = field(default_factory=FitDetector)


class Follower:
    """It listens to its `stream`, to which others give the trial's output and logged values."""

    def __init__(
        self, trial: optuna.Trial, given: Assignment, name: str | None, is_command: bool
    ) -> None:
        """Without a name it goes by `trial.report`."""
        self.stream = MetricStream()
        self.has_verdict = False
        self.values_since_verdict = 0
        self._trial, self._given, self._name = trial, given, name
        self._client, self._is_command = Client(given.address), is_command
        self._may_go_on = given.attempt > 0 or any(Path(given.checkpoint_dir).glob("*"))
        self._series: dict[str, _Series] = {}
        self._stored_fits: dict[str, Fits] = {}  # by source
        self._has_reported = self._library_trains = False
        self._judged_source = ""
        self._fold: int | None = None  # that the output has named
        self._chooser = Chooser(parse_metric(name), "--early-stop") if name else None
        if self._chooser:
            self.stream.follow(self._chooser, self._add)
        self.stream.on_any_value.append(self._on_any_value)
        self.stream.on_any_output.append(self._on_output)
        if remote.stored_trial(trial).system_attrs.get(stored.VERDICT):
            remote.set_system_attr(trial, stored.VERDICT, None)  # It was an earlier attempt's.

    def _on_any_value(self, value: Value) -> None:
        if value.source == logged.REPORT:
            self._has_reported = True
            if not self._name:
                self._add(value)
        elif value.name == logged.BEGINS:
            self._library_trains |= value.source != logged.WANDB
            for series in self._series.values():
                series.detector.announce()

    def _on_output(self, lines: bytes, in_process: bool) -> None:
        # Other output comes in bulk, so it is not known which values a change of fold precedes.
        if (in_process or self._fold is None) and (fold := fold_in(lines)) is not None:
            self._fold = fold
        for source, count in self._chooser.mixed.items() if self._chooser else ():
            # One odd line may be only a closing summary.
            if count > 1 and not self._is_outranked(source) and self._note_fits(source, Fits.MIXED):
                text = f"{self._objection()} No trial is stopped by such lines."
                remark(text, topic="early stop mixed")

    def _note_fits(self, source: str, fits: Fits) -> bool:
        """Stores what is known of a source's fits, and says whether that is new."""
        if is_new := fits > self._stored_fits.get(source, Fits.ONE):
            self._stored_fits[source] = fits
            remote.set_system_attr(self._trial, stored.fits_key(self._name, source), int(fits))
        return is_new

    def _main_source(self) -> str | None:
        return curve_source({source: each.latest.place for source, each in self._series.items()})

    def _is_outranked(self, source: str) -> bool:
        main = self._main_source()
        return main is not None and preference(main) < preference(source)

    def _add(self, value: Value) -> None:
        if self._is_outranked(source := value.source):
            return
        if self._name and self._library_trains and _PROGRESS_BAR.search(value.line):
            return  # It is redrawn by the clock, and the library logs the same by the epoch.
        if self.has_verdict:
            self.values_since_verdict += source == self._judged_source
            return
        counter = counter_in(value.line) if value.step is None else value.step
        if self._may_go_on and not self._series and self._starts_anywhere(value, counter):
            remote.set_system_attr(self._trial, stored.UNPLACED, True)
        series, fold = self._series.setdefault(source, _Series()), fold_in(value.line.encode())
        series.detector.add(value.value, counter, self._fold if fold is None else fold)
        self._note_fits(source, series.detector.fits)
        if is_boosting_round(value.line):
            self._note_fits(source, Fits.MAYBE_SEVERAL)
        step = logged.next_step(value.step, series.latest.step)
        point = series.latest = Point(series.latest.place + 1, step, value.value)
        if point.place >= series.due:
            series.due = next_count(point.place)
            self._store(value, point)
            if not series.detector.is_in_doubt:
                self._judged_source = source
                self.has_verdict = self._client.call("should_prune")

    def _starts_anywhere(self, value: Value, counter: int | None) -> bool:
        """Whether a trial's first value has no step that tells how far its training has come."""
        if value.step is None:
            return counter not in (0, 1)
        return self._is_command and value.step == 0

    def _store(self, value: Value, point: Point) -> None:
        """Reported values are in the study already."""
        if not (self._name and self._chooser):
            return
        self._series[value.source].kept[point.step] = point.value
        attribute = stored.entry(self._name, self._given.attempt, value.source, point)
        remote.set_system_attr(self._trial, *attribute)
        if point.place == 2 and value.source == min(self._series, key=preference):
            line = self._chooser.quote(value.line)
            how = f"printed: `{line}`" if line else f"logged by {value.source}"
            text = f"--early-stop follows {self._name} as it is {how}."
            remark(text, warning=False, topic="early stop source")

    def _objection(self) -> str:
        objection = self._chooser and self._chooser.objection()
        return f"{objection}." if objection else ""

    @property
    def may_need_log(self) -> bool:
        """Whether its curve may be in output that only the trial's log has."""
        main = self._main_source()
        return main is None or is_from_log(main)

    def curve_to_report(self) -> dict[int, float]:
        """The named metric's values by step, unless the trial has reported values of its own."""
        if self._has_reported or not self._series:
            return {}
        series = self._series[self._main_source() or min(self._series, key=preference)]
        return series.kept | {series.latest.step: series.latest.value}

    def complaint(self) -> str | None:
        """What to tell the user, if the trial has returned without a curve."""
        if self._main_source() or Fits.MIXED in self._stored_fits.values():
            return None
        has = "only one value of" if self._series else "no value of"
        names = ", ".join(most_like(self._name or "", self.stream.names_seen())) or "none"
        text = (
            f"Trial {self._given.number} has ended with {has} {self._name or 'trial.report'}, and "
            f"--early-stop stops nothing without a curve. Names seen: {names}."
        )
        if objection := self._objection():
            text += f" {objection}"
        if self._name and self._has_reported:
            text += " It has reported values, which --early-stop report would go by."
        return text
