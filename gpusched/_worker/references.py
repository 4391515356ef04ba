"""The objects that an objective holds or names, one step at a time."""

import inspect
import itertools
import linecache
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from gpusched._model.text import is_plain
from gpusched._worker.modules import is_library, is_own

_MOST_OBJECTS = 20_000
_WIDEST = 300


def reachable_from(objective: object) -> Iterator[tuple[str, object]]:
    """Each with the last step of its path. Long containers hold data, and are only sampled."""
    yield "", objective
    seen, queue = {id(objective): objective}, deque([objective])
    while queue and len(seen) < _MOST_OBJECTS:
        with suppress(Exception):  # an object that cannot be looked into
            for path, part in itertools.islice(parts_of("", queue.popleft()), _WIDEST):
                yield path, part
                if not is_plain(part) and id(part) not in seen:
                    seen[id(part)] = part
                    queue.append(part)


def names_in_code(code: CodeType) -> set[str]:
    """Every global, attribute and imported name that the code mentions."""
    inner = (names_in_code(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def parts_of(path: str, value: object) -> Iterator[tuple[str, object]]:
    """Each with the name that its user would know it by. Libraries' objects have no parts."""
    kind = type(value)
    if isinstance(value, ModuleType):
        yield from _attributes(path, value) if is_own(value.__name__) else ()
    elif isinstance(value, FunctionType):
        yield from () if is_library(str(value.__module__)) else _captured(value)
        yield from [(path, value.__wrapped__)] if hasattr(value, "__wrapped__") else ()
    elif isinstance(value, MethodType):
        yield from [("self", value.__self__), (path, value.__func__)]
    elif isinstance(value, partial):
        yield from [(path, value.func), *value.keywords.items()]
        yield from ((f"{path}.args[{index}]", arg) for index, arg in enumerate(value.args))
    elif isinstance(value, dict):  # as stored: a subclass may load its values when asked
        yield from ((f"{path}[{key!r}]", item) for key, item in dict.items(value))
    elif isinstance(value, list | tuple):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif kind is SimpleNamespace or _is_users(value if isinstance(value, type) else kind):
        yield from _attributes(path, value)
        yield path, kind


def _is_users(kind: type) -> bool:
    return kind.__module__ == "__main__" or is_own(str(kind.__module__))


def _captured(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield name, cell.cell_contents
    for name in sorted(names_in_code(function.__code__) & function.__globals__.keys()):
        yield name, function.__globals__[name]
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        yield name, parameter.default


def _attributes(path: str, value: object) -> Iterator[tuple[str, object]]:
    for name, item in list(getattr(value, "__dict__", {}).items()):
        if not name.startswith("__") or name in ("__call__", "__init__", "__getitem__"):
            yield f"{path}.{name}", item


def cell_sources() -> dict[str, Any]:
    """Cells have no file, so a traceback could not show their lines. IPython gives no mtime."""
    return {name: e for name, e in linecache.cache.copy().items() if len(e) == 4 and e[1] is None}
