"""Lists the accesses in the expressions and calls of the user's functions.

Whatever is not understood counts as a read of all that it could touch.
"""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from gpusched._features.state.source import syntax
from gpusched._features.state.source.accesses import (
    ANY,
    EVERY,
    Access,
    Context,
    Path,
    Use,
    value_at,
)
from gpusched._features.state.source.scope import Paths, Scope
from gpusched._features.state.source.syntax import text
from gpusched._worker.objects import kinds
from gpusched._worker.objects.kinds import ATTRIBUTE, ITEM, MISSING, Kind, Step
from gpusched._worker.objects.snapshot import Snapshot
from gpusched._worker.objects.sources import Function

_OUTSIDE_EFFECTS = re.compile(
    r"print|open|write.*|save.*|dump|to_csv|copy.*|move|rename|rmtree|remove|unlink|system|run"
)
_VIEWS = ("reshape", "ravel", "view", "numpy", "detach")
_DEEPEST = 16  # calls that are followed; beyond that their arguments count as read
NOTHING: Paths = frozenset()


class ExpressionReader(ABC):
    def __init__(
        self, snapshot: Snapshot, source_of: Callable[[CodeType], Function | None]
    ) -> None:
        self.found: dict[Access, None] = {}
        self.visited: set[int] = set()
        self.called_unseen: list[FunctionType] = []  # by functions whose source is not read
        self.statements = 0  # how many have been read
        self.shuffles: set[tuple[str, int]] = set()  # the sites of statements that do
        self.assigned: set[Path] = set()
        self.context = Context()
        self._snapshot, self._source_of = snapshot, source_of
        self._scope: Any = None
        self._site = "", 0
        self._depth = 0
        self._opaque: set[int] = set()  # the functions whose source has not been read
        self._reading = Use.READ
        self._entered: dict[object, frozenset[Path]] = {}

    @abstractmethod
    def _block(self, block: list[ast.stmt]) -> None:
        """Reads statements in the order in which they run."""

    # ---- accesses ----

    def _note(self, paths: Iterable[Path], use: Use) -> None:
        context = self.context
        if context.certain is not None and self._scope:
            line = self._scope.function.__code__, self._site[1]
            context = context._replace(certain=(*context.certain, line))
        if use in (Use.ADD, Use.JOIN) and (context.record or context.fill):
            use = Use.MUTATE  # how often that happens depends on the other trials
        if use is Use.MUTATE and context.fill:
            context.fill.has_outside_effect = True
        for path in paths:
            assigned = frozenset(self.assigned if use in (Use.READ, Use.SHOW) else ())
            self.found[Access(path, use, self._site, context, assigned)] = None

    def _read(self, *nodes: ast.AST | None) -> None:
        for node in filter(None, nodes):
            self._escape(self._evaluate(node))

    def _escape(self, paths: Paths) -> None:
        """The values go where they cannot be followed. Code among them may be called there."""
        self._note(paths, self._reading)
        for function in (each for path in paths for each in self._code_at(path)):
            with self._uncertain():
                self.enter(function, None, {})

    def _code_at(self, path: Path) -> list[FunctionType]:
        """The user's function there, or the methods of the class there."""
        value = value_at(self._snapshot, path)
        bases = filter(kinds.is_users, value.__mro__) if isinstance(value, type) else ()
        methods = [each for base in bases for each in vars(base).values()]
        return [*filter(kinds.is_users_function, [value, *methods])]

    def _step(self, paths: Paths, step: Step) -> Paths:
        found = set()
        for path in paths:
            holder = value_at(self._snapshot, path)
            kind = Kind.PLAIN if holder is MISSING else kinds.kind_of(holder)
            if kind is Kind.BOOKKEEPING and step[1] not in kinds.attributes_set_by_user(
                type(holder)
            ):
                self._note([path], self._reading)
            elif kinds.is_module(holder) and id(holder) in self._snapshot.objects:
                found.add(Path(id(holder), (step,)))
            elif not (kind is Kind.CONSTANT and (kinds.is_module(holder) or callable(holder))):
                found.add(path.then(step))
        return frozenset(found)

    @contextmanager
    def _uncertain(self, **context: Any) -> Iterator[None]:
        """Around code that may not run."""
        before = self.context, set(self.assigned)
        self.context = self.context._replace(**{"certain": None} | context)
        yield
        self.context, self.assigned = before

    # ---- expressions ----

    def _evaluate(self, node: ast.AST) -> Paths:
        """The variables that the expression stands for. All else in it is noted as read."""
        return frozenset(self._places(node) - self.assigned)

    def _places(self, node: ast.AST) -> Paths:
        match node:
            case ast.Name(name):
                return self._scope.lookup(name)  # type: ignore[no-any-return]
            case ast.Attribute(holder, name):
                return self._step(self._evaluate(holder), (ATTRIBUTE, name))
            case ast.Subscript(holder, key):
                return self._step(self._evaluate(holder), self._key(key))
            case ast.Call():
                return self._call(node, is_statement=False)
            case ast.NamedExpr(target, value):
                self._read(value)
                self._assign(target, NOTHING)
            case ast.Compare(key, [ast.In() | ast.NotIn()], [holder]):
                how, name = self._key(key)
                step = (how, name) if isinstance(name, str) else (ANY, text(key))
                self._escape(self._step(self._evaluate(holder), step))
            case _ if isinstance(node, Function) or hasattr(node, "generators"):
                self._nested(node)
            case ast.IfExp() | ast.BoolOp():
                for child in ast.iter_child_nodes(node):
                    with self._uncertain():
                        self._read(child)
            case _:
                self._read(*ast.iter_child_nodes(node))
        return NOTHING

    def _key(self, key: ast.expr) -> Step:
        self._read(key)
        return self._scope.step_for(key)  # type: ignore[no-any-return]

    def _nested(self, node: ast.AST) -> None:
        """A function, class or comprehension inside a function."""
        outer, self._scope = (
            self._scope,
            Scope(self._snapshot, self._scope.function, node, self._scope),
        )
        with self._uncertain():
            for loop in getattr(node, "generators", ()):
                self._scope.note_loop(loop.target)
            for child in ast.iter_child_nodes(node):
                self._block([child]) if isinstance(child, ast.stmt) else self._read(child)
        self._scope = outer

    def _call(self, call: ast.Call, is_statement: bool) -> Paths:
        name = syntax.called_name(call)
        if self.context.fill and _OUTSIDE_EFFECTS.fullmatch(name):
            self.context.fill.has_outside_effect = True
        receivers = NOTHING
        if isinstance(call.func, ast.Attribute):
            receivers = self._evaluate(call.func.value)
            callees = self._step(receivers, (ATTRIBUTE, name)) - self.assigned
        else:
            callees = self._evaluate(call.func)
        if len(callees) == 1 and self._call_users_code(call, receivers, *callees):
            return NOTHING
        # In a module or a library's bookkeeping, the name is a function's and no method's.
        receivers = frozenset(r for r in receivers if r.then((ATTRIBUTE, name)) in callees)
        if receivers and (found := self._method(call, name, receivers, is_statement)) is not None:
            return found
        if isinstance(call.func, ast.Name) and self._built_in(call, name):
            return NOTHING
        is_mutation = name in syntax.MUTATORS or re.fullmatch(r"[a-z]\w*[a-z]_", name)
        self._note(receivers, Use.MUTATE if is_mutation else self._reading)
        self._escape(NOTHING if receivers else callees)
        before, self._reading = self._reading, Use.SHOW if syntax.shows(call) else self._reading
        self._read(*call.args, *call.keywords)
        self._reading = before
        return NOTHING

    def _method(
        self, call: ast.Call, name: str, receivers: Paths, is_statement: bool
    ) -> Paths | None:
        """None unless it is a container's method whose effect is known."""
        args = call.args
        if name in ("append", "extend", "add") and is_statement:
            self._read(*args, *call.keywords)
            self._note(receivers, Use.ADD)
        elif name in ("get", "setdefault") and args:
            self._read(*args[1:])
            items = self._step(receivers, self._key(args[0]))
            if name == "setdefault" and not (args[1:] and syntax.is_empty(args[1])):
                self._note(items, Use.MUTATE)
            return items
        elif name == "update" and is_statement:
            self._read(*args, *call.keywords)
            self._update(receivers, call)
        elif name in _VIEWS:
            self._read(*args, *call.keywords)
            return self._step(receivers, (ATTRIBUTE, name))
        else:
            return None
        return NOTHING

    def _update(self, receivers: Paths, call: ast.Call) -> None:
        keys: list[object] = [each.arg for each in call.keywords if each.arg]
        sources = [*call.args, *(each.value for each in call.keywords if not each.arg)]
        is_whole = all(
            isinstance(each, ast.Dict) and len(each.keys) == len(self._scope.keys_of(each))
            for each in sources
        )
        are_dicts = all(type(value_at(self._snapshot, path)) is dict for path in receivers)
        if not (is_whole and are_dicts):
            self._note(self._step(receivers, (ANY, text(call))), Use.UPDATE)
        keys += (key for source in sources for key in self._scope.keys_of(source))
        for key in keys if are_dicts else ():
            self._store(self._step(receivers, (ITEM, key)))

    def _built_in(self, call: ast.Call, name: str) -> bool:
        match name, call.args:
            case "setattr", [holder, ast.Constant(str(attribute)), value]:
                self._read(value)
                self._store(self._step(self._evaluate(holder), (ATTRIBUTE, attribute)))
            case "setattr" | "delattr" | "next", [holder, *others]:
                self._read(*others)
                self._note(self._evaluate(holder), Use.MUTATE)
            case ("globals" | "eval" | "exec", _) | ("vars" | "locals", []):
                self._read(*call.args)
                self._note(self._scope.everything(), Use.READ)
            case _:
                return False
        return True

    # ---- calls of the user's functions ----

    def _call_users_code(self, call: ast.Call, receivers: Paths, callee: Path) -> bool:
        if any(isinstance(each, ast.Starred) for each in call.args):
            return False
        holder = value_at(self._snapshot, next(iter(receivers))) if receivers else None
        name = callee.steps[-1][1] if receivers else ""
        method = next((vars(k)[name] for k in type(holder).__mro__ if name in vars(k)), None)
        is_method = kinds.is_users_function(method) and not kinds.is_module(holder)
        value = value_at(self._snapshot, callee)
        if not (is_method or kinds.is_users_function(value) or type(value) is partial):
            return False
        args = [*map(self._argument, call.args)]
        keywords = {each.arg: self._argument(each.value) for each in call.keywords}
        if is_method and value is MISSING:
            self.enter(method, [receivers, *args], keywords)  # type: ignore[arg-type]
        else:
            self._note([callee], Use.READ)
            self.call_value(Path(id(value)), args, keywords)
        return True

    def _argument(self, node: ast.expr) -> Paths:
        return self._evaluate(node) | self._scope.marks_of(node)  # type: ignore[no-any-return]

    def call_value(self, path: Path, args: list[Paths], keywords: dict[Any, Paths]) -> None:
        value, held = self._snapshot.objects.get(path.root), partial(Scope.paths_of, self._snapshot)
        if type(value) is partial:
            keywords = {name: held(each) for name, each in value.keywords.items()} | keywords
            self.call_value(Path(id(value.func)), [*map(held, value.args), *args], keywords)
        elif type(value) is MethodType and kinds.is_users_function(value.__func__):
            self.enter(value.__func__, [held(value.__self__), *args], keywords)  # type: ignore[arg-type]
        elif kinds.is_users_function(value):
            self.enter(value, args, keywords)  # type: ignore[arg-type]
        elif callable(value) and kinds.is_users_function(method := type(value).__call__):
            self.enter(method, [frozenset([path]), *args], keywords)  # type: ignore[arg-type]
        else:
            self._note(Scope.variables_in([held(value), *args, *keywords.values()]), Use.READ)

    def enter(
        self, function: FunctionType, args: list[Paths] | None, keywords: dict[Any, Paths]
    ) -> None:
        """Reads a call. Without `args`, the caller is unknown, and has read what it passes."""
        if id(function) not in self._snapshot.objects:
            return
        node, context = self._source_of(function.__code__), self.context
        if node is None or self._depth > _DEEPEST:
            self._note(Scope.variables_in([*(args or ()), *keywords.values()]), Use.READ)
            self._read_unseen(function)
            return
        given = tuple(args or ()), tuple(keywords.items()), frozenset(self.assigned)
        if (key := (id(function), given, context)) in self._entered:
            self.assigned |= self._entered[key]
            return
        self.visited.add(id(function))
        self._entered[key], scope = frozenset(), Scope(self._snapshot, function, node)
        self._note(scope.bind(args or [], keywords), Use.READ)
        before = self._scope, self._site, self._reading
        if syntax.runs_later(node):
            self.context = context._replace(certain=None)
        elif context.certain is not None and self._scope:
            line = self._scope.function.__code__, self._site[1]
            self.context = context._replace(certain=(*context.certain, line))
        self._scope, self._reading, self._depth = scope, Use.READ, self._depth + 1
        self._block(
            node.body
            if isinstance(node.body, list)
            else [ast.Return(node.body, lineno=node.lineno)]
        )
        self.assigned = (
            set(given[2])
            if syntax.runs_later(node)
            else self.assigned.intersection(*scope.at_returns)
        )
        self._entered[key] = frozenset(self.assigned)
        (self._scope, self._site, self._reading), self.context = before, context
        self._depth -= 1

    def _read_unseen(self, function: FunctionType) -> None:
        """Notes all that a function names as read, at any moment."""
        if id(function) not in self._opaque:
            self._opaque.add(id(function))
            self.visited.add(id(function))
            for path in Scope(self._snapshot, function, ast.Pass()).named_in_code():
                self.found[Access(path, Use.READ, self._site, Context())] = None
                self.called_unseen += self._code_at(path)

    # ---- assignments ----

    def _assign(self, target: ast.expr, paths: Paths) -> None:
        if isinstance(target, ast.Name) and self._scope.is_local(target.id):
            self._scope.note_alias(target.id, paths)
        else:
            self._store(self._places(target))

    def _store(self, paths: Paths) -> None:
        for path in paths:
            is_blanket = any(how == EVERY for how, _ in path.steps)
            self._note([path], Use.MUTATE if is_blanket else Use.ASSIGN)
            if len(paths) == 1 and not any(how in (ANY, EVERY) for how, _ in path.steps):
                self.assigned.add(path)
