"""Finds the source of the user's functions."""

import ast
import linecache
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

from gpusched._worker.modules import file_of, is_own

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Sources:
    """The text of the user's files. A new interpreter gets it from the script's process."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._functions: dict[str, dict[tuple[object, ...], Function | None]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {"_texts": self._texts, "_functions": {}}

    def tree_of(self, file: str) -> ast.Module:
        if file not in self._texts:
            self._texts[file] = "".join(linecache.getlines(file))
        with suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(self._texts[file])
        return ast.Module([], [])

    def function_of(self, code: CodeType) -> Function | None:
        """None if the source is missing, or is not that of the code."""
        if (file := code.co_filename) not in self._functions:
            found = self._functions[file] = {}
            for node in ast.walk(self.tree_of(file)):
                if isinstance(node, Function):
                    first = min(n.lineno for n in [node, *getattr(node, "decorator_list", ())])
                    key = getattr(node, "name", "<lambda>"), first
                    found[key] = None if key in found else node
        function = self._functions[file].get((code.co_name, code.co_firstlineno))
        return function if function and _names_in(function).issuperset(_plain_names(code)) else None


def _plain_names(code: CodeType) -> Iterator[str]:
    return (name for name in code.co_names if name.isidentifier() and "__" not in name)


@lru_cache(2**12)
def _names_in(node: ast.AST) -> set[str]:
    names = set()
    for each in ast.walk(node):
        for field in ("id", "attr", "name", "asname", "module"):
            names.update(str(getattr(each, field, "")).split("."))
    return names


def users_files() -> dict[str, ModuleType]:
    """The script, a notebook's cells and the user's loaded modules, each with its module."""
    main = sys.modules["__main__"]
    files = dict.fromkeys(filter(None, [getattr(main, "__file__", None), *cell_sources()]), main)
    return files | {str(file_of(m)): m for name, m in [*sys.modules.items()] if is_own(name)}


def cell_sources() -> dict[str, Any]:
    """The text of a notebook's cells, which have no file. IPython gives them no mtime."""
    return {name: e for name, e in linecache.cache.copy().items() if len(e) == 4 and e[1] is None}
