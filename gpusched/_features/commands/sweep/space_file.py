"""The meaning of a sweep configuration in the format of Weights & Biases."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpusched._features.commands.sweep.distributions import (
    mapping,
    problems_of_entry,
    read_parameter,
)
from gpusched._features.commands.sweep.document import load_document
from gpusched._features.commands.sweep.pruners import Brackets
from gpusched._features.commands.sweep.space import (
    Parameter,
    Problems,
    checked_name,
    number,
    problems_of_parameter,
    whole,
)
from gpusched._model.errors import SetupError
from gpusched._model.settings import one_of, parse_study_flags
from gpusched._model.text import shorten

_KEYS = (
    "program",
    "command",
    "method",
    "metric",
    "metrics",
    "parameters",
    "run_cap",
    "early_terminate",
)
_VARIABLES = {"project": "WANDB_PROJECT", "entity": "WANDB_ENTITY"}
_LABELS = ("name", "description", "controller", "apiVersion", "kind")  # for the W&B service only
_IMPUTING = ("impute", "impute_while_running")  # how W&B's own search treats runs without a value
_SAMPLERS = {"grid": "grid", "random": "random", "bayes": "tpe"}
_DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
_LONGEST_NAME = 1000


@dataclass
class SpaceFile:
    parameters: list[Parameter] = field(default_factory=list)
    program: str | None = None
    command: tuple[str, ...] = ()
    sampler: str | None = None
    metrics: list[str] = field(default_factory=list)
    goals: list[str | None] = field(default_factory=list)
    target: float | None = None
    run_cap: int | None = None
    brackets: Brackets | None = None
    variables: dict[str, str] = field(default_factory=dict)  # for wandb
    unused: tuple[str, ...] = ()
    problems: Problems = field(default_factory=Problems)


def parse_space_file(text: str, name: str) -> SpaceFile:
    problems = Problems()
    try:
        document = load_document(text, problems, verbatim=("program", "command"))
        if "\ufffd" in json.dumps(document, ensure_ascii=False):
            raise ValueError("it is not UTF-8; save it as UTF-8")
        return _space_file(mapping(document, (*_KEYS, *_VARIABLES, *_LABELS)), problems)
    except (ValueError, OverflowError, RecursionError) as reason:
        cause = next((fault for fault in problems.errors if not fault.isascii()), reason)
        raise SetupError(f"The space file {name}: {cause}.") from None


def warnings_on_space(parameters: Sequence[str], space: SpaceFile, resume: bool) -> list[str]:
    """Refuses a space that is surely not what was meant, unless it is that of a stored run."""
    problems = Problems()
    problems.add(space.problems, "The space file")
    for text in parameters:
        problems.add(problems_of_parameter(text), f"-p {shorten(text, 200)!r}")
    if problems.errors and not resume:
        raise SetupError(f"{problems.errors[0]}.")
    return [f"{text}." for text in (*problems.errors, *problems.warnings)[:20]]


@contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError) as reason:
        raise ValueError(f"{key}: {reason}".rstrip(".")) from None


def _space_file(document: dict[str, Any], problems: Problems) -> SpaceFile:
    given = {key: value for key, value in document.items() if value is not None}
    space = SpaceFile(unused=tuple(key for key in _LABELS if key in given), problems=problems)
    with _under("parameters"):
        space.parameters = list(_parameters(given.get("parameters", {}), (), problems))
    if "program" in given:
        with _under("program"):
            space.program, space.command = _word(given["program"]), _DEFAULT_COMMAND
    if "command" in given:
        with _under("command"):
            words = given["command"]
            words = words if isinstance(words, list) else shlex.split(_word(words))
            space.command = tuple(map(_word, words))
    if "method" in given:
        with _under(f"method {given['method']!r}"):
            space.sampler = _SAMPLERS[one_of(*_SAMPLERS)(given["method"])]
    if "run_cap" in given:
        with _under("run_cap"):
            space.run_cap = _positive(given["run_cap"])
    for key in given.keys() & _VARIABLES:
        with _under(key):
            space.variables[_VARIABLES[key]] = _word(given[key])
    for key in given.keys() & ("metric", "metrics"):
        with _under(key):
            if "metric" in given and "metrics" in given:
                raise ValueError("give either metric or metrics")
            is_list = key == "metrics" and isinstance(given[key], list)
            for entry in given[key] if is_list else [given[key]]:
                keys = ("name", "goal", *_IMPUTING, *(() if is_list else ("target",)))
                _read_metric(mapping(entry, keys), space)
    if "early_terminate" in given:
        with _under("early_terminate"):
            known = ("type", "min_iter", "max_iter", "s", "eta", "strict")
            space.brackets = _brackets(mapping(given["early_terminate"], known))
    return space


def _word(given: Any) -> str:
    if given is None or isinstance(given, list | dict) or "\0" in str(given):
        raise ValueError(f"{given!r} is not one argument; if it is meant as text, quote it")
    return str(given)


def _positive(given: Any) -> int:
    if (count := whole(given)) < 1:
        raise ValueError(f"{count} is less than 1")
    return count


def _read_metric(given: dict[str, Any], space: SpaceFile) -> None:
    if given.get("name") is not None:
        space.metrics.append(_word(given["name"]))
    space.unused += tuple(key for key in _IMPUTING if key in given)
    if given.get("target") is not None:
        space.target = number(given["target"])
    if (goal := given.get("goal")) is not None:
        try:
            (goal,) = parse_study_flags({"direction": str(goal)}).direction
        except ValueError:
            raise ValueError(f"the goal {goal!r} is neither minimize nor maximize") from None
    space.goals.append(goal)


def _brackets(given: dict[str, Any]) -> Brackets:
    if str(given.get("type")).lower() != "hyperband":
        raise ValueError(f"its type must be hyperband, not {given.get('type')}")
    eta, strict = number(given.get("eta", 3)), given.get("strict", True)
    if eta <= 1 or not isinstance(strict, bool):
        raise ValueError("eta must be above 1" if eta <= 1 else "strict must be true or false")
    if "max_iter" in given and "s" in given:
        most, count = _positive(given["max_iter"]), min(_positive(given["s"]), 100)
        counts = {int(most / eta**power) for power in range(1, count + 1)} - {0}
    elif "min_iter" in given:
        least, most = _positive(given["min_iter"]), _positive(given.get("max_iter", 10**12))
        every = (int(least * eta**power) for power in range(100))
        counts = {count for count in every if count < most}
    else:
        raise ValueError("it needs min_iter, or max_iter and s")
    if not counts:
        raise ValueError("max_iter is too small to leave a bracket")
    return Brackets(tuple(sorted(counts)), eta, strict)


def _parameters(given: Any, path: tuple[str, ...], problems: Problems) -> Iterator[Parameter]:
    if not isinstance(given, dict):
        raise ValueError("it must hold each parameter under its name")
    for name, entry in given.items():
        own = (*path, checked_name(name))
        if sum(map(len, own)) > _LONGEST_NAME:
            raise ValueError(f"a name is longer than {_LONGEST_NAME:,} characters")
        with _under(name):
            if not isinstance(entry, dict):
                raise ValueError("it needs value, values, or min and max")
            if "parameters" in entry:
                yield from _parameters(mapping(entry, ("parameters",))["parameters"], own, problems)
            else:
                yield (parameter := read_parameter(own, entry))
                problems.add(problems_of_entry(entry, parameter), parameter.name)
