"""A `--metric`: which values become the trial's curve and result, and what the user is told."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from gpusched._metrics.choosing import (
    Chooser,
    Unreadable,
    curve_source,
    is_printed,
    preference,
    printed_source,
)
from gpusched._metrics.reading import Form, Metric, Reading
from gpusched._metrics.scanning import UNITS_ADVICE
from gpusched._metrics.stream import MetricStream
from gpusched._worker.client import remark
from gpusched._worker.logged import LARGEST_STEP, WANDB, Value, next_step
from gpusched._worker.remote import study_id

_MOST_HELD = 10_000
_LOOK_EVERY = 1.0
_PLAINEST = WANDB, printed_source(Form.ASSIGNED), printed_source(Form.QUALIFIED)


def step_after(last: int, given: int | None) -> int:
    """The step that was given, if a database can hold it, or else the next."""
    is_usable = given is not None and 0 <= given <= LARGEST_STEP
    return given or 0 if is_usable else min(last + 1, LARGEST_STEP)


class ResultMetric:
    """Values from other sources than the plainest are held back, for a plainer one may follow.

    Once a trial has taken its curve from such a source, the study says so, and later ones do not
    wait.
    """

    def __init__(
        self,
        trial: Any,
        metric: Metric,
        stream: MetricStream,
        after_step: int,
        report: Callable[[Value, int], None],
    ) -> None:
        """`report` takes each value of the curve, with its step."""
        self._trial, self._after_step, self._report = trial, after_step, report
        self._chooser, self.name = Chooser(metric, "--metric"), metric.name
        self._key = f"gpusched:metric:{metric.name}"
        self._steps: dict[str, int] = {}  # the latest, by source
        self._held: dict[str, deque[tuple[Value, int]]] = {}
        self._source: str | None = None  # of the curve
        self._usual_source: str | None = None
        self._look_at = 0.0
        self._has_warned = False
        stream.follow(self._chooser, self._on_value)

    def _on_value(self, value: Value) -> None:
        source, last = value.source, self._steps.get(value.source, self._after_step)
        given = None if source == WANDB else value.step  # wandb counts the calls for all names.
        step = step_after(last, given) if is_printed(source) else next_step(given, last)
        self._steps[source] = step
        if source == self._source:
            self._report(value, step)
            return
        held = self._held.setdefault(source, deque())
        held.append((value._replace(line=self._chooser.quote(value.line)), step))
        if self._source and preference(self._source) < preference(source):
            held.clear()
        elif source in _PLAINEST or (not self._source and self._is_trusted(source)):
            self._release(source)
        elif len(held) > _MOST_HELD:
            held.popleft()

    def _is_trusted(self, source: str) -> bool:
        return len(self._held[source]) >= _MOST_HELD or source == self._known_source()

    def _known_source(self) -> str | None:
        if self._usual_source is None and time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _LOOK_EVERY
            self._usual_source = self._notes().get(f"{self._key}:source")
        return self._usual_source

    def _release(self, source: str) -> None:
        self._source, held = source, self._held.pop(source, deque())
        if held and source != WANDB:
            first = held[0][0]
            origin = f"`{first.line}`" if first.line else source
            text = f"--metric {self.name} read {first.value:.12g} from {origin}, its first value."
            remark(text, warning=False, topic=f"{self._key}:first")
        for value, step in held:
            self._report(value, step)

    @property
    def count(self) -> int:
        """The number of values so far."""
        return self._chooser.counts.total()

    def warn_if_mixed(self) -> None:
        """Tells of an ambiguous output at once, since the trial may run for hours yet."""
        if self._chooser.mixed and not (self._has_warned or self._chooser.logged_source):
            self._has_warned = True
            if not self._known_source():
                text = f"{self._chooser.objection()}. Unless a plainer line follows, trials fail."
                remark(text, warning=True, topic=f"{self._key}:mixed")

    def conclude(self) -> float | None:
        """The metric's last value. Raises Unreadable rather than give one that may be wrong."""
        result, chooser = self._chooser.result(), self._chooser
        if result is None:
            return None
        if not chooser.logged_source and chooser.last_printed and math.isfinite(result):
            self._check_like_other_trials(*chooser.last_printed)
        if not self._source:
            self._release(curve_source(chooser.counts) or min(chooser.counts, key=preference))
        if self._source != self._known_source():
            self._note("source", self._source)
        return result

    def _check_like_other_trials(self, reading: Reading, line: str) -> None:
        """950ms must not lose to another trial's 1.2s, nor a validation loss to a training loss."""
        prefix, own = f"{self._key}:kind:", [reading.split, reading.printed.unit]
        kinds = [kind for key, kind in self._notes().items() if key.startswith(prefix)]
        if not kinds:  # Read again, since another trial may be the first at the same moment.
            self._note(f"kind:{':'.join(own)}", own)
            kinds = [kind for key, kind in self._notes().items() if key.startswith(prefix)]
        head = f"--metric {self.name} cannot be read from `{self._chooser.quote(line)}`"
        for split, unit in kinds:
            if unit != reading.printed.unit:
                reason = f"other trials gave it in {unit or 'no unit'}, and {UNITS_ADVICE}"
                raise Unreadable(f"{head}: {reason}")
            if split != reading.split:
                raise Unreadable(
                    f"{head}: other trials gave it after another word; choose the value with that "
                    f"word, as in --metric 'val {self.name}', or with a regular expression"
                )

    def _notes(self) -> dict[str, Any]:
        return dict(self._trial.storage.get_study_system_attrs(study_id(self._trial.study)))

    def _note(self, what: str, value: object) -> None:
        study = study_id(self._trial.study)
        self._trial.storage.set_study_system_attr(study, f"{self._key}:{what}", value)
