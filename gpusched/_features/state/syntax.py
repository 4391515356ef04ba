"""Recognises the few forms of source code that let trials overlap."""

import ast
from collections.abc import Iterable, Iterator

from gpusched._worker.objects.sources import Function

EXITS = (ast.Return, ast.Raise, ast.Break, ast.Continue)
MUTATORS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate"),
}
_OPERATORS: dict[type, tuple[str, str]] = {
    ast.Lt: ("lt", "gt"),
    ast.LtE: ("le", "ge"),
    ast.Gt: ("gt", "lt"),
    ast.GtE: ("ge", "le"),
}
text = ast.unparse


def own_nodes(function: ast.AST) -> Iterator[ast.AST]:
    """Without those of the functions, classes and comprehensions inside it."""
    for node in ast.iter_child_nodes(function):
        yield node
        if not isinstance(node, Function | ast.ClassDef) and not hasattr(node, "generators"):
            yield from own_nodes(node)


def local_names(function: ast.AST) -> set[str]:
    bound, declared = set[str](), set[str]()
    for node in own_nodes(function):
        match node:
            case ast.Global(names) | ast.Nonlocal(names):
                declared.update(names)
            case ast.Name(name, ast.Store()) | ast.arg(name):
                bound.add(name)
            case ast.FunctionDef(name) | ast.ClassDef(name):
                bound.add(name)
            case ast.alias(name, alias):
                bound.add(alias or name.partition(".")[0])
    return bound - declared


def assignments(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    """Each single target, with its value if that can be seen."""
    if not isinstance(target, ast.Tuple | ast.List):
        yield target, value
        return
    values = getattr(value, "elts", ())
    if len(values) == len(target.elts) and not any(isinstance(v, ast.Starred) for v in values):
        for pair in zip(target.elts, values, strict=True):
            yield from assignments(*pair)
    else:
        for part in target.elts:
            inner = part.value if isinstance(part, ast.Starred) else part
            yield from ((each, None) for each, _ in assignments(inner, ast.Constant(None)))


def assigned_in(block: Iterable[ast.stmt]) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    """By the block's own statements."""
    for statement in block:
        for target in statement.targets if isinstance(statement, ast.Assign) else ():
            yield from assignments(target, statement.value)  # type: ignore[attr-defined]


def written_in(block: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """What the block assigns to or visibly changes, at any depth."""
    for node in (each for statement in block for each in ast.walk(statement)):
        match node:
            case ast.Call(ast.Attribute(receiver, method)) if method in MUTATORS:
                yield receiver
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                yield node
            case ast.Subscript(ctx=ast.Store()):
                yield node


def root_name(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", "")


def ends_in_exit(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], EXITS)


def is_empty(node: ast.expr) -> bool:
    return text(node) in ("0", "0.0", "[]", "{}", "set()", "list()", "dict()")


def addition(target: ast.expr, value: ast.expr) -> list[ast.expr] | None:
    """What `target = value` adds to the target, if it does no more."""
    spellings = [text(target)]
    if isinstance(target, ast.Subscript):
        get = f"{text(target.value)}.get({text(target.slice)}"
        spellings += [f"{get}, {empty})" for empty in ("0", "0.0", "[]")]
    match value:
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.BitOr(), right) if text(left) in spellings:
            return [right]
        case ast.List([ast.Starred(first), *rest]) if text(first) in spellings:
            return rest
    return None


def extremum(target: ast.expr, value: ast.expr) -> tuple[str, ast.expr] | None:
    """The operator and the candidate of `best = min(best, x)`."""
    match value:
        case ast.Call(ast.Name("min" | "max" as name), [first, second], []):
            operator = "lt" if name == "min" else "gt"
            if text(first) == text(target):
                return operator, second
            if text(second) == text(target):
                return f"{operator[0]}e", first
    return None


def missing_test(test: ast.expr) -> tuple[ast.expr, bool] | None:
    """The variable that a test looks for, and whether the test holds when it is missing."""
    match test:
        case ast.UnaryOp(ast.Not(), inner):
            found = missing_test(inner)
            return found and (found[0], not found[1])
        case ast.Compare(variable, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
            return variable, isinstance(op, ast.Is)
        case ast.Compare(_, [ast.In() | ast.NotIn() as op], [variable]):
            return variable, isinstance(op, ast.NotIn)
        case ast.Call(ast.Name("hasattr"), [variable, _]):
            return variable, False
        case ast.Name() | ast.Attribute() | ast.Subscript():
            return test, False
    return None


def record_test(
    test: ast.expr, body: list[ast.stmt]
) -> tuple[list[ast.expr], str, list[ast.expr]] | None:
    """For `if x < best:` with `best = x` in its body: the variables that the test reads, of which
    the record is the first; its operator; and the other parts of the test."""
    assigned = {text(target): value for target, value in assigned_in(body)}
    match test:
        case ast.BoolOp(ast.And(), parts):
            for part in parts:
                if found := record_test(part, body):
                    return found[0], found[1], [*found[2], *(p for p in parts if p is not part)]
        case ast.BoolOp(ast.Or(), [first, second]):
            missing, found = missing_test(first), record_test(second, body)
            if found and missing and missing[1] and text(missing[0]) in assigned:
                return [*found[0], missing[0]], found[1], found[2]
        case ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            for (new, old), name in zip(
                [(left, right), (right, left)], _OPERATORS[type(op)], strict=True
            ):
                if (value := assigned.get(text(old))) and _number_in(value) == _number_in(new):
                    return [old], name, [new]
    return None


def _number_in(node: ast.expr) -> str:
    match node:
        case ast.Call(ast.Name("float"), [inner]) | ast.Call(ast.Attribute(inner, "item"), []):
            return _number_in(inner)
    return text(node)


def only_prints(block: list[ast.stmt]) -> bool:
    return all(text(statement).startswith(("pass", "print(")) for statement in block)


def runs_at_least_once(loop: ast.For | ast.AsyncFor) -> bool:
    if any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(loop)):
        return False
    match loop.iter:
        case ast.Call(ast.Name("range"), [ast.Constant(int(count))]):
            return count > 0
        case ast.List([first, *_]) | ast.Tuple([first, *_]):
            return not isinstance(first, ast.Starred)
    return False


def runs_later(function: Function) -> bool:
    """Whether a call only makes a generator or a coroutine."""
    yields = (isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(function))
    return isinstance(function, ast.AsyncFunctionDef) or any(yields)


def updated_keys(call: ast.Call) -> list[object] | None:
    """The keys that `update(...)` sets, if all are written out."""
    keys: list[object] = [keyword.arg for keyword in call.keywords]
    match call.args:
        case [ast.Dict(given)]:
            keys += [
                getattr(key, "value", None) if type(key) is ast.Constant else None for key in given
            ]
        case [ast.Call(ast.Name("dict"), [], keywords)]:
            keys += [keyword.arg for keyword in keywords]
        case [_, *_]:
            return None
    return None if None in keys else keys


def appended_frame(target: ast.Subscript) -> ast.expr | None:
    """The frame in `table.loc[len(table)] = row`."""
    match target.value:
        case ast.Attribute(frame, "loc") if text(target.slice) == f"len({text(frame)})":
            return frame
    return None
