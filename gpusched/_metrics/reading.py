"""What one line of output says about a metric that is given by name or as a pattern."""

import difflib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from gpusched._metrics.numbers import (
    BAR,
    NO_NUMBER,
    NUMBER,
    Printed,
    read_number,
    unit_at,
    value_of,
    why_not_whole,
    with_ascii_minus,
)
from gpusched._model.errors import SetupError

LOGGED_ONLY = "logged:"  # before a name, it keeps the output from being read

_NEAR = 200  # characters before a name that can bear on its meaning
_MOST_NAMES = 20
_MOST_MATCHES = 20  # of a pattern, from the end of one line
_SPLITS = r"train(?:ing)?|val(?:id(?:ation|ating)?)?|test(?:ing)?|eval(?:uation|uating)?|dev"
_EXTREMES = r"best|worst|min(?:imum)?|max(?:imum)?|lowest|highest|prev(?:ious)?"
_SUMMARIES = r"avg|average|mean|median|std|total|running|smoothed|ema|batch"
_QUALIFIER = re.compile(rf"(?<![a-z])(?:{_SPLITS}|{_SUMMARIES})(?![a-z])")
_EXTREME = re.compile(  # not the minutes of `3 min`
    rf"(?<![\w=])(?:(?!(?<=\d )min)(?:{_EXTREMES})(?:[ _-](?:{_SPLITS}|{_SUMMARIES}))?"
    r"|best[ _-][a-z][\w'-]*|best so far):? +$"
)
_SPLIT = re.compile(rf"(?<![a-z])(?:{_SPLITS})(?![a-z])")
_SCOPE = re.compile(rf"(?<![\w/.-])({_SPLITS}|best)(?:_inner)?(?![\w/-])")
_NEUTRAL = re.compile(
    r"min|info|debug|warning|final|current|last|latest|the|and|with|(?:epoch|ep|step|iter|it)[\W\d]*"
)
_WORD_BEFORE = re.compile(r"(?:^|[\s(\[|│,;:'\"])([^\W\d][\w'@./-]*)(?<!\.) $")
_OUTER_KEY = re.compile(r"""(?<!\w)(\w+)["']?: ?\{[^{}]*$""")  # of a nested dictionary
HEADING = re.compile(  # a line such as `Validation:`, which speaks for those below it
    rf"(?im)(?:^|\r)[^\w\r\n]{{0,40}}({_SPLITS})(?: [a-z]+)?[^\w\r\n]{{0,40}}(?=[\r\n]|$)".encode()
)
_NO_DIGITS = str.maketrans("", "", "0123456789")
_FILE_NAME = re.compile(r"[\w.=-]{0,80}\.(?:ckpt|pth?|h5|hdf5|keras|safetensors|pkl|bin)\b")
_OPEN_POSTFIX = re.compile(r"(?:it/s|s/it), [^\]]*$")
_WORD = re.compile(r"""["']?(?:[^\W\d]\w*\b(?![()\[]|\.\w)|<NA>|[-?]+(?![^\s,;"']))""")
_JOINED = re.compile(r"\d[,:/]")
_STEP = re.compile(r"\s*\d{1,18}\s*")
_PROSE = re.compile(r"\s*[=:]| +[^\W\d]\S*(?:\s*$|\s+[^\d\s.+-])")
_NUMBER_BEFORE = re.compile(r"(?:^|[,:|;]) *-?\d*\.\d+%? $")
_WHOLE_NUMBER = re.compile(rf"(?<![\d.])(?:(?<!\w)|(?=\d)){NUMBER.pattern}")
_NAME_SEEN = re.compile(
    rf"(?<![\w@./-])((?:(?i:{_SPLITS}|{_EXTREMES}|{_SUMMARIES})\S{{0,4}} ){{0,2}}"
    r"""[^\W\d][\w@./-]{0,60}(?:\(\w{1,9}\))?)["']?"""
    r"""(?: {0,40}[=:|│] {0,40}(?:[\w.]{1,20}\()?["'\[]?[+-]?\.?\d| {1,40}[+-]?\d*\.\d)"""
)


class Form(IntEnum):
    """How plainly a line names the metric. Only the plainest form in an output counts."""

    ASSIGNED = 0  # loss=0.3, loss: 0.3, a JSON line, a pattern's match
    QUALIFIED = 1  # train loss: 0.3
    EXTREME = 2  # best loss: 0.3
    BARE = 3  # loss 0.3, or a table's cell
    BARE_QUALIFIED = 4
    BARE_EXTREME = 5


_BARE = {form: Form(form + Form.BARE) for form in Form if form < Form.BARE}


class Reading(NamedTuple):
    printed: Printed
    form: Form = Form.ASSIGNED
    context: str = ""  # the words around the name that may make it another quantity's
    step: int | None = None
    heading: bytes = b""  # the data split that the latest heading names
    split: str = ""  # the data split that the word before the name gives, in three letters
    is_word: bool = False  # it may be a setting, as in loss=mse, or take a value's place


class NamedMetric:
    def __init__(self, name: str, is_printed: bool = True) -> None:
        if not name.strip():
            raise SetupError("--metric is empty. Give the name that the command prints.")
        self.name = name = name.strip()
        self.sought = f'{name}=NUMBER, {name}: NUMBER, {name} NUMBER or "{name}" in JSON or a table'
        if not is_printed:
            self.sought = f"a logged value of {name}"
        self.is_printed = is_printed
        self._path = re.split(r"[./]", name)
        self.clue = self._path[-1].encode(errors="replace") if name.isascii() else b""
        self.names_split = bool(_SPLIT.search(name.lower()))
        own = re.escape(with_ascii_minus(name))
        # The name comes first, which lets the search skip ahead. Then: is it all of a name?
        self._pattern = re.compile(
            rf"""{own}(?<!\w{own})(?<![\w-][./-]{own})(?:(["']?\s*[=:])|\s*([|│┃])|\s)\s*"""
        )

    def read(self, line: str) -> Reading | None:
        if line.lstrip().startswith("{"):
            with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
                return self._from_json(json.loads(line))
        found = list(self._mentions(with_ascii_minus(line)))
        found = [mention for mention in found if not mention[1].is_word] or found[-1:]
        return _one_of(found) if len(found) > 1 else found[0][1] if found else None

    def _from_json(self, record: dict[str, object]) -> Reading:
        value = record
        for key in [self.name] if self.name in record else self._path:
            value = value[key]  # type: ignore[assignment]
        if value is None or isinstance(value, bool):
            return Reading(Printed(None, NO_NUMBER, is_aside=True))
        step, number = record.get("step"), float(value)  # type: ignore[arg-type]
        split = (text for text in record.values() if type(text) is str and _SPLIT.fullmatch(text))
        step = step if type(step) is int else None
        return Reading(Printed(number), Form.ASSIGNED, next(split, ""), step)

    def _mentions(self, line: str) -> Iterator[tuple[str, Reading]]:
        """Each with the word before it."""
        for match in self._pattern.finditer(line):
            printed = read_number(line, match.end())
            # With a space before the sign it is source code, as Python's warnings quote it.
            is_assigned = match[1] and not match[1].endswith(" =")
            if is_word := bool(not printed and is_assigned and _WORD.match(line, match.end())):
                printed = Printed(None, NO_NUMBER, is_aside=True)
            if not printed:
                continue
            before = line[max(match.start() - _NEAR, 0) : match.start()].lower()
            if not match[1] and not (printed := _bare(printed, line, match, before)):
                continue
            if printed.end == len(line) and _OPEN_POSTFIX.search(before):
                printed = Printed(None, "the progress bar is cut short at its width")
            word, form = _qualifier(before)
            if _FILE_NAME.match(line, match.end()):
                form = Form.EXTREME
            scope = _scope(before.translate(_NO_DIGITS), self.names_split)
            if "{" in before and (outer := _OUTER_KEY.search(before.translate(_NO_DIGITS))):
                scope += f" {outer[1]}"
            form, split = form if match[1] else _BARE[form], word[:3] * bool(_SPLIT.match(word))
            yield word, Reading(printed, form, f"{scope} {word}", split=split, is_word=is_word)


def _qualifier(before: str) -> tuple[str, Form]:
    """The word before a name, unless it changes nothing, and what it makes of the name."""
    last = before.rsplit(None, 1)[-1:]
    if not last or "=" in last[0] or (not last[0][-1:].isalpha() and last[0][0].isdigit()):
        return "", Form.ASSIGNED
    found = _WORD_BEFORE.search(before[-60:])
    word = found[1] if found and not _NEUTRAL.fullmatch(found[1]) else ""
    if _EXTREME.search(before[-60:]):
        return word, Form.EXTREME
    return word, Form.QUALIFIED if _QUALIFIER.search(word) else Form.ASSIGNED


@lru_cache(maxsize=256)
def _scope(before: str, names_split: bool) -> str:
    """What the line is about, as in `[val] epoch 3, loss=0.3`."""
    scopes = [s[:3] for s in _SCOPE.findall(before) if s == "best" or not names_split]
    return scopes[-1] if scopes else ""


def _bare(printed: Printed, line: str, name: re.Match[str], before: str) -> Printed | None:
    """With no = or : a number may well belong to a sentence, or to the next name."""
    if printed.is_aside or line[name.end()] in "([":
        return None
    if printed.value is None:
        return printed
    after = line[printed.end : printed.end + _NEAR]
    if line[name.end() : printed.end].isdigit() and _PROSE.match(after):
        return None
    if _NUMBER_BEFORE.search(before[-30:]) and re.match(r" [^\W\d]", after):
        return Printed(None, "a number stands on each side of the name")
    if name[2] and re.match(rf"\s*[|│┃]\s*{NUMBER.pattern}", after):
        return Printed(None, "its row has several numbers")
    return printed


def _one_of(mentions: list[tuple[str, Reading]]) -> Reading:
    """The name by itself goes before the same name after a word."""

    def tier(mention: tuple[str, Reading]) -> tuple[bool, ...]:
        word, reading = mention
        is_extreme = reading.form in (Form.EXTREME, Form.BARE_EXTREME)
        return reading.form >= Form.BARE, is_extreme, bool(word)

    plainest = min(map(tier, mentions))
    equals = [mention[1] for mention in mentions if tier(mention) == plainest]
    last = equals[-1]
    if last.printed.value is None or len({repr(r.printed.value) for r in equals}) == 1:
        return last
    return last._replace(printed=Printed(None, "it is there more than once, with other values"))


class PatternMetric:
    clue, is_printed = b"", True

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
        text = with_ascii_minus(line)
        matches = list(self._pattern.finditer(line))
        if (
            not matches
            and _MAY_BE_UNPLAIN.search(text)
            and (plain := _UNPLAIN.sub(_plain_number, text)) != line
        ):
            again = self._pattern.finditer(plain)  # [\d.]+ would pass over -0.3 and nan
            matches = [m for m in again if m[self._group] != line[slice(*m.span(self._group))]]
        found = [
            reading for match in matches[-_MOST_MATCHES:] if (reading := self._read(match, text))
        ]
        if len(found) <= 1:
            return found[0] if found else None
        numbers = [("", reading) for reading in found if not reading.printed.is_aside]
        return _one_of(numbers) if numbers else found[-1]

    def _read(self, match: re.Match[str], line: str) -> Reading | None:
        start, end = match.span(self._group)
        caught = line[start:end].rstrip(".,; ")
        end, caught = start + len(caught), caught.lstrip()
        start = end - len(caught)
        if not caught or BAR.match(line, end):
            return None
        try:
            value = value_of(caught) if NUMBER.fullmatch(caught) else float(caught)
        except ValueError:
            value = None
        reason, unit, step = "", "", match.groupdict().get("step") or ""
        if whole := self._number_around(match, line, start, end):
            value, start, end = value_of(whole[0]), *whole.span()
        elif value is None:
            return Reading(Printed(None, NO_NUMBER, is_aside=True))
        if match.end() <= end:  # Otherwise the pattern says what follows.
            reason, unit = why_not_whole(line, end), unit_at(line, end)[0]
        if match.start() >= start and _JOINED.match(line, max(start - 2, 0), start):
            reason = "the number seems to start before the pattern's group"
        printed = Printed(None, reason) if reason else Printed(value, unit=unit)
        return Reading(printed, step=int(step) if _STEP.fullmatch(step) else None)

    def _number_around(
        self, match: re.Match[str], line: str, start: int, end: int
    ) -> re.Match[str] | None:
        """The number of which the group caught a part, unless the pattern spells the rest out."""
        if line[start - 1 : start] in " =:" and line[end : end + 1] in " ":
            return None
        for number in _WHOLE_NUMBER.finditer(line, max(start - 40, 0), end + 40):
            if number.start() <= start and end <= number.end():
                if number[0].lstrip("+").rstrip(".") == line[start:end].lstrip("+"):
                    return None
                first, last = number.span()
                plain = line[:first] + _plain_number(number) + line[last:]
                again = self._pattern.search(plain, min(match.start(), first))
                return number if again and first <= again.start(self._group) < last else None
        return None


_MAY_BE_UNPLAIN = re.compile(r"[-+,eE]\d|-\.|n[af]|N[aAF]")
_UNPLAIN = re.compile(
    r"(?=[-\dnNiI])(?<![\w.])(?:-?(?i:nan|inf)\b|-(?:\d*\.)?\d+(?:[eE][+-]?\d+)?|\d+(?:\.\d*)?[eE][+-]?\d+"
    r"|\d{1,3}(?:,\d{3})+(?:\.\d+)?(?![\d,]))"
)


def _plain_number(number: re.Match[str]) -> str:
    """Digits in place of a sign, an exponent, commas or nan, and just as long."""
    if number[0].replace(".", "").isdigit():
        return number[0]
    is_whole = number[0].lstrip("+-").replace(",", "").isdigit()
    return ("" if is_whole else "1.").ljust(len(number[0]), "1")


Metric = NamedMetric | PatternMetric


def parse_metric(text: str) -> Metric:
    """Names such as mAP50(B) have parentheses too, but none of the other marks."""
    if text.startswith(LOGGED_ONLY):
        return NamedMetric(text.removeprefix(LOGGED_ONLY), is_printed=False)
    is_pattern = "\\" in text or ("(" in text and any(mark in text for mark in "[*+?"))
    return PatternMetric(text) if is_pattern else NamedMetric(text)


def names_in(output: str) -> list[str]:
    """The names that stand before a number."""
    return _NAME_SEEN.findall(output)


def most_like(name: str, names: list[str]) -> list[str]:
    def likeness(other: str) -> float:
        return difflib.SequenceMatcher(None, name[:100].lower(), other.lower()).ratio()

    return sorted(list(dict.fromkeys(names))[:2000], key=likeness, reverse=True)[:_MOST_NAMES]
