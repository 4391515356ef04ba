"""Finds `optimize` in the source of a script that has ended without calling it."""

import ast
from contextlib import suppress
from pathlib import Path


def find(path: str) -> list[ast.AST]:
    """The uses that look like Study.optimize, and not like another library's."""
    with suppress(OSError, SyntaxError, ValueError):
        nodes = [*ast.walk(ast.parse(Path(path).read_bytes()))]
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        return [node for node in nodes if node not in called and _is_use(node)]
    return []


def _is_use(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(attr="optimize" | "optimize_async")):
            return any(word in ast.unparse(node) for word in ("study", "objective", "n_trials"))
        case ast.Attribute(attr="optimize"):  # handed on, as to joblib
            return ast.unparse(node).endswith("study.optimize")
    return False


def is_plain(use: ast.AST) -> bool:
    """Whether it is `study.optimize(objective, ...)` with nothing but a budget."""
    if not isinstance(use, ast.Call):
        return False
    keywords = {keyword.arg for keyword in use.keywords}
    head = [ast.unparse(node) for node in (use.func, *use.args[:1])]
    is_budget = len(use.args) <= 3 and keywords <= {"n_trials", "timeout", "n_jobs"}
    return head == ["study.optimize", "objective"] and is_budget
