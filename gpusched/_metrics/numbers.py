"""Reads a number as programs print it, whole, or says why it is not one plain number."""

import math
import re
from typing import NamedTuple

NO_NUMBER = "that is no number"

_DIGITS = range(2, 13)  # to which a program may round what it prints
_NEAR = 100  # characters after a number that can bear on its meaning
_THOUSANDS = r"[1-9]\d{0,2}(?:,\d{3}){1,9}(?!\d)"
NUMBER = re.compile(
    rf"[+-]?(?:(?:{_THOUSANDS}(?:\.\d+)?|\d+(?:\.(?!\.)\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
    r"|(?i:nan|inf(?:inity)?)\b)"
)
# What follows the percentage of a progress bar: tqdm's, also without its blocks, and Ultralytics'.
BAR = re.compile(r"% ?(?:\|[ #\d]{0,200}(?:[█-▏]|\| *[\d.]+\w?/)|[█━─╸]|\d+/\d+ \[)")

# By far the most common case, which needs none of the checks: the line ends, or a name follows.
_PLAIN = re.compile(r"-?\d{1,20}\.\d{1,20}(?=$|[,;]? +(?:[-|] )?[A-Za-z_]{3,30}[=:])")
_OPENERS = re.compile(r"""(?:[\w.]{0,20}\( *|\[ *|["']|<tf\.Tensor: [^>]{0,80}numpy=){0,5}""")
_CLOSERS = re.compile(r"""^["')\] ]*""")
_KNOWN_CALL = re.compile(r"(?i)(?:tensor|array|float|int|double|decimal)\d*\(")
_CALL = re.compile(r"\w\(")
_UNIT = (
    r"(?:%|(?:[nuµμm]?s|sec(?:ond)?s?|min(?:ute)?s?|h|hrs?|hours?|[kKMGT]i?B|bytes)\b(?! ?[=:])"
    r"|[A-Za-z]*/(?:s|sec|it|step|epoch)\b)"
)
_OWN_UNIT = re.compile(rf" ?({_UNIT})|([^\W\d_]{{1,20}})")
_SECOND = re.compile(
    r"(\s*(?:[(\[,;|/~→]|\.\.+|[-=]{0,2}>|-)\s*|\s+(?:(?:to|vs\.?|or|and|(?:out )?of)\s+)?)['\"]?"
    rf"({NUMBER.pattern})(?![\d.]*[-/]\d|[_:\d]|\.\d)(?: ?({_UNIT})|( ?[A-Za-z]\w*\b(?! ?[=:])))?"
)
_NOT_PLAIN = {
    r"(?<=\d),\d[\d.]*(?![\d.]*[-:_]\w)": "the comma may be a decimal mark, or part two numbers",
    r"…": "the line is cut short",
    r":\d| ?(?:d|h|m|min) \d[\d.]* ?[hms]": "that is a time or a ratio",
    r"/\d": "that is a fraction",
    r"-\.?\d": "that is a range or a date",
    r"(?: ?[kKM]|B|[KMGT]i|[bm]n)\b(?! ?[=:]|-\w)| (?:thousand|[mb]illion)": "a suffix scales it",
    r"[._'\u066b\u066c\u2019\xa0\u2009\u202f]\d|(?<=\.)#|\+[\d.]+j|[A-Za-z]{1,3}[+-]?\d+(?![\w@]*[=:])"
    r"|[eE][+-]?$| [eE][+-]\d|[½¼¾²³]"
    r"| ?(?:[x\xd7*·] ?10|\^|\*\*) ?[\d^*⁻²³¹⁴-⁹-]": "the number goes on in an unknown way",
}
_TAILS = re.compile("|".join(f"({pattern})" for pattern in _NOT_PLAIN))
_EXPRESSION = re.compile(r"-?[\d.]+ ?\* ?[a-z_(]|[01](?:\.0?)? [-+/] [a-z_(][^ =:]*(?:$| [-+*/])")
_TIES = ("/", "..", "to", "of", "out of")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3} \d{3}\b")
_APPROXIMATE = re.compile(r"(?:[<>~≈≤≥]=? ?|[-+] |--)-?\.?\d|-?∞")
_ABSENT = re.compile(r"(?i)(?:none|null|n/a|nil)\b")


class Printed(NamedTuple):
    """What stands after a metric's name: its value, or else the reason why it gives none."""

    value: float | None
    reason: str = ""
    unit: str = ""
    end: int = 0
    is_aside: bool = False  # it does not even begin as one number


def with_ascii_minus(text: str) -> str:
    return text if text.isascii() else text.replace("\u2212", "-").replace("\u2013", "-")


def value_of(number: str) -> float:
    return float(number.replace(",", ""))


def is_rounding_of(printed: float, exact: float) -> bool:
    if math.isnan(printed) or math.isnan(exact):
        return math.isnan(printed) and math.isnan(exact)
    roundings = (float(f"{exact:.{digits}{form}}") for digits in _DIGITS for form in "fg")
    return printed == exact or printed in roundings


def unit_at(text: str, end: int) -> tuple[str, int]:
    """The unit after a number that ends there, in the singular, and where the unit ends."""
    if not (match := _OWN_UNIT.match(text, end)):
        return "", end
    unit = match[1] or match[2]
    return unit.removesuffix("s") if unit.isalpha() and len(unit) > 2 else unit, match.end()


def why_not_whole(text: str, end: int) -> str:
    """Why the number that ends there is part of something longer, if it is."""
    tail = _TAILS.match(text, end)
    return list(_NOT_PLAIN.values())[(tail.lastindex or 0) - 1] if tail else ""


def read_number(text: str, start: int = 0) -> Printed | None:
    """What stands at `start`. None for words, a formula, or the count of a progress bar."""
    if plain := _PLAIN.match(text, start):
        return Printed(float(plain[0]), end=plain.end())
    openers = _OPENERS.match(text, start)
    assert openers
    opened, number = openers[0], NUMBER.match(text, openers.end())
    if not number:
        if _APPROXIMATE.match(text, openers.end()):
            return Printed(None, "a sign before the number is not understood")
        is_absent = _ABSENT.match(text, openers.end())
        return Printed(None, NO_NUMBER, is_aside=True) if is_absent else None
    digits, end = number[0], number.end()
    if BAR.match(text, end) or text.startswith("it [", end):
        return None
    brackets = opened.count("[")
    if brackets and _CLOSERS.findall(text[end : end + _NEAR])[0].count("]") < brackets:
        return Printed(None, "that is a list", is_aside=True)
    if reason := why_not_whole(text, end):
        return Printed(None, reason)
    if _EXPRESSION.match(text, number.start()):  # Python's warnings quote their source line.
        return None
    if _SPACED_THOUSANDS.match(text, number.start() + (digits[0] in "+-")):
        return Printed(None, "a space there may group thousands, or part two numbers")
    unit, end = unit_at(text, end)
    after = text[end : end + _NEAR]
    if _has_second_number(after.lstrip("\"')") if opened else after, digits, unit):
        return Printed(None, "two numbers follow the name")
    if _CALL.search(opened) and not _KNOWN_CALL.search(opened):
        return Printed(None, "it is the argument of a call")
    if digits.count(",") == 1 and "." not in digits:
        return Printed(None, "the comma may be a decimal mark, or group thousands")
    if unit not in ("", "%") and text.startswith((":", "="), end):
        return Printed(None, "the number is part of the next name")
    return Printed(value_of(digits), "", unit, end)


def _has_second_number(after: str, first: str, unit: str) -> bool:
    """One that could as well be the value. `0.9 (90%)` and `0.3 - 2s/epoch` have none."""
    if not (second := _SECOND.match(after)):
        return False
    joint, digits, its_unit, word = second.groups()
    if its_unit:
        return unit_at(its_unit, 0)[0] == unit and not BAR.match(after, second.end(2))
    joint = joint.strip()
    if joint == "(" and digits[0] in "+-" and first[0] != "-":
        return False  # a change
    is_count = digits.lstrip("+-").isdigit()
    if word and joint not in _TIES and (is_count or joint in ",;|-(["):
        return False  # it counts something else
    return not is_count or first.lstrip("+-").isdigit() or joint in _TIES
