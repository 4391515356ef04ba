"""Chooses among the sources of one metric, for `--metric` and `--early-stop` alike."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from gpusched._metrics.numbers import NO_NUMBER, is_rounding_of
from gpusched._metrics.reading import LOGGED_ONLY, Metric, NamedMetric
from gpusched._metrics.scanning import Finding, Scanner
from gpusched._model.text import known_secrets
from gpusched._worker.logged import LARGEST_STEP, SOURCES, Value

_LONGEST_QUOTE = 300


class Unreadable(Exception):
    """The metric's last value is not one plain number, or it is not clear which value is meant."""


def printed_source(form: int, in_process: bool = False) -> str:
    """Each form of line is a source of its own, since a plainer one may yet appear.

    `in_process` is the output as the trial's Python writes it, which is sooner than its log has it.
    """
    return f"output {form}{'a' if in_process else 'b'}"


def is_printed(source: str) -> bool:
    return source.startswith("output ")


def is_from_log(source: str) -> bool:
    return is_printed(source) and source.endswith("b")


def preference(source: str) -> tuple[int, str]:
    """The lowest is preferred: logged values, which are exact, and then the plainest lines."""
    return SOURCES.index(source) if source in SOURCES else len(SOURCES), source


def curve_source(counts: Mapping[str, int]) -> str | None:
    """The preferred source with more than one value. A single value may be only a summary."""
    return min((source for source in counts if counts[source] > 1), key=preference, default=None)


class Chooser:
    """Takes all that a trial gives of one metric."""

    def __init__(self, metric: Metric, option: str) -> None:
        """`option` is the flag that named the metric."""
        self.metric, self._option = metric, option
        self.counts = Counter[str]()  # of values, by source
        self.mixed = Counter[str]()  # of values that were dropped, since they mix two quantities
        self._logged: dict[str, float] = {}  # the latest value, by source
        self._scanners = {in_process: Scanner(metric) for in_process in (True, False)}

    def take(self, value: Value) -> bool:
        """Notes a logged value, and says whether it is this metric's."""
        is_own = isinstance(self.metric, NamedMetric) and value.name == self.metric.name
        if is_own:
            self.counts[value.source] += 1
            self._logged[value.source] = value.value
        return is_own

    def read(self, lines: bytes, in_process: bool) -> Iterator[Value]:
        """The values in some whole lines."""
        findings = self._scanners[in_process].scan(lines) if self.metric.is_printed else ()
        return self._values(findings, in_process)

    def read_last(self) -> Iterator[Value]:
        """The value that a progress bar still holds when the output ends."""
        return self._values(self._scanners[False].finish(), False)

    def _values(self, findings: Iterable[Finding], in_process: bool) -> Iterator[Value]:
        for reading, line in findings:
            source, number = printed_source(reading.form, in_process), reading.printed.value
            if self._scanners[in_process].mixture:
                self.mixed[source] += 1
            elif number is not None:
                self.counts[source] += 1
                step = reading.step if 0 <= (reading.step or 0) <= LARGEST_STEP else None
                yield Value(source, self.metric.name, step, number, line)

    @property
    def last_printed(self) -> Finding | None:
        return self._scanners[False].result

    @property
    def logged_source(self) -> str | None:
        return min(self._logged, key=preference, default=None)

    def result(self) -> float | None:
        """The last value, as logged or else as printed. Raises Unreadable if that is in doubt."""
        objection, printed = self._scanners[False].objection, self.last_printed
        if objection and not (self._logged and objection.reading.printed.reason != NO_NUMBER):
            raise Unreadable(self.objection())
        number = printed.reading.printed.value if printed and not objection else None
        if not (source := self.logged_source):
            return number
        exact = self._logged[source]
        if printed and number is not None and not is_rounding_of(number, exact):
            raise Unreadable(
                f"{self._option} {self.metric.name} is ambiguous: {source} has last logged "
                f"{exact:.12g}, but the output ends with `{self.quote(printed.line)}`; choose the "
                f"logged value with {self._option} '{LOGGED_ONLY}{self.metric.name}', or the "
                "printed one with a regular expression that has a group around the number"
            )
        return exact

    def objection(self) -> str | None:
        """Why the output gives no clear value, if it does not, and how to choose one."""
        if not (finding := self._scanners[True].objection or self._scanners[False].objection):
            return None
        name, reading = self.metric.name, finding.reading
        how = "a regular expression that has a group around the number"
        if isinstance(self.metric, NamedMetric):
            how = f"the words before the name, as in {self._option} 'val {name}', or with {how}"
        return (
            f"{self._option} {name} cannot be read from `{self.quote(finding.line)}`: "
            f"{reading.printed.reason}; choose the value with {how}"
        )

    def quote(self, line: str) -> str:
        """A line without its secrets; of a long one, the part around the name."""
        line = str(known_secrets().hide(line)).strip()
        if len(line) <= _LONGEST_QUOTE:
            return line
        size, name_at = _LONGEST_QUOTE - 20, line.rfind(self.metric.name) % len(line)
        start = max(min(name_at - size // 2, len(line) - size), 0)
        before, after = "[...] " * (start > 0), " [...]" * (start + size < len(line))
        return before + line[start : start + size] + after
