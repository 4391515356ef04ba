"""Reads the user's functions in the order in which they run, and lists their accesses.

Whatever it does not understand counts as a read of all that it could touch. That can only make
trials conflict, so an unknown spelling costs speed, and never gives a wrong value.
"""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from gpusched._features.state.source import syntax
from gpusched._features.state.source.accesses import (
    ANY,
    Accesses,
    Context,
    Fill,
    Path,
    Record,
    Use,
)
from gpusched._features.state.source.expressions import NOTHING, ExpressionReader
from gpusched._features.state.source.scope import Paths, Scope
from gpusched._features.state.source.syntax import text
from gpusched._worker.objects.kinds import ATTRIBUTE, ITEM
from gpusched._worker.objects.snapshot import Snapshot
from gpusched._worker.objects.sources import Function, Sources

_MOST_STATEMENTS = 10_000  # about two seconds' work
Call = tuple[object, list[Paths]]  # what is called, and its arguments


def read_accesses(
    snapshot: Snapshot, sources: Sources, called: Sequence[Call], functions: Sequence[FunctionType]
) -> Accesses:
    """`functions` are those within reach, which libraries may call at any time."""
    first_file = functions[0].__code__.co_filename if functions else None

    def in_first_file(code: CodeType) -> Function | None:
        return sources.function_of(code) if code.co_filename == first_file else None

    # Without its source, all that a function names counts as read.
    for source_of in (sources.function_of, in_first_file):
        with suppress(Exception):
            reader = _read_all(_Reader(snapshot, source_of), called, functions)
            break
    else:
        reader = _read_all(_Reader(snapshot, lambda code: None), called, functions)
    return Accesses(snapshot, reader.found, reader.shuffles)


def _read_all(
    reader: "_Reader", called: Sequence[Call], functions: Sequence[FunctionType]
) -> "_Reader":
    for value, arguments in called:
        reader.assigned, reader.context = set(), Context(certain=())
        reader.call_value(Path(id(value)), arguments, {})
    for function in functions:
        if id(function) not in reader.visited:
            reader.assigned, reader.context = set(), Context()
            reader.enter(function, None, {})
    while reader.called_unseen:
        reader.assigned, reader.context = set(), Context()
        reader.enter(reader.called_unseen.pop(), None, {})
    return reader


class _Reader(ExpressionReader):
    def _block(self, block: list[ast.stmt]) -> None:
        before = self.context
        for index, statement in enumerate(block):
            self._statement(statement)
            if any(isinstance(node, ast.Return) for node in syntax.own_nodes(statement)):
                self.context = self.context._replace(certain=None)
            if isinstance(statement, ast.If) and syntax.ends_in_exit(statement.body):
                fill = self._fill_for(statement.test, block[index + 1 :], when=False)
                self.context = self.context._replace(fill=fill or self.context.fill)
        self.context = self.context._replace(fill=before.fill)

    def _statement(self, node: ast.stmt) -> None:
        self.statements += 1
        if self.statements > _MOST_STATEMENTS:
            raise OverflowError("the project is too large to be read")
        self._site = self._scope.function.__code__.co_filename, node.lineno
        if isinstance(node, ast.Assign | ast.Expr | ast.For) and self._scope.shuffles(node):
            self.shuffles.add(self._site)
        match node:
            case ast.Expr(ast.Call() as call):
                self._escape(self._call(call, is_statement=True))
            case ast.Assign(targets, value):
                self._assignment(targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assignment([target], value)
            case ast.AugAssign(target, op, value):
                self._read(value)
                is_sum = isinstance(op, ast.Add | ast.Sub | ast.BitOr)
                is_local = isinstance(target, ast.Name) and self._scope.is_local(target.id)
                self._note(
                    self._evaluate(target), Use.ADD if is_sum and not is_local else Use.MUTATE
                )
            case ast.Delete(targets):
                for each in targets:
                    if not (isinstance(each, ast.Name) and self._scope.is_local(each.id)):
                        self._note(self._evaluate(each), Use.MUTATE)
            case ast.Import() | ast.ImportFrom():
                self._scope.note_import(node)
            case ast.If():
                self._if(node)
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node)
            case ast.With(items, body):
                for item in items:
                    self._read(item.context_expr)
                    self._assign_all(item.optional_vars)
                self._block(body)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._nested(node)
            case ast.Try(body, handlers, orelse, finalbody):
                ends = [
                    self._branch(each) for each in ([*body, *orelse], *(h.body for h in handlers))
                ]
                self._branch(finalbody)
                self._join(ends)
            case _:
                self._unknown(node)
                if isinstance(node, ast.Return):
                    self._scope.at_returns.append(set(self.assigned))

    def _unknown(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self._branch([child])
            else:
                self._read(child) if isinstance(child, ast.expr) else self._unknown(child)

    def _branch(self, block: list[ast.stmt], **context: Any) -> set[Path] | None:
        """What is assigned at its end. None if it does not come to its end."""
        with self._uncertain(**context):
            self._block(block)
            end = self.assigned
        return None if syntax.ends_in_exit(block) else end

    def _join(self, ends: list[set[Path] | None]) -> None:
        if reached := [end for end in ends if end is not None]:
            self.assigned = set.intersection(*reached)

    def _loop(self, loop: ast.For | ast.AsyncFor | ast.While) -> None:
        self._read(loop.test if isinstance(loop, ast.While) else loop.iter)
        if not isinstance(loop, ast.While) and self._copies_items(loop):
            return
        aliases = None
        while aliases != (aliases := self._scope.count_aliases()):  # a later round sees new ones
            with self._uncertain():
                if not isinstance(loop, ast.While):
                    self._scope.note_loop(loop.target)
                    self._assign_all(loop.target)
                end = self._branch(loop.body)
        self._branch(loop.orelse)
        if not isinstance(loop, ast.While) and syntax.runs_at_least_once(loop):
            self._join([end])

    def _copies_items(self, loop: ast.For | ast.AsyncFor) -> bool:
        """Notes a loop that sets an item or attribute for each key of a dict with known keys."""
        if not (found := syntax.copied_items(loop)) or not (keys := self._scope.keys_of(found[0])):
            return False
        targets, statement = self._evaluate(found[1]), loop.body[0]
        value = statement.value  # type: ignore[attr-defined]
        self._read(value.args[2] if found[2] else value)
        self._note(self._step(targets, (ANY, text(statement))), Use.UPDATE)
        for key in keys:
            self._store(self._step(targets, (ATTRIBUTE if found[2] else ITEM, key)))
        return True

    def _if(self, node: ast.If) -> None:
        found = syntax.record_test(node.test, node.body)
        is_record = found and self._scope.is_self_contained(node)
        is_exact = bool(is_record) and self._scope.leaves_own_trace(node.body)
        if found and is_record and (record := self._record(*found[:2], is_exact)):
            self._read(*found[2])
            self._branch(node.body, record=record, certain=())
            self._branch(node.orelse)
            return
        self._read(node.test)
        fills = (self._fill_for(node.test, b, b is node.body) for b in (node.body, node.orelse))
        pairs = zip((node.body, node.orelse), fills, strict=True)
        self._join([self._branch(block, fill=fill or self.context.fill) for block, fill in pairs])

    def _record(
        self, variables: list[ast.expr], operator: str, is_exact: bool = False
    ) -> Record | None:
        if self.context.record or self.context.fill:
            return None
        if any(isinstance(v, ast.Name) and self._scope.is_local(v.id) for v in variables):
            return None
        paths = [*self._evaluate(variables[0])]
        if len(paths) != 1 or not paths[0].is_fixed:
            return None
        record = Record(paths[0], operator, is_exact)
        with self._uncertain(record=record):
            self._note(Scope.variables_in(map(self._evaluate, variables)), Use.COMPARE)
        return record

    def _fill_for(self, test: ast.expr, block: list[ast.stmt], when: bool) -> Fill | None:
        """If the block, which runs when the test has that result, fills what the test looks for."""
        if not (found := syntax.missing_test(test)) or found[1] != when:
            return None
        if self._scope.is_local(root := syntax.root_name(found[0])) and not self._scope.lookup(
            root
        ):
            return None
        name = text(found[0])
        if not any(
            re.match(rf"{re.escape(name)}($|[.\[])", text(w)) for w in syntax.written_in(block)
        ):
            return None
        values = (value for target, value in syntax.assigned_in(block) if text(target) == name)
        is_flag = any(text(value) == "True" for value in filter(None, values))
        is_set_up = is_flag and len([*syntax.written_in(block)]) == 1
        fill: Fill = self._scope.fill_at(test, is_set_up and not self._scope.uses_locals(block))
        return fill

    def _assignment(self, targets: list[ast.expr], whole: ast.expr) -> None:
        pairs = [pair for target in targets for pair in syntax.assignments(target, whole)]
        if any(value is None for _, value in pairs):
            self._read(whole)
        stores = []
        for target, value in pairs:
            is_local = isinstance(target, ast.Name) and self._scope.is_local(target.id)
            if value is None or is_local:
                stores.append((target, self._argument(value) if value else NOTHING))
            elif not self._combination(target, value):
                self._read(value)
                stores.append((target, NOTHING))
        for store in stores:
            self._assign(*store)

    def _combination(self, target: ast.expr, value: ast.expr) -> bool:
        """Notes an assignment that adds to its target, or keeps a record in it."""
        if (added := syntax.addition(target, value)) is not None:
            self._read(*added)
            self._note(self._evaluate(target), Use.JOIN)
        elif (found := syntax.extremum(target, value)) and (
            record := self._record([target], found[0])
        ):
            self._read(found[1])
            with self._uncertain(record=record, certain=()):
                self._store(frozenset([record.path]))
        elif isinstance(target, ast.Subscript) and (frame := syntax.appended_frame(target)):
            self._read(value)
            self._note(self._evaluate(frame), Use.ADD)
        else:
            return False
        return True

    def _assign_all(self, target: ast.expr | None) -> None:
        for each, _ in syntax.assignments(target, ast.Constant(None)) if target else ():
            self._assign(each, NOTHING)
