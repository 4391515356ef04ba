"""Finds a metric in a command's output, as it comes and in bounded memory."""

import json
import re
import string
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from gpusched._values.errors import SetupError

LONGEST_LINE = 2**20

_TOKEN = (string.ascii_letters + string.digits + "_.,+-/").encode()
_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\r\n]*(?:\x07|\x1b\\)|\([0-B])")
_LINE = re.compile(rb"([^\r\n]*)(\r*\n|\r+)")
_NUMBER = (
    r"[+-]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?|\d+\.\d*|\.\d+|\d+(?!,\d))(?:[eE][+-]?\d+)?"
    r"(?![.:]?\d|[eE][+-]?\d)|(?i:nan|inf(?:inity)?)\b)"
)
_WRAPPER = r"""(?:[\w.]{1,20}\()?["'\[]{0,2}"""  # tensor(0.3), np.float64(0.3), [0.3], "0.3"


def without_escapes(data: bytes) -> bytes:
    return _ESCAPES.sub(b"", data) if b"\x1b" in data else data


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
            line = self._start.rstrip(_TOKEN) + b" ~ " + line.lstrip(_TOKEN)
        self._start, self._open = None, bytearray(data[last + 1 :])
        return line + data[first : last + 1]

    def _extend(self, data: bytes) -> None:
        self._open += data
        if self._start is None and len(self._open) > LONGEST_LINE:
            self._start = bytes(self._open[: LONGEST_LINE // 2])
        if self._start is not None:
            del self._open[: -LONGEST_LINE // 2]


class Reading(NamedTuple):
    value: float
    step: int | None = None


class NamedMetric:
    def __init__(self, name: str) -> None:
        if not name.strip():
            raise SetupError("--metric is empty. Give the name that the command prints.")
        self.name = name = name.strip()
        self.sought = f'{name}=NUMBER, {name}: NUMBER or a JSON line with "{name}"'
        self._path = re.split(r"[./]", name)
        self.clue = self._path[-1].encode(errors="replace") if name.isascii() else b""
        own = re.escape(name)
        # The name comes first, which lets the search skip ahead. Then: is it all of a name?
        self._pattern = re.compile(
            rf"""{own}(?<!\w{own})(?<![\w-][./-]{own})["']?\s*[=:]\s*{_WRAPPER}({_NUMBER})"""
        )

    def read(self, line: str) -> Reading | None:
        if line.lstrip().startswith("{"):
            with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
                return self._from_json(json.loads(line))
        found = self._pattern.findall(line)
        return Reading(float(found[-1].replace(",", ""))) if found else None

    def _from_json(self, record: dict[str, object]) -> Reading | None:
        value = record
        for key in [self.name] if self.name in record else self._path:
            value = value[key]  # type: ignore[assignment]
        if value is None or isinstance(value, bool):
            return None
        step = record.get("step")
        return Reading(float(value), step if type(step) is int else None)  # type: ignore[arg-type]


class PatternMetric:
    clue = b""

    def __init__(self, pattern: str) -> None:
        self.name, self.sought = pattern, f"a line that matches {pattern}"
        try:
            self._pattern = re.compile(pattern)
        except (re.error, OverflowError) as error:
            raise SetupError(f"--metric {pattern} is no regular expression: {error}.") from None
        named = self._pattern.groupindex
        groups = [n for n in range(1, self._pattern.groups + 1) if n != named.get("step")]
        if "value" not in named and len(groups) != 1:
            raise SetupError(
                f"--metric {pattern} must have one group, in parentheses, around the number; "
                "or else name it: (?P<value>...)."
            )
        self._group = named.get("value") or groups[0]

    def read(self, line: str) -> Reading | None:
        reading = None
        for match in self._pattern.finditer(line):
            with suppress(ValueError):
                step = match.groupdict().get("step")
                value = float((match[self._group] or "").rstrip(".,;"))
                reading = Reading(value, int(step) if step else None)
        return reading


Metric = NamedMetric | PatternMetric


def parse_metric(text: str) -> Metric:
    """Names such as mAP50(B) have parentheses too, but none of the other marks."""
    is_pattern = "\\" in text or ("(" in text and any(mark in text for mark in "[*+?"))
    return PatternMetric(text) if is_pattern else NamedMetric(text)


class Scanner:
    """A progress bar shows one value many times over; that counts once."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._last: Reading | None = None
        self._redrawing = False

    def scan(self, lines: bytes) -> Iterator[Reading]:
        """`lines` are whole, and free of escapes."""
        clue = self._metric.clue
        if clue not in lines:
            self._redrawing = lines.endswith(b"\r") if lines else self._redrawing
            return
        for line, end in _LINE.findall(lines):
            in_bar, self._redrawing = self._redrawing, end.endswith(b"\r")
            if clue in line and (reading := self._metric.read(line.decode(errors="replace"))):
                if reading != self._last or not (in_bar or self._redrawing):
                    yield reading
                self._last = reading


def parse_report(line: bytes) -> tuple[Reading, int]:
    """A line of the report descriptor, `VALUE [STEP [RANK]]`. Raises ValueError."""
    value, *rest = line.split()
    if len(rest) > 2:
        raise ValueError("too many fields")
    step, rank = [*map(int, rest), None, None][:2]
    return Reading(float(value), step), rank or 0
