"""In a trial's process: stores its curve in the study, and asks whether it may go on."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import optuna

from gpusched._features.early_stop import stored
from gpusched._features.early_stop.fits import FEWEST_VALUES, FitDetector, counter_in, fold_in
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
    fit_began: int = 1  # at this place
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
        self._has_reported = self._library_trains = self._is_mixed = self._names_folds = False
        self._judged_source = ""
        self._fold: int | None = None
        self._attempt = self._begin_attempt()
        self._chooser = Chooser(parse_metric(name), "--early-stop") if name else None
        if self._chooser:
            self.stream.follow(self._chooser, self._add)
        self.stream.on_any_value.append(self._on_any_value)
        self.stream.on_any_output.append(self._on_output)

    def _begin_attempt(self) -> int:
        """Voids what earlier attempts have stored, and returns the number for this one's points."""
        attrs = remote.stored_trial(self._trial).system_attrs
        if attempt := stored.next_attempt(attrs, self._name or stored.REPORTED):
            remote.set_system_attr(self._trial, stored.ATTEMPT, attempt)
        for key in filter(attrs.get, stored.OF_ATTEMPT):
            remote.set_system_attr(self._trial, key, None)
        return attempt

    def _on_any_value(self, value: Value) -> None:
        if value.source == logged.REPORT:
            self._has_reported = True
            if not self._name:
                self._add(value)
        elif value.name == logged.BEGINS:
            self._library_trains |= value.source != logged.WANDB
            self._announce_fit()

    def _on_output(self, lines: bytes, in_process: bool) -> None:
        if in_process:  # Other output comes in bulk, so it is not known which values it precedes.
            self._note_fold(fold_in(lines))
        elif fold_in(lines) is not None:
            self._note_folds()
        if self._chooser and not self._is_mixed:
            self._note_mixture(self._chooser)

    def _note_fold(self, fold: int | None) -> None:
        if fold not in (None, self._fold):
            self._fold = fold
            self._announce_fit()
            self._note_folds()

    def _note_folds(self) -> None:
        if not self._names_folds:
            self._names_folds = True
            remote.set_system_attr(self._trial, stored.NAMES_FOLDS, True)

    def _note_mixture(self, chooser: Chooser) -> None:
        """One odd line may be only a closing summary."""
        for source, count in chooser.mixed.items():
            if count > 1 and not (self._is_mixed or self._is_outranked(source)):
                self._is_mixed = True
                remote.set_system_attr(self._trial, stored.MIXED, [self._name, source[:-1]])
                text = f"{chooser.objection()}. No trial is stopped by such lines."
                remark(text, topic="early stop mixed")

    def _announce_fit(self) -> None:
        for series in self._series.values():
            series.detector.announce()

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
        self._note_fold(fold_in(value.line.encode()) if self._is_own_line(source) else None)
        counter = counter_in(value.line) if value.step is None else value.step
        if self._may_go_on and not self._series and self._starts_anywhere(value, counter):
            remote.set_system_attr(self._trial, stored.UNPLACED, True)
        series = self._series.setdefault(source, _Series())
        before, start = series.latest, series.detector.add(value.value, counter)
        step = logged.next_step(value.step, before.step)
        point = series.latest = Point(before.place + 1, step, value.value, start)
        if start:
            self._store(source, before)
            series.fit_began = point.place
        if point.place >= series.due or point.place < series.fit_began + FEWEST_VALUES:
            series.due = next_count(point.place)
            self._store(source, point)
            self._tell_source(value, point)
            self._judged_source = source
            self.has_verdict = self._client.call("should_prune")

    def _is_own_line(self, source: str) -> bool:
        """False if the log only repeats what the trial's Python has written before."""
        return not (is_from_log(source) and f"{source[:-1]}a" in self._series)

    def _starts_anywhere(self, value: Value, counter: int | None) -> bool:
        """Whether a trial's first value has no step that tells how far its training has come."""
        if value.step is None:
            return counter not in (0, 1)
        return self._is_command and value.step == 0

    def _store(self, source: str, point: Point) -> None:
        if point.step not in (kept := self._series[source].kept):
            kept[point.step] = point.value
            name = self._name or stored.REPORTED
            remote.set_system_attr(self._trial, *stored.entry(name, self._attempt, source, point))

    def _tell_source(self, value: Value, point: Point) -> None:
        if self._chooser and point.place == 2 and value.source == min(self._series, key=preference):
            line = self._chooser.quote(value.line)
            how = f"printed: `{line}`" if line else f"logged by {value.source}"
            text = f"--early-stop follows {self._name} as it is {how}."
            remark(text, warning=False, topic="early stop source")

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
        if self._main_source() or self._is_mixed:
            return None
        has = "only one value of" if self._series else "no value of"
        names = ", ".join(most_like(self._name or "", self.stream.names_seen())) or "none"
        text = (
            f"Trial {self._given.number} has ended with {has} {self._name or 'trial.report'}, and "
            f"--early-stop stops nothing without a curve. Names seen: {names}."
        )
        if self._chooser and (objection := self._chooser.objection()):
            text += f" {objection}."
        if self._name and self._has_reported:
            text += " It has reported values, which --early-stop report would go by."
        return text
