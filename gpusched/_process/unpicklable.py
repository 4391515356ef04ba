"""Finds the variable that keeps an objective from being pickled."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace

from gpusched._process.own_modules import names_in
from gpusched._worker.modules import is_library

_WIDEST = 1000


def culprit(objective: object, fails: Callable[[object], bool]) -> str:
    """The path to it, such as ``trainer.lock``."""
    path, value, seen = "objective", objective, {id(objective)}
    while True:
        for name, part in itertools.islice(_parts(path, value), _WIDEST):
            if id(part) not in seen and fails(part):
                path, value = name, part
                seen.add(id(part))
                break
        else:
            return path


def _parts(path: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):
                yield name, cell.cell_contents
        for name in sorted(names_in(value.__code__) & value.__globals__.keys()):
            yield name, value.__globals__[name]
        for name, parameter in inspect.signature(value).parameters.items():
            yield name, parameter.default
    elif isinstance(value, MethodType):
        yield from [("self", value.__self__), (path, value.__func__)]
    elif isinstance(value, partial):
        yield from [(path, value.func), *value.keywords.items()]
        yield from ((f"{path}.args[{index}]", arg) for index, arg in enumerate(value.args))
    elif isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif type(value) is SimpleNamespace or not is_library(type(value).__module__):
        yield from ((f"{path}.{k}", item) for k, item in _attributes(value))
        yield path, type(value)


def _attributes(value: object) -> list[tuple[str, object]]:
    members = getattr(value, "__dict__", {}).items()
    return [(name, item) for name, item in members if name not in ("__dict__", "__weakref__")]
