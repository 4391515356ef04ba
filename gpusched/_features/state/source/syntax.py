"""Recognises the few forms of source code that let trials overlap."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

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
_SHOWS = re.compile(r"p?print|debug|info|warning|error|set_description|set_postfix")
text = ast.unparse


@lru_cache(2**16)
def own_nodes(function: ast.AST) -> list[ast.AST]:
    """Lists its nodes, without those of the functions, classes and comprehensions inside it."""
    nodes = []
    for node in ast.iter_child_nodes(function):
        is_scope = isinstance(node, Function | ast.ClassDef) or hasattr(node, "generators")
        nodes += [node] if is_scope else [node, *own_nodes(node)]
    return nodes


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


def assigned_in(block: Iterable[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr | None]]:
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
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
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
        case ast.IfExp(test, new, old) if text(old) == text(target):
            found = record_test(test, [ast.Assign([target], new)])
            return (found[1], new) if found and len(found[0]) == len(found[2]) == 1 else None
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
    assigned = dict(_values_set_by(body))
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


def _values_set_by(block: list[ast.stmt]) -> Iterator[tuple[str, ast.expr | None]]:
    """By the text of each variable or item, as with `best = {"loss": x}` for `best['loss']`."""
    for target, value in assigned_in(block):
        yield text(target), value
        yield from ((f"{text(target)}[{key!r}]", item) for key, item in _items_of(value))
    for statement in block:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(target, "update"), args) as call):
                items = (item for source in (*args, call) for item in _items_of(source))
                yield from ((f"{text(target)}[{key!r}]", item) for key, item in items)


def _items_of(node: ast.expr | None) -> Iterable[tuple[object, ast.expr]]:
    match node:
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            return zip((key.value for key in keys), values, strict=True)  # type: ignore[union-attr]
        case ast.Call(_, _, keywords) if called_name(node) in ("dict", "update"):
            return ((each.arg, each.value) for each in keywords)
        case ast.Tuple(items) | ast.List(items):
            return enumerate(items)
    return ()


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


def called_name(node: ast.AST) -> str:
    """The last part of the name that a call is made by. Empty for anything else."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def shows(call: ast.Call) -> bool:
    return bool(_SHOWS.fullmatch(called_name(call))) and all(k.arg != "file" for k in call.keywords)


def suggested_before(function: ast.AST, line: int) -> list[object]:
    """The parameters that the function's own statements are sure to have asked for by then."""
    body = getattr(function, "body", None)
    statements = [each for each in body if each.lineno < line] if isinstance(body, list) else []
    names: list[object] = []
    for statement in (each for each in statements if isinstance(each, ast.Assign | ast.Expr)):
        nodes = [*own_nodes(statement)]
        for node in () if any(isinstance(n, ast.IfExp | ast.BoolOp) for n in nodes) else nodes:
            match node:
                case ast.Call(_, [ast.Constant(name), *_]) if "suggest_" in called_name(node):
                    names.append(name)
    return names


def copied_items(loop: ast.For | ast.AsyncFor) -> tuple[ast.expr, ast.expr, bool] | None:
    """For `for k, v in source.items(): target[k] = v`: both, and whether it calls `setattr`."""
    match loop.iter, loop.target, loop.body:
        case ast.Call(ast.Attribute(source, "items")), ast.Tuple([key, _]), [statement]:
            match statement:
                case ast.Assign([ast.Subscript(target, used)]) if text(used) == text(key):
                    return source, target, False
                case ast.Expr(ast.Call(ast.Name("setattr"), [target, used, _])):
                    return (source, target, True) if text(used) == text(key) else None
    return None


def appended_frame(target: ast.Subscript) -> ast.expr | None:
    """The frame in `table.loc[len(table)] = row`."""
    match target.value:
        case ast.Attribute(frame, "loc") if text(target.slice) == f"len({text(frame)})":
            return frame
    return None
