"""One parameter of a Weights & Biases sweep configuration. Faults raise ValueError."""

import difflib
import math
from collections.abc import Collection
from typing import Any

from gpusched._features.commands.sweep.document import Version
from gpusched._features.commands.sweep.priors import Beta, Normal, Prior, Weights
from gpusched._features.commands.sweep.space import (
    Choice,
    Distribution,
    Parameter,
    Problems,
    Range,
    Rounded,
    Value,
    make_choice,
    make_range,
    multiple,
    number,
    whole,
)

_ENDS = ("min", "max")
_KEYS_OF = {
    "constant": ("value",),
    "categorical": ("values",),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _ENDS,
    "uniform": _ENDS,
    "q_uniform": (*_ENDS, "q"),
    "log_uniform": _ENDS,
    "log_uniform_values": _ENDS,
    "q_log_uniform": (*_ENDS, "q"),
    "q_log_uniform_values": (*_ENDS, "q"),
    "inv_log_uniform": _ENDS,
    "inv_log_uniform_values": _ENDS,
    **dict.fromkeys(("normal", "log_normal"), ("mu", "sigma")),
    **dict.fromkeys(("q_normal", "q_log_normal"), ("mu", "sigma", "q")),
    "beta": ("a", "b"),
    "q_beta": ("a", "b", "q"),
}
_DEFAULTS = {"q": 1, "mu": 0, "sigma": 1, "a": 1, "b": 1}
_LARGEST_LOGARITHM = 700


def mapping(given: Any, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"it must hold keys with values; the keys are {', '.join(known)}")
    if unknown := [key for key in given if key not in known]:
        near = difflib.get_close_matches(unknown[0], known, n=1)
        hint = f"did you mean {near[0]}?" if near else f"supported: {', '.join(known)}"
        raise ValueError(f"unsupported key {', '.join(unknown[:10])} ({hint})")
    return given


def _kind(entry: dict[str, Any]) -> str:
    if "probabilities" in entry and entry.get("distribution", "categorical") == "categorical":
        return "categorical_w_probabilities"
    if "distribution" in entry:
        if (kind := str(entry["distribution"]).strip().lower()) not in _KEYS_OF:
            raise ValueError(f"unsupported distribution {kind} (supported: {', '.join(_KEYS_OF)})")
        return kind
    if "values" in entry or "value" in entry:
        return "categorical" if "values" in entry else "constant"
    mapping(entry, ("value", "values", *_ENDS, "distribution"))
    are_whole = all(isinstance(number(entry.get(end, 0)), int) for end in _ENDS)
    return "int_uniform" if are_whole else "uniform"


def read_parameter(path: tuple[str, ...], entry: dict[str, Any]) -> Parameter:
    kind = _kind(entry)
    mapping(entry, (*_KEYS_OF[kind], "distribution"))
    if missing := [key for key in _KEYS_OF[kind] if key not in entry | _DEFAULTS]:
        raise ValueError(f"it needs {' and '.join(missing)}")
    if "probabilities" in entry:
        return Parameter(path, *_weighted(entry["values"], entry["probabilities"]))
    if kind.endswith(("normal", "beta")):
        return Parameter(path, *_shaped(kind, _DEFAULTS | entry))
    return Parameter(path, _uniform(kind, entry))


def _choice(values: Any) -> Choice:
    if not isinstance(values, list):
        raise ValueError("values must be a list, such as [1, 2]")
    plain = [float(value) if isinstance(value, Version) else value for value in values]
    distinct = {str(data): Value(data, str(v)) for data, v in zip(plain, values, strict=True)}
    return make_choice(list(distinct.values()))


def _weighted(values: Any, probabilities: Any) -> tuple[Choice, Prior]:
    _choice(values)
    if not isinstance(probabilities, list) or len(probabilities) != len(values):
        raise ValueError(f"probabilities must be a list of {len(values)}, one for each value")
    shares = list(map(number, probabilities))
    if min(shares) < 0:
        raise ValueError(f"the probability {min(shares)} is below 0")
    if abs((total := sum(shares)) - 1) > 0.0101:  # three times 0.33 is plain enough
        raise ValueError(f"the probabilities add up to {total:.6g}, not 1")
    by_text = dict[str, float]()
    for value, share in zip(values, shares, strict=True):
        by_text[str(value)] = by_text.get(str(value), 0) + share / total
    choice = _choice([value for value in values if by_text[str(value)]])
    return choice, Weights({label: by_text[value.text] for label, value in choice.options.items()})


def _shaped(kind: str, entry: dict[str, Any]) -> tuple[Range, Prior]:
    given = {key: number(entry[key]) for key in _KEYS_OF[kind]}
    if low := [key for key, value in given.items() if key != "mu" and value <= 0]:
        raise ValueError(f"{low[0]} must be above 0")
    if (log := "log" in kind) and abs(given["mu"]) + 7 * given["sigma"] > _LARGEST_LOGARITHM:
        raise ValueError(f"mu and sigma of {kind} are those of the value's natural logarithm")
    prior: Prior = (
        Normal(given["mu"], given["sigma"], log) if "mu" in given else Beta(given["a"], given["b"])
    )
    ends = prior.value_at(0), prior.value_at(1)
    if (unit := given.get("q")) is None:
        return make_range(*ends, log), prior
    least, most = (multiple(whole(round(end / unit)), unit) for end in ends)
    return make_range(least, most, step=unit), prior


def _uniform(kind: str, entry: dict[str, Any]) -> Distribution:
    if kind in ("constant", "categorical"):
        return _choice(entry.get("values", [entry.get("value")]))
    if kind == "int_uniform":
        return make_range(whole(entry["min"]), whole(entry["max"]))
    span = _span(kind.removeprefix("q_"), float(number(entry["min"])), float(number(entry["max"])))
    if not kind.startswith("q_"):
        return span
    if (unit := number(entry.get("q", 1))) <= 0:
        raise ValueError("q must be above 0")
    low, high = (multiple(round(end / unit), unit) for end in (span.low, span.high))
    if not span.log:
        return make_range(low, high, step=unit)
    return make_range(low, high, log=True) if unit == 1 and low >= 1 else Rounded(span, unit)


def problems_of_entry(entry: dict[str, Any], parameter: Parameter) -> Problems:
    kind, problems = _kind(entry), Problems()
    span = parameter.distribution
    if parameter.prior and isinstance(span, Range) and span.low == span.high:
        problems.errors.append(f"every value is {span.low}; give a smaller q")
    if kind == "log_normal" and 0 < (mu := number(entry.get("mu", 0))) < 0.1:
        problems.warnings.append(
            f"mu of {kind} is a natural logarithm, so its values lie around {math.exp(mu):.4g}; "
            f"for values around {mu}, write mu: {math.log(mu):.4g}"
        )
    if "min" not in entry:
        return problems
    low, high = (number(entry[end]) for end in _ENDS)
    if "distribution" not in entry and kind == "int_uniform" and (low, high) in ((0, 1), (-1, 1)):
        problems.warnings.append(
            f"whole ends give whole numbers only; for all between them, write {low}.0 and {high}.0"
        )
    span = _span(kind.removeprefix("q_").removeprefix("int_"), low, high)
    if kind.endswith("log_uniform") and low >= 0:
        looks_like_values = 0 < low <= 0.1 or high < 1 or high > 25
        (problems.errors if looks_like_values else problems.warnings).append(
            f"the ends of {kind} are natural logarithms, so its values run from {span.low:.6g} to "
            f"{span.high:.6g}; for values from {low} to {high}, write {kind}_values"
        )
    if kind.startswith("q_") and low < high:
        unit = number(entry.get("q", 1))
        least, most = round(span.low / unit), round(span.high / unit)
        if least == most:
            only = multiple(least, unit)
            problems.errors.append(f"with q of {unit} every value is {only}; give a smaller q")
        elif least == 0 and span.log:
            problems.warnings.append(f"with q of {unit}, values below {unit / 2:g} become 0")
    return problems


def _span(kind: str, low: float, high: float) -> Range:
    span = make_range(low, high, log=kind.endswith("_values"))
    if kind == "uniform" or span.log:
        return span
    if max(abs(low), abs(high)) > _LARGEST_LOGARITHM:
        raise ValueError(f"the ends of {kind} are natural logarithms; did you mean {kind}_values?")
    if kind == "inv_log_uniform":
        low, high = -high, -low
    return make_range(math.exp(low), math.exp(high), log=True)
