"""Follows a metric through a command's output, as it comes and in bounded memory."""

import math
import re
import string
from collections.abc import Iterator
from typing import NamedTuple

from gpusched._metrics.numbers import BAR, Printed, is_rounding_of
from gpusched._metrics.reading import (
    HEADING,
    Form,
    Metric,
    NamedMetric,
    Reading,
    names_in,
)
from gpusched._metrics.tables import Column, column_names
from gpusched._model.text import known_secrets, without_ansi

LONGEST_LINE = 2**20
UNITS_ADVICE = "units are not converted, so print all values in one"

_KEPT = 2**16  # of the start and of the end of the output, to explain a failure
_EXTREMES = Form.EXTREME, Form.BARE_EXTREME
_WIDEST_BAR = 1000
_LONGEST_HEADING = 100
_HEADING_WITHIN = 1000  # bytes from the end of output that lacks the name
WORD_BYTES = (string.ascii_letters + string.digits + "_.,+-/").encode()
_TO_LINE_START = re.compile(rb"\x1b\[(?:[01]?G|\d{3,}D)")
_CURSOR_LEFT = re.compile(rb"\x1b\[(\d{0,2})D")
_LINE = re.compile(rb"([^\r\n]*)(\r*\n|\r+)")
_OVERWRITE = re.compile(r"(\x08*)([^\x08]+)")
_PERCENT = re.compile(rf"(?<!\d)(\d{{1,3}}){BAR.pattern}")
_EPOCH = re.compile(r"(?i)epoch\W{0,3}(\d+)")


def without_escapes(data: bytes) -> bytes:
    """Moves of the cursor within a line become carriage returns and backspaces."""
    if b"\x1b" not in data:
        return data
    data = _TO_LINE_START.sub(b"\r", data)
    return without_ansi(_CURSOR_LEFT.sub(lambda move: b"\b" * int(move[1] or 1), data))


class Lines:
    """Cuts a stream at line ends. Of an overlong line it keeps the start and the end."""

    def __init__(self) -> None:
        self._start: bytes | None = None
        self._open = bytearray()

    def feed(self, data: bytes) -> bytes:
        """The lines that are now whole. Give at most LONGEST_LINE bytes at a time."""
        ends = [position for position in (data.find(b"\n"), data.find(b"\r")) if position >= 0]
        if not ends:
            self._extend(data)
            return b""
        first, last = min(ends), max(data.rfind(b"\n"), data.rfind(b"\r"))
        self._extend(data[:first])
        line = bytes(self._open)
        if self._start is not None:  # half a name or half a number would be misread
            line = self._start.rstrip(WORD_BYTES) + b" [...] " + line.lstrip(WORD_BYTES)
        self._start, self._open = None, bytearray(data[last + 1 :])
        return line + data[first : last + 1]

    def _extend(self, data: bytes) -> None:
        self._open += data
        if self._start is None and len(self._open) > LONGEST_LINE:
            self._start = bytes(self._open[: LONGEST_LINE // 2])
        if self._start is not None:
            del self._open[: -LONGEST_LINE // 2]


class Sample:
    """The start and the end of an output."""

    def __init__(self) -> None:
        self._head, self._tail = bytearray(), bytearray()

    def add(self, data: bytes) -> None:
        self._head += data[: _KEPT - len(self._head)]
        self._tail += data[-_KEPT:]
        del self._tail[:-_KEPT]

    def names(self) -> list[str]:
        """The names of numbers."""
        head, tail = bytes(self._head), b""
        if len(head) == _KEPT:  # half a name would mislead
            head, tail = head.rstrip(WORD_BYTES), bytes(self._tail).lstrip(WORD_BYTES)
        text = _plain(head + b"\n" + tail)
        return names_in(text) + column_names(text)

    def last_lines(self, count: int) -> list[str]:
        lines = [line.strip() for line in _plain(bytes(self._tail)).splitlines() if line.strip()]
        return [line if len(line) <= 200 else f"[...] {line[-200:]}" for line in lines[-count:]]


def _plain(output: bytes) -> str:
    return str(known_secrets().hide(without_escapes(output).decode(errors="replace")))


def _drawings(line: str) -> Iterator[str]:
    """What a line shows each time that backspaces have let it be written over."""
    shown = ""
    for piece in _OVERWRITE.finditer(line):
        shown = shown[-_WIDEST_BAR : -len(piece[1]) or None] + piece[2]
        if not piece[2].isspace():
            yield shown


class Finding(NamedTuple):
    """A line that gives the metric."""

    reading: Reading
    line: str

    def refused(self, reason: str) -> "Finding":
        return self._replace(reading=self.reading._replace(printed=Printed(None, reason)))


class _Redraws:
    """A progress bar shows one value many times over; that counts once.

    A bar that shows only the value of the bar before it still stands for a step: Lightning's
    carries a value into the next epoch, and that epoch may end on the same one.
    """

    def __init__(self) -> None:
        self._last: tuple[str, int | None] | None = None
        self._place = ("", 0)  # the latest bar's epoch and percentage
        self._bar_has_counted = False
        self._repeated: Finding | None = None
        self.is_same_line = False

    def steps(self, finding: Finding) -> Iterator[Finding]:
        value = repr(finding.reading.printed.value), finding.reading.step
        bar = _PERCENT.search(finding.line) if "%" in finding.line else None
        if bar:
            epoch = _EPOCH.search(finding.line)
            place = epoch[1] if epoch else "", int(bar[1])
            if place[1] < self._place[1] or (self._place[1] == 100 and place != self._place):
                yield from self.end_bar()
            self._place = place
        if value != self._last or not (bar or self.is_same_line):
            self._bar_has_counted, self._repeated = True, None
            yield finding
        elif bar and not self._bar_has_counted:
            self._repeated = finding
        self._last, self.is_same_line = value, True

    def forget(self) -> None:
        self._last = self._repeated = None

    def end_bar(self) -> Iterator[Finding]:
        if self._repeated and self._place[1] == 100:
            yield self._repeated
        self._bar_has_counted, self._repeated = False, None


class Scanner:
    """Gives the values in the plainest form so far, and notes what makes them ambiguous."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self._column = Column(metric.name) if isinstance(metric, NamedMetric) else None
        self._redraws = _Redraws()
        self._heeds_headings = isinstance(metric, NamedMetric) and not metric.names_split
        self._heading = b""
        self.result: Finding | None = None  # the latest value in the plainest form so far
        self.mixture: Finding | None = None  # shows that lines in that form give two quantities
        self._unread: Finding | None = None  # a later line that should have replaced the result
        self._other_form: Finding | None = None  # a line that the user may as well have meant

    @property
    def objection(self) -> Finding | None:
        """A line that keeps the result from counting, with the reason."""
        is_by_itself = self.result and self.result.reading.form in (Form.ASSIGNED, Form.BARE)
        return self.mixture or self._unread or (None if is_by_itself else self._other_form)

    def scan(self, lines: bytes) -> Iterator[Finding]:
        """`lines` are whole, and free of escapes."""
        clue, redraws = self.metric.clue, self._redraws
        if clue not in lines and not (self._column and self._column.is_open):
            redraws.is_same_line &= b"\n" not in lines
            self._note_heading(lines[-_HEADING_WITHIN:])
            return
        for line, end in _LINE.findall(lines):
            if clue in line or (self._column and self._column.is_open):
                text = line.decode(errors="replace")
                for shown in _drawings(text) if "\b" in text else (text,):
                    if reading := self._read(shown):
                        yield from self._weigh(
                            Finding(reading._replace(heading=self._heading), shown)
                        )
            elif len(line) <= _LONGEST_HEADING:
                self._note_heading(line)
            if end[-1:] == b"\n":
                redraws.is_same_line = False

    def finish(self) -> Iterator[Finding]:
        return self._redraws.end_bar()

    def _note_heading(self, lines: bytes) -> None:
        if self._heeds_headings and (splits := HEADING.findall(lines)):
            self._heading = splits[-1][:3].lower()

    def _read(self, line: str) -> Reading | None:
        reading = self.metric.read(line)
        if self._column and not reading and (cell := self._column.read(line)):
            return Reading(cell, Form.BARE)
        return reading

    def _weigh(self, finding: Finding) -> Iterator[Finding]:
        new, old = finding.reading, self.result.reading if self.result else None
        if new.is_word and not (old and (new.form, new.context) == (old.form, old.context)):
            return
        if old and new.form > old.form:
            if new.form not in _EXTREMES and _differ(old, new):
                self._unread = self._other_form = finding.refused(_other_quantity(old))
            return
        if new.printed.value is None:
            self._unread = finding
            return
        if self.result and old and new.form < old.form:
            self._redraws.forget()
            self.mixture = None
            if old.form not in _EXTREMES and _differ(old, new):
                self._other_form = self.result.refused(_other_quantity(new))
        elif old and not self.mixture and (reason := _why_unlike(old, new)):
            self.mixture = finding.refused(reason)
        if new.form < Form.BARE:
            self._column = None
        self.result, self._unread = finding, None
        yield from self._redraws.steps(finding)


def _differ(one: Reading, other: Reading) -> bool:
    """Whether they are more than one value, printed with more and with fewer digits."""
    a, b = one.printed.value, other.printed.value
    return a is None or b is None or not (is_rounding_of(a, b) or is_rounding_of(b, a))


def _why_unlike(old: Reading, new: Reading) -> str:
    is_finite = math.isfinite((old.printed.value or 0) + (new.printed.value or 0))
    is_other_split = old.heading and old.heading != new.heading
    if old.printed.unit != new.printed.unit and is_finite and _differ(old, new):
        return f"the value before it is in {old.printed.unit or 'no unit'}, and {UNITS_ADVICE}"
    if (old.context != new.context or is_other_split) and _differ(old, new):
        return _other_quantity(old)
    return ""


def _other_quantity(other: Reading) -> str:
    return f"another line gives {other.printed.value:.12g}, after other words or in another form"
