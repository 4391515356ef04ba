"""What the names in one call of a function stand for."""

import ast
import importlib.util
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

from gpusched._features.state.source import syntax
from gpusched._features.state.source.accesses import ANY, EVERY, OWN, Fill, Path
from gpusched._worker.objects import kinds
from gpusched._worker.objects.kinds import ATTRIBUTE, ITEM, Step
from gpusched._worker.objects.snapshot import ANY_VARIABLE, Snapshot, words_in

Paths = frozenset[Path]
# Among a value's paths, these say that it is the trial, or holds the trial's number.
TRIAL, _NUMBER = Path(0), Path(1)
_MARKS = frozenset({TRIAL, _NUMBER})
_SHUFFLES = re.compile(r"shuffle.*|permutation|randperm|sample")


class Scope:
    def __init__(
        self,
        snapshot: Snapshot,
        function: FunctionType,
        node: ast.AST,
        outer: "Scope | None" = None,
    ) -> None:
        self.function = function
        self.at_returns: list[set[Path]] = []  # what had been assigned at each `return`
        self._snapshot, self._node, self._outer = snapshot, node, outer
        self._aliases: dict[str, Paths] = dict.fromkeys(syntax.local_names(node), frozenset())
        self._loop_names: set[str] = set(outer._loop_names if outer else ())
        self._fills: dict[ast.expr, Fill] = {}
        names = (
            n.id for n in ast.walk(node) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store
        )
        self._stores = Counter(names)
        self._values: dict[str, list[ast.expr]] = defaultdict(list)  # of each local variable
        for target, value in syntax.assigned_in(syntax.own_nodes(node)):
            if value and isinstance(target, ast.Name) and target.id in self._aliases:
                self._values[target.id].append(value)

    @staticmethod
    def paths_of(snapshot: Snapshot, value: object) -> Paths:
        return frozenset([Path(id(value))] if id(value) in snapshot.objects else [])

    @staticmethod
    def variables_in(values: Iterable[Paths]) -> Paths:
        return frozenset().union(*values) - _MARKS

    def _scope_of(self, name: str) -> "Scope | None":
        return self if name in self._aliases else self._outer and self._outer._scope_of(name)

    def is_local(self, name: str) -> bool:
        return self._scope_of(name) is not None

    def lookup(self, name: str) -> Paths:
        if scope := self._scope_of(name):
            return scope._aliases[name] - _MARKS
        cells = dict(
            zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True)
        )
        owner = cells[name] if name in cells else kinds.module_of(self.function)
        step = ATTRIBUTE, "cell_contents" if name in cells else name
        return frozenset(path.then(step) for path in self.paths_of(self._snapshot, owner))

    def everything(self) -> Paths:
        held = [kinds.module_of(self.function), *(self.function.__closure__ or ())]
        roots = (self.paths_of(self._snapshot, each) for each in held)
        return self.variables_in([*roots, *self._aliases.values()])

    def named_in_code(self) -> Paths:
        """All that a function without source could touch."""
        defaults = self.function.__defaults__, self.function.__kwdefaults__
        names = {*self.function.__code__.co_freevars, *words_in(self.function.__code__)}
        if not names.isdisjoint(ANY_VARIABLE):
            return self.everything()
        held = (self.paths_of(self._snapshot, each) for each in defaults)
        return self.variables_in([*map(self.lookup, names), *held])

    def bind(self, args: list[Paths], keywords: dict[Any, Paths]) -> Paths:
        """Gives the parameters their arguments. Returns those that go to `*args` or `**kwargs`."""
        signature: ast.arguments = self._node.args  # type: ignore[attr-defined]
        names = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        defaults = dict(zip(names[::-1], (self.function.__defaults__ or ())[::-1], strict=False))
        for name, value in (defaults | (self.function.__kwdefaults__ or {})).items():
            self._aliases[name] = self.paths_of(self._snapshot, value)
        named = {*names, *(each.arg for each in signature.kwonlyargs)}
        self._aliases.update(zip(names, args, strict=False))
        self._aliases.update((name, keywords[name]) for name in named & keywords.keys())
        self._stores.update(named)
        return self.variables_in(
            [*args[len(names) :], *map(keywords.__getitem__, keywords.keys() - named)]
        )

    def note_alias(self, name: str, paths: Paths) -> None:
        if scope := self._scope_of(name):
            # The limit ends `node = node.next`. Only a place's first steps tell variables apart.
            scope._aliases[name] |= {Path(path.root, path.steps[:6]) for path in paths}

    def count_aliases(self) -> int:
        return sum(map(len, self._aliases.values()))

    def note_loop(self, target: ast.expr) -> None:
        self._loop_names.update(n.id for n in ast.walk(target) if isinstance(n, ast.Name))

    def note_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                module = sys.modules.get(name)
                self.note_alias(alias.asname or name, self.paths_of(self._snapshot, module))
                continue
            with suppress(ImportError, ValueError):
                package = self.function.__globals__.get("__package__")
                name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                roots = self.paths_of(self._snapshot, sys.modules.get(name))
                paths = frozenset(root.then((ATTRIBUTE, alias.name)) for root in roots)
                self.note_alias(alias.asname or alias.name, paths)

    def fill_at(self, test: ast.expr, is_set_up: bool) -> Fill:
        return self._fills.setdefault(test, Fill(is_set_up))

    def marks_of(self, node: ast.expr) -> Paths:
        """Says whether it is the trial, or a value that no other trial can get, as its number."""
        match node:
            case ast.Name(name) if (scope := self._scope_of(name)) and scope._stores[name] == 1:
                return scope._aliases[name] & _MARKS
            case ast.Attribute(holder, "number"):
                is_own = TRIAL in self.marks_of(holder)
            case ast.Tuple(parts) | ast.JoinedStr(parts) | ast.Call(ast.Name("str"), parts):
                is_own = any(_NUMBER in self.marks_of(part) for part in parts)
            case ast.FormattedValue(value):
                is_own = _NUMBER in self.marks_of(value)
            case _:
                is_own = False
        return frozenset([_NUMBER] if is_own else [])

    def _derives_from(self, node: ast.AST, is_source: Callable[[ast.AST], object]) -> bool:
        """Whether a part of the node is such a source, or a local variable made from one."""
        unread, seen = [node], set[str]()
        while unread:
            if is_source(part := unread.pop()):
                return True
            if isinstance(part, ast.Name) and part.id not in seen:
                seen.add(part.id)
                unread += self._values[part.id]
            elif not isinstance(part, ast.Dict):  # What is saved does not say where it goes.
                unread += ast.iter_child_nodes(part)
        return False

    def shuffles(self, statement: ast.stmt) -> bool:
        return self._derives_from(statement, lambda n: _SHUFFLES.fullmatch(syntax.called_name(n)))

    def leaves_own_trace(self, block: list[ast.stmt]) -> bool:
        """Whether the block may set an attribute of its trial, or write a file named after it."""

        def is_own(node: ast.AST) -> bool:
            match node:
                case ast.Call(ast.Attribute(_, "set_user_attr" | "current")):
                    return True
                case ast.Call(_, args) if any(TRIAL in self.marks_of(each) for each in args):
                    return True
            return isinstance(node, ast.expr) and _NUMBER in self.marks_of(node)

        calls = (n for each in block for n in ast.walk(each) if isinstance(n, ast.Call))
        return any(self._derives_from(call, is_own) for call in calls if not syntax.shows(call))

    def uses_locals(self, block: list[ast.stmt]) -> bool:
        names = (n for each in block for n in ast.walk(each) if isinstance(n, ast.Name))
        return any(self.is_local(name.id) for name in names)

    def keys_of(self, node: ast.expr) -> list[object]:
        """The keys that a dict is sure to have, as far as the source shows them."""
        match node:
            case ast.Dict(keys):
                return [key.value for key in keys if isinstance(key, ast.Constant)]
            case ast.Call(ast.Name("dict"), [], keywords):
                return [keyword.arg for keyword in keywords if keyword.arg]
            case ast.Attribute(trial, "params") if TRIAL in self.marks_of(trial):
                return syntax.suggested_before(self._node, node.lineno)
            case ast.Name(name) if self._stores[name] == len(self._values[name]) == 1:
                is_edited = any(
                    syntax.root_name(each) == name and not isinstance(each.ctx, ast.Store)
                    for each in syntax.written_in([self._node])
                    if isinstance(each, ast.Name | ast.Subscript)
                )
                return [] if is_edited else self.keys_of(self._values[name][0])
        return []

    def step_for(self, key: ast.expr) -> Step:
        if isinstance(key, ast.Constant) and key.value is not ...:
            return ITEM, key.value
        names = {node.id for node in ast.walk(key) if isinstance(node, ast.Name)}
        how = OWN if _NUMBER in self.marks_of(key) else ANY if names - self._loop_names else EVERY
        return how, syntax.text(key)

    def is_self_contained(self, branch: ast.If) -> bool:
        """Whether the rest of the trial goes the same way, whether or not the branch is taken."""
        inside = [node for statement in branch.body for node in ast.walk(statement)]
        if not syntax.only_prints(branch.orelse) or any(
            isinstance(n, syntax.EXITS) for n in inside
        ):
            return False
        written = set(map(syntax.root_name, syntax.written_in(branch.body)))
        own = {name for name in written if self.is_local(name) and not self.lookup(name)}
        outside = set(ast.walk(self._node)).difference(inside)
        return not any(
            isinstance(node, ast.Name) and node.id in own and type(node.ctx) is ast.Load
            for node in outside
        )
