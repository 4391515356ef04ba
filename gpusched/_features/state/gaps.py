"""Keeps `models[study.best_trial.number]` right when a failed trial has added nothing to the list.

Plain Python would have ended at that trial. Here the study goes on, so the items of later trials
stand one place too early.
"""

import ast
import bisect
import inspect
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

from gpusched._features.state.source.syntax import text
from gpusched._worker.objects.sources import Sources


class ListWithGaps(list[Any]):
    """A list that an index taken from a trial's number still finds its way in."""

    __slots__ = ("_gaps",)

    def __init__(self, items: Iterable[Any] = (), gaps: Iterable[int] = ()) -> None:
        super().__init__(items)
        self._gaps = tuple(sorted(gaps))

    def __getitem__(self, index: Any) -> Any:
        is_shifted = self._gaps and hasattr(index, "__index__") and index >= self._gaps[0]
        if is_shifted and _indexes_by_number(sys._getframe(1)):
            if index in self._gaps:
                raise IndexError(f"trial {index} failed, and added nothing to this list")
            index -= bisect.bisect(self._gaps, index)
        return super().__getitem__(index)

    def __reduce_ex__(self, protocol: object) -> Any:
        return list, (), None, iter(self)


def _indexes_by_number(frame: Any) -> bool:
    span = getattr(inspect.getframeinfo(frame, 0), "positions", None)
    return any(
        (node.lineno, node.end_col_offset) == (span.lineno, span.end_col_offset)
        if span
        else node.lineno == frame.f_lineno
        for node in lookups_by_number(frame.f_code.co_filename)
    )


@cache
def lookups_by_number(file: str) -> list[ast.Subscript]:
    """The subscripts in a file whose index comes from a trial's number."""
    nodes, names = [*ast.walk(Sources().tree_of(file))], set[str]()
    functions = {node.name: node.args.args for node in nodes if isinstance(node, ast.FunctionDef)}

    def is_number(value: ast.expr) -> bool:
        if isinstance(value, ast.Subscript) and not isinstance(value.slice, ast.Constant):
            return is_number(value.value)
        parts = ast.iter_child_nodes(value)
        own = getattr(value, "attr", None) or getattr(value, "value", None)
        is_one = own == "number" or getattr(value, "id", None) in names
        return is_one or any(is_number(part) for part in parts if isinstance(part, ast.expr))

    count = -1
    while count < (count := len(names)):
        for node in nodes:
            match node:
                case ast.Assign([target], ast.Tuple(values)) if isinstance(target, ast.Tuple):
                    names |= {
                        text(t) for t, v in zip(target.elts, values, strict=False) if is_number(v)
                    }
                case ast.Assign([ast.Name(name)], value) | ast.For(ast.Name(name), value):
                    names |= {name} if is_number(value) else set()
                case ast.Call(ast.Name(name), values) if name in functions:
                    pairs = zip(functions[name], values, strict=False)
                    names |= {parameter.arg for parameter, value in pairs if is_number(value)}
    return [node for node in nodes if isinstance(node, ast.Subscript) and is_number(node.slice)]
