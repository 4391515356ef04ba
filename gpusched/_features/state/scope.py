"""What the names in one call of a function stand for."""

import ast
import importlib.util
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

from gpusched._features.state import syntax
from gpusched._features.state.accesses import ANY, EVERY, OWN, Fill, Path
from gpusched._worker.objects import kinds
from gpusched._worker.objects.kinds import ATTRIBUTE, ITEM, Step
from gpusched._worker.objects.snapshot import Snapshot

Paths = frozenset[Path]
_NUMBER = Path(0)  # among a value's paths: it holds the trial's number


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

    @staticmethod
    def paths_of(snapshot: Snapshot, value: object) -> Paths:
        return frozenset([Path(id(value))] if id(value) in snapshot.objects else [])

    @staticmethod
    def variables_in(values: Iterable[Paths]) -> Paths:
        return frozenset().union(*values) - {_NUMBER}

    def _scope_of(self, name: str) -> "Scope | None":
        return self if name in self._aliases else self._outer and self._outer._scope_of(name)

    def is_local(self, name: str) -> bool:
        return self._scope_of(name) is not None

    def lookup(self, name: str) -> Paths:
        if scope := self._scope_of(name):
            return scope._aliases[name] - {_NUMBER}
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
        names = {*self.function.__code__.co_freevars, *self._snapshot.words}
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

    def fill_at(self, test: ast.expr, sets_flag: bool) -> Fill:
        return self._fills.setdefault(test, Fill(sets_flag))

    def number_in(self, node: ast.expr) -> Paths:
        """A mark if no other trial can get the same value, as with `trial.number`."""
        match node:
            case ast.Attribute(ast.Name(name), "number") if "trial" in name.lower() or name == "t":
                holds = self.is_local(name) and "best" not in name.lower()
            case ast.Name(name) if scope := self._scope_of(name):
                holds = _NUMBER in scope._aliases[name] and scope._stores[name] == 1
            case ast.Tuple(parts) | ast.JoinedStr(parts) | ast.Call(ast.Name("str"), parts):
                holds = any(map(self.number_in, parts))
            case ast.FormattedValue(value):
                holds = bool(self.number_in(value))
            case _:
                holds = False
        return frozenset([_NUMBER] if holds else [])

    def step_for(self, key: ast.expr) -> Step:
        if isinstance(key, ast.Constant) and key.value is not ...:
            return ITEM, key.value
        names = {node.id for node in ast.walk(key) if isinstance(node, ast.Name)}
        how = OWN if self.number_in(key) else ANY if names - self._loop_names else EVERY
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
