"""Finds what the user's code has set in libraries, which a new interpreter would not have.

The source only says where to look. The values that are sent are those found there now.
"""

import ast
import dis
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from gpusched._model.text import is_plain
from gpusched._process.module_variables import installed_packages
from gpusched._worker.modules import is_library
from gpusched._worker.objects.sources import Sources, users_files
from gpusched._worker.start import library_settings
from gpusched._worker.start.library_settings import Step

# Each trial has its own seeds, threads, devices and standard streams.
_OF_THE_PROCESS = re.compile(r"seed|state$|threads|(current|visible)_device|environ|^sys\.|^os\.")
_GETTERS = {"set": ["get_{}"], "enable": ["{}_enabled", "is_{}_enabled"]}


def settings_in_libraries() -> Iterator[tuple[str, Step]]:
    """Each with its name, and the step that sets it in another process."""
    found, installed = dict[str, Step](), installed_packages()
    for file, module in users_files().items():
        if module.__name__.partition(".")[0] in installed:
            continue
        nodes = [*ast.walk(Sources().tree_of(file))]
        values = [node.value for node in nodes if isinstance(node, ast.Expr)]
        statements = {*values, *(part for value in values for part in getattr(value, "elts", ()))}
        for node in nodes:
            with suppress(Exception):  # The statement may never have run.
                found.update(_set_by(node, statements, vars(module)))
    return ((name, step) for name, step in found.items() if not _OF_THE_PROCESS.search(name))


def _set_by(
    node: ast.AST, statements: set[ast.AST], variables: dict[str, Any]
) -> Iterator[tuple[str, Step]]:
    match node:
        case ast.Attribute(ctx=ast.Store()):
            yield from _variable(*_locate(node, variables))
        case ast.Subscript(table, ctx=ast.Store()):
            yield from _variable(*_locate(table, variables))
        case ast.Call(function) if node in statements:
            module, path = _locate(function, variables)
            owner, _, name = path.rpartition(".")
            if name == "update" and owner:
                yield from _variable(module, owner)
            else:
                yield from _by_getter(module, path) or _by_globals(_get(module, path))


def _locate(node: ast.expr, variables: dict[str, Any]) -> tuple[str, str]:
    """The library's module and the path in it for a dotted name. Raises for anything else."""
    root, *path = ast.unparse(node).split(".")
    start = variables[root]
    if not isinstance(start, ModuleType):  # It came from `from library import name`.
        name = start.__qualname__ if isinstance(start, type | FunctionType) else root
        start, path = sys.modules[start.__module__], [name, *path]
        if vars(start)[name] is not variables[root]:
            raise LookupError(name)
    if not is_library(start.__name__):
        raise LookupError(root)
    return start.__name__, ".".join(path)


def _get(module: str, path: str) -> Any:
    return attrgetter(path)(sys.modules[module])


def _variable(module: str, path: str) -> Iterator[tuple[str, Step]]:
    value = _get(module, path)
    if _is_data(value) or not is_library(str(getattr(value, "__module__", module))):
        yield f"{module}.{path}", (library_settings.restore, (module, path, value))


def _by_getter(module: str, setter: str) -> list[tuple[str, Step]]:
    """For a function such as `set_config`, what `get_config` gives."""
    owner, dot, name = setter.rpartition(".")
    verb, _, subject = name.partition("_")
    for getter in (owner + dot + form.format(subject) for form in _GETTERS.get(verb, ())):
        if not _OF_THE_PROCESS.search(label := f"{module}.{setter}"):
            with suppress(AttributeError, TypeError):
                value = _get(module, getter)()
                if _is_data(value) and inspect.signature(_get(module, setter)).parameters:
                    return [(label, (library_settings.restore, (module, (getter, setter), value)))]
    return []


def _by_globals(function: FunctionType) -> Iterator[tuple[str, Step]]:
    """The variables of its module that a function assigns, and the tables that it names."""
    code, variables = (function := inspect.unwrap(function)).__code__, function.__globals__
    stores = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_GLOBAL"}
    tables = {name for name in code.co_names if type(variables.get(name)) is dict}
    # A flag such as `_is_started` must not arrive without what has been started.
    if all(_is_data(variables[name]) for name in stores | tables):
        for name in sorted(stores | tables):
            yield from _variable(variables["__name__"], name)


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, dict.items(value)))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_data, value))
    is_type = type(value).__name__ in ("dtype", "device")
    return is_plain(value) or is_type or isinstance(value, bytes | PurePath)
