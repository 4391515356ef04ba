"""Hydra's overrides as a search space, read as the Optuna sweeper reads them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Transformer
from hydra.errors import HydraException
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from gpusched._model.errors import SetupError
from gpusched._model.settings import MOST_GRID_POINTS


@dataclass(frozen=True)
class Parameter:
    name: str  # with its + or ++
    distribution: BaseDistribution
    texts: Mapping[Any, str] = field(default_factory=dict)  # how a choice is written
    sweep: Override | None = None

    def override(self, value: Any) -> str:
        return f"{self.name}={self.texts.get(value, value)}"

    def first_override(self) -> str:
        space: Any = self.distribution
        return self.override(space.choices[0] if hasattr(space, "choices") else space.low)

    def grid(self) -> list[Any]:
        """A range stops before its end here, as under Hydra's basic sweeper."""
        space = self.distribution
        if isinstance(space, CategoricalDistribution):
            return list(space.choices)
        if self.sweep and self.sweep.is_range_sweep():
            return _listed(self.name, self.sweep.sweep_iterator())
        if isinstance(space, IntDistribution) and not space.log:
            return _listed(self.name, iter(range(space.low, space.high, space.step)))
        raise SetupError(f"A grid cannot hold all values of {self.name}. Give a choice or a range.")


@dataclass(frozen=True)
class Space:
    entries: Sequence[Parameter | str]  # in Hydra's order; a text is the same in every job

    @property
    def parameters(self) -> list[Parameter]:
        return [entry for entry in self.entries if isinstance(entry, Parameter)]

    def overrides(self, params: Mapping[str, Any]) -> list[str]:
        """Parameters that a custom search space has added come last."""
        known = {parameter.name for parameter in self.parameters}
        return [
            *(e if isinstance(e, str) else e.override(params[e.name]) for e in self.entries),
            *(f"{k}={'null' if v is None else v}" for k, v in params.items() if k not in known),
        ]

    def first_overrides(self) -> list[str]:
        return [e if isinstance(e, str) else e.first_override() for e in self.entries]


def overrides_in(params: object, prefix: str = "") -> Iterator[str]:
    """From `hydra.sweeper.params`."""
    if not isinstance(params, Mapping):
        raise SetupError("hydra.sweeper.params must hold lines such as `lr: interval(0.001, 0.1)`.")
    for key, value in params.items():
        if isinstance(value, Mapping):
            yield from overrides_in(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            raise SetupError(
                f"hydra.sweeper.params has a list for {prefix}{key}. To search its items, write "
                f"choice({', '.join(map(str, value))}). To pass the list, put it in quotes."
            )
        elif value is None:
            raise SetupError(
                f"hydra.sweeper.params has nothing for {prefix}{key}. For null, write 'null'."
            )
        else:
            yield f"{prefix}{key}={value}"


def space_of(overrides: Sequence[Override], older: Mapping[str, Any]) -> Space:
    """A later override of a key takes the place of an earlier one. `older` is `search_space`."""
    entries: dict[str, Parameter | str] = {k: _from_fields(k, v) for k, v in older.items()}
    for override in overrides:
        name = override.get_key_element()
        for other in (sign + name.lstrip("+") for sign in ("", "+", "++")):
            if isinstance(hidden := entries.get(other), Parameter):
                entries[other] = hidden.first_override()  # it may be what adds the key
        entries.pop(name, None)
        is_sweep = override.is_sweep_override()
        entries[name] = _from_sweep(name, override) if is_sweep else str(override.input_line)
    return Space(list(entries.values()))


def _from_sweep(name: str, override: Override) -> Parameter:
    sweep: Any = override.value()
    try:
        if isinstance(sweep, IntervalSweep):
            return Parameter(name, _between(sweep.start, sweep.end, None, "log" in sweep.tags))
        if isinstance(sweep, RangeSweep) and not sweep.shuffle and sweep.step > 0:
            # Optuna has no log scale with a step. The Optuna sweeper keeps the step too.
            is_log = (
                "log" in sweep.tags
                and sweep.step == 1
                and _are_whole(sweep.start, sweep.stop, sweep.step)
            )
            space = _between(sweep.start, sweep.stop, sweep.step, is_log)
            return Parameter(name, space, sweep=override)
        items = _listed(name, override.sweep_iterator())
        values: list[Any] = [Transformer.encode(item) for item in items]
        texts = list(map(_written, items))
        if len(set(values)) < len(set(texts)):  # Optuna takes 1, 1.0 and true for one choice
            values = texts
        written = dict(zip(values, texts, strict=True))
        return Parameter(name, CategoricalDistribution(values), written)
    except ValueError as error:
        raise SetupError(f"{override.input_line} cannot be searched: {error}") from None


def _written(choice: Any) -> str:
    """Text is passed on as it is where Hydra can read it, so `choice("[8, 4]")` gives a list."""
    if isinstance(choice, str):
        with suppress(HydraException):
            if not OverridesParser.create().parse_override(f"key={choice}").is_sweep_override():
                return choice
    return Transformer.str(choice)


def _are_whole(*numbers: Any) -> bool:
    return all(isinstance(number, int) for number in numbers)


def _between(low: Any, high: Any, step: Any, log: bool) -> BaseDistribution:
    if _are_whole(low, high, step or 1):
        return IntDistribution(low, high, log, step or 1)
    return FloatDistribution(low, high, log, step)


def _from_fields(name: str, fields: Any) -> Parameter:
    try:
        if fields["type"] == "categorical":
            choices = [
                Transformer.str(c) if isinstance(c, list | dict) else c for c in fields["choices"]
            ]
            return Parameter(name, CategoricalDistribution(choices), {None: "null"})
        kind = {"int": int, "float": float}[fields["type"]]
        log = bool(fields.get("log"))
        step = None if log or not fields.get("step") else kind(fields["step"])
        return Parameter(name, _between(kind(fields["low"]), kind(fields["high"]), step, log))
    except (KeyError, TypeError, ValueError):
        raise SetupError(
            f"hydra.sweeper.search_space.{name} needs `type: int` or `type: float` with a `low` "
            "below its `high`, or `type: categorical` with `choices`."
        ) from None


def _listed(name: str, values: Iterator[Any]) -> list[Any]:
    listed = list(itertools.islice(values, MOST_GRID_POINTS + 1))
    if not 0 < len(listed) <= MOST_GRID_POINTS:
        raise SetupError(f"{name} must have between 1 and {MOST_GRID_POINTS:,} values.")
    return listed
