"""The parameters of a sweep, and how `-p NAME=DIST` gives one. Faults raise ValueError."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from gpusched._features.commands.sweep.priors import Prior
from gpusched._model.errors import SetupError
from gpusched._model.settings import MOST_GRID_POINTS
from gpusched._model.text import shorten

Label = bool | int | float | str | None

UNROUNDED = ":unrounded"  # ends the name under which a study holds the draw of a `Rounded`

_FORMS = "uniform(LOW,HIGH), loguniform(LOW,HIGH), int(LOW,HIGH) or choice(A,B,...)"
_NAME = re.compile(r"[^\s={}\x00-\x1f-][^\s={}\x00-\x1f]*")
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_QUOTED = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)')\s*(?=,|\Z)""")
_ALIASES = {"int_uniform": "int", "log_uniform_values": "loguniform", "categorical": "choice"}
_TRUTHS = {"true": True, "false": False}
_LARGEST_INT = 2**53  # Optuna holds every value as a float


@dataclass(frozen=True)
class Value:
    data: Any  # as JSON holds it
    text: str  # as the command gets it


@dataclass(frozen=True)
class Choice:
    options: dict[Label, Value]  # by what the study stores


@dataclass(frozen=True)
class Range:
    """Both ends belong to it. If they are integers, so is every value."""

    low: float
    high: float
    log: bool = False
    step: float | None = None


@dataclass(frozen=True)
class Rounded:
    """A draw from a range, moved to the nearest multiple of a unit."""

    drawn: Range
    unit: float


Distribution = Choice | Range | Rounded


@dataclass(frozen=True)
class Parameter:
    path: tuple[str, ...]  # longer than one where a space file nests its parameters
    distribution: Distribution
    prior: Prior | None = None  # without one, all values are as likely

    @property
    def name(self) -> str:
        return ".".join(self.path)


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is no name: it may hold no space, brace, `=` or leading `-`")
    return name


def number(given: object) -> float:
    """An int if it is written as one."""
    text = str(given).strip()
    for kind in (int, float):
        try:
            if math.isfinite(value := kind(text)):
                return value
        except (ValueError, OverflowError):
            continue
    raise ValueError(f"{shorten(text, 40)!r} is not a finite number")


def whole(given: object) -> int:
    if (value := number(given)) != int(value) or abs(value) > _LARGEST_INT:
        raise ValueError(f"{given} is not a whole number within 2**53")
    return int(value)


def multiple(count: int, unit: float, start: float = 0) -> float:
    """start + count * unit, in decimal: three steps of 0.1 make 0.3."""
    return type(unit)(Decimal(str(start)) + count * Decimal(str(unit)))


def _steps(low: float, high: float, step: float) -> int:
    return int((Decimal(str(high)) - Decimal(str(low))) / Decimal(str(step)))


def make_range(low: float, high: float, log: bool = False, step: float | None = None) -> Range:
    if low > high:
        raise ValueError(f"the lower end, {low}, is above the upper end, {high}")
    if not math.isfinite(high - low):
        raise ValueError("the range is too wide")
    if log and low <= 0:
        raise ValueError(f"a log scale needs a lower end above 0, not {low}")
    if step is None:
        return Range(low, high, log)
    if log or step <= 0:
        raise ValueError("a log scale can have no step" if log else "the step must be above 0")
    return Range(low, multiple(_steps(low, high, step), step, low), step=step)


def make_choice(values: Sequence[Value]) -> Choice:
    distinct = list({value.text: value for value in values}.values())
    if not distinct:
        raise ValueError("there is nothing to choose from")
    if any("\0" in value.text for value in distinct):
        raise ValueError("a value holds a NUL character, which no argument can")
    options = {_label(value): value for value in distinct}
    if len(options) < len(distinct):  # to Optuna, 1, 1.0 and True are one choice
        options = {value.text: value for value in distinct}
    return Choice(options)


def _label(value: Value) -> Label:
    if isinstance(value.data, list | dict):
        return json.dumps(value.data)
    is_odd = isinstance(value.data, float) and not math.isfinite(value.data)
    return value.text if is_odd else value.data


def grid_of(parameters: Sequence[Parameter]) -> dict[str, list[Label]]:
    """Every value of every parameter."""
    grid: dict[str, list[Label]] = {}
    points = 1
    for parameter in parameters:
        match parameter.distribution:
            case Choice(options):
                size, values = len(options), iter(options)
            case Range(low, high, _, step) if not parameter.prior and (
                step or isinstance(low, int) or low == high
            ):
                unit = step or type(low)(1)
                size = _steps(low, high, unit) + 1
                values = (multiple(count, unit, low) for count in range(size))
            case _:
                raise SetupError(
                    f"A grid needs a finite space, but {parameter.name} is continuous. Give it a "
                    "step or a list of values, or choose another sampler."
                )
        if (points := points * size) > MOST_GRID_POINTS:
            raise SetupError(
                f"The grid has more than {MOST_GRID_POINTS:,} points. Use --sampler random or tpe."
            )
        grid[parameter.name] = list(values)
    return grid


def parse_parameter(text: str) -> Parameter:
    name, equals, rest = text.partition("=")
    try:
        if not equals:
            raise ValueError("write NAME=DISTRIBUTION, as in 'lr=loguniform(1e-5,1e-1)'")
        return Parameter((checked_name(name.strip()),), _distribution(rest.strip()))
    except ValueError as reason:
        raise SetupError(f"-p {shorten(text, 200)!r}: {reason}.") from None


_ROUGH_NUMBER = r"[+-]?[\d.]+(?:e[+-]?\d+)?"


@dataclass
class Problems:
    """What is wrong with values that are valid, but are surely or probably not as meant."""

    errors: list[str] = field(default_factory=list)  # a new run is refused; a stored one resumes
    warnings: list[str] = field(default_factory=list)

    def add(self, other: "Problems", where: str) -> None:
        self.errors += [f"{where}: {text}" for text in other.errors]
        self.warnings += [f"{where}: {text}" for text in other.warnings]


def typography_in(unquoted: str) -> list[str]:
    shown = shorten(unquoted, 60)
    if re.match("[“”„\u2018\u2019\u201a«]", unquoted):
        return [f"the curly quotes of {shown} would be part of the value; type straight ones"]
    if re.match(r"[\u2212\u2013—]\.?\w|[\d.]+[eE][\u2212\u2013]\d", unquoted):
        return [f"{shown} has a dash in place of a minus sign; type -, or put it in quotes"]
    if odd := re.search("[\u200b\u2060\ufeff]", unquoted):
        return [f"{shown} holds the invisible character U+{ord(odd[0]):04X}; type it anew"]
    return []


def warnings_on_list(typed: Sequence[str]) -> list[str]:
    """Warnings about the values to choose from, each with its quotes."""
    repeated = [text for text, count in Counter(typed).items() if count > 1]
    warnings = [f"{shorten(text, 60)} is listed twice, and counts once" for text in repeated[:3]]
    several = (
        rf"{_ROUGH_NUMBER}([\s,]+{_ROUGH_NUMBER})+|[\w.-]+(\s*[;|\uff0c]\s*[\w.-]+)+|\[.*,.*\]"
    )
    if len(typed) == 1 and len(typed[0]) < 1000 and re.fullmatch(several, typed[0]):
        warnings.append(f"{shorten(typed[0], 60)} is one value, which every trial gets")
    elif parted := next((text for text in typed if re.fullmatch(r"\d+ ?; ?\d+", text)), None):
        warnings.append(f"{parted} is one value: commas part values, and a decimal mark is a point")
    return warnings


def problems_of_parameter(text: str) -> Problems:
    """For a text that `parse_parameter` has taken."""
    distribution = parse_parameter(text).distribution
    inside = text.partition("=")[2].partition("(")[2].rpartition(")")[0]
    items = _items(inside)
    if isinstance(distribution, Range):
        if distribution.low == distribution.high != number(items[1].text):
            return Problems([f"the step exceeds the range, so every value is {distribution.low}"])
        return Problems()
    typed = [
        f'"{item.text}"' if re.search(f"[\"']{re.escape(item.text)}[\"']", inside) else item.text
        for item in items
    ]
    return Problems(
        [fault for item in typed for fault in typography_in(item)], warnings_on_list(typed)
    )


def _distribution(text: str) -> Distribution:
    call = re.fullmatch(r"(\w+)\s*\((.*)\)", text, re.DOTALL)
    kind = _ALIASES.get(call[1].lower(), call[1].lower()) if call else None
    if not call or kind not in ("uniform", "loguniform", "int", "choice"):
        raise ValueError(f"the distribution must be {_FORMS}")
    items = _items(call[2])
    if kind == "choice":
        return make_choice(items)
    if len(items) < 2:
        raise ValueError(f"{kind} needs a lower and an upper end")
    read = whole if kind == "int" else lambda given: float(number(given))
    log, step = kind == "loguniform", None
    for item in items[2:]:
        option = "".join(item.text.lower().split())
        if kind != "loguniform" and option in ("log", "log=true", "log=false"):
            log = option != "log=false"
        elif step is None and re.match(r"step=|[\d.+-]", option):
            step = read(option.removeprefix("step="))
        else:
            raise ValueError(f"{kind} takes no {item.text!r}; after the ends comes step=N or log")
    return make_range(read(items[0].text), read(items[1].text), log, step)


def _items(text: str) -> list[Value]:
    """Split at the commas that are outside quotes and brackets."""
    items, position = [], 0
    while text[position:].strip():
        if quoted := _QUOTED.match(text, position):
            inner = quoted[1] or quoted[2] or ""
            item, end = Value(inner, inner), quoted.end()
        else:
            end = _end_of_item(text, position)
            item = _bare(text[position:end].strip())
        items.append(item)
        position = end + 1
    return items


def _end_of_item(text: str, start: int) -> int:
    depth = 0
    for position in range(start, len(text)):
        depth += (text[position] in "([{") - (text[position] in ")]}")
        if text[position] == "," and depth == 0:
            return position
    if depth:
        raise ValueError("its brackets do not match; put a value with a lone bracket in quotes")
    return len(text)


def _bare(text: str) -> Value:
    if not text:
        raise ValueError("a value is missing before a comma; write an empty one as ''")
    if text[0] in "'\"":
        raise ValueError(f"the quotes of {text} do not enclose the whole value")
    return Value(number(text) if _NUMBER.fullmatch(text) else _TRUTHS.get(text.lower(), text), text)
