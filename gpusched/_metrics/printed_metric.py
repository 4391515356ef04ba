"""A `--metric` that the command prints: which values count, and what to tell the user."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from gpusched._metrics.reading import Form, Metric, Reading
from gpusched._metrics.scanning import Finding, Scanner
from gpusched._model.text import known_secrets
from gpusched._worker.client import remark
from gpusched._worker.remote import study_id

_PATTERN_ADVICE = "a regular expression with a group around the number can say which is meant"
_MOST_HELD = 10_000
_MOST_TOPICS = 20
_LONGEST_QUOTE = 300
_LOOK_EVERY = 1.0


class Unreadable(Exception):
    """The last line that gives the metric does not give it as one plain number."""


class PrintedMetric:
    """Values in a less plain form are held back from the pruner, for a plainer one may follow.

    Once a trial has ended on such a form, the study says so, and later trials do not wait.
    """

    def __init__(self, trial: Any, metric: Metric) -> None:
        self._trial, self._scanner, self._name = trial, Scanner(metric), metric.name
        self._key = f"gpusched:metric:{metric.name}"
        self._held: deque[Finding] = deque()
        self._trusted, self._look_at = Form.QUALIFIED, 0.0
        self._usual_source: str | None = None
        self._told: set[str] = set()
        self._secrets = known_secrets()

    def readings(self, lines: bytes) -> Iterator[Reading]:
        return self._release(self._scanner.scan(lines))

    def last_readings(self) -> Iterator[Reading]:
        yield from self._release(self._scanner.finish())
        while self._held:
            yield self._use(self._held.popleft())

    def _release(self, findings: Iterable[Finding]) -> Iterator[Reading]:
        for finding in findings:
            printed, form = finding.reading.printed, finding.reading.form
            if printed.value is None:
                if printed.doubt not in self._told and self._trusts(form):
                    self._tell(printed.doubt, self._refusal(finding))
                continue
            if self._held and self._held[0].reading.form != form:
                self._held.clear()
            is_long = len(finding.line) > _LONGEST_QUOTE
            self._held.append(finding._replace(line=self._excerpt(finding)) if is_long else finding)
            if len(self._held) >= _MOST_HELD:
                self._trusted = form
            while self._held and self._trusts(form):
                yield self._use(self._held.popleft())

    def _trusts(self, form: Form) -> bool:
        if form > self._trusted:
            self._look()
        return form <= self._trusted

    def _look(self) -> None:
        if time.monotonic() >= self._look_at:
            self._look_at, notes = time.monotonic() + _LOOK_EVERY, self._notes()
            self._trusted = Form(notes.get(f"{self._key}:form", self._trusted))
            self._usual_source = notes.get(f"{self._key}:source")

    def usual_source(self) -> str | None:
        """Where an earlier trial has logged the metric, if it printed none."""
        if self._usual_source is None:
            self._look()
        return self._usual_source

    def give_way_to(self, source: str) -> None:
        self._note("source", source)
        self._tell("source", f"--metric {self._name} is read from {source}", warning=False)

    def prefer_to(self, source: str, value: float) -> None:
        if result := self._scanner.result:
            other = f"the last value that {source} has logged under that name is {value:.12g}"
            self._tell("logged", f"{self._source(result)}, but {other}")

    def _use(self, finding: Finding) -> Reading:
        printed = finding.reading.printed
        if "first" not in self._told:
            self._tell("first", f"{self._source(finding)}, its first value", warning=False)
        if printed.doubt and printed.doubt not in self._told:
            self._tell(printed.doubt, f"{self._source(finding)}, but {printed.doubt}")
        return finding.reading

    def conclude(self) -> None:
        """Raises Unreadable rather than let an earlier value pass for the last."""
        result = self._scanner.result
        if unread := self._scanner.unread or (None if result else self._scanner.passed_over):
            raise Unreadable(f"{self._refusal(unread)}; {_PATTERN_ADVICE}")
        if not result:
            return
        if later := self._scanner.passed_over:
            text = f"{self._source(result)}, and passed over the later `{self._excerpt(later)}`"
            self._tell("passed over", text)
        printed, form = result.reading.printed, result.reading.form
        if form > Form.QUALIFIED:
            self._note("form", int(form))
        if printed.unit:
            self._compare_unit(result)

    def _compare_unit(self, result: Finding) -> None:
        """950ms would lose to another trial's 1.2s."""
        own = result.reading.printed.unit
        self._note(f"unit:{own}", own)
        notes = self._notes().items()
        units = {unit for key, unit in notes if key.startswith(f"{self._key}:unit:")} - {own}
        if units:
            others = ", ".join(sorted(units))
            doubt = f"other trials gave it in {others}, and units are not converted"
            self._tell("units", f"{self._source(result)}, but {doubt}")

    def _notes(self) -> dict[str, Any]:
        return dict(self._trial.storage.get_study_system_attrs(study_id(self._trial.study)))

    def _note(self, what: str, value: object) -> None:
        study = study_id(self._trial.study)
        self._trial.storage.set_study_system_attr(study, f"{self._key}:{what}", value)

    def _source(self, finding: Finding) -> str:
        value = finding.reading.printed.value
        return f"--metric {self._name} read {value:.12g} from `{self._excerpt(finding)}`"

    def _refusal(self, finding: Finding) -> str:
        reason = finding.reading.printed.doubt
        return f"--metric {self._name} cannot be read from `{self._excerpt(finding)}`: {reason}"

    def _excerpt(self, finding: Finding) -> str:
        """Of a long line, the part around the name."""
        line: str = self._secrets.hide(finding.line).strip()
        if len(line) <= _LONGEST_QUOTE:
            return line
        size, name_at = _LONGEST_QUOTE - 20, line.rfind(self._name) % len(line)
        start = max(min(name_at - size // 2, len(line) - size), 0)
        before, after = "[...] " * (start > 0), " [...]" * (start + size < len(line))
        return before + line[start : start + size] + after

    def _tell(self, topic: str, text: str, warning: bool = True) -> None:
        if topic not in self._told and len(self._told) < _MOST_TOPICS:
            self._told.add(topic)
            text = f"{text}; {_PATTERN_ADVICE}." if warning else f"{text}."
            remark(text, warning=warning, topic=f"{self._key}:{topic}")
