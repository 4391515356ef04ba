"""In the study's thread: shows callbacks their trial's changes, and logs those that they make."""

import bisect
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from gpusched._features.state import changes, environment, gpu_values
from gpusched._features.state.arrays import ArrayWatch
from gpusched._features.state.changes import Change, Op
from gpusched._features.state.deltas import CannotCarry, DeltaWriter
from gpusched._features.state.extension import Variables
from gpusched._features.state.log import Accepted, Delta, Form
from gpusched._features.state.replay import Replay
from gpusched._features.state.rules import Verdict
from gpusched._features.state.source.accesses import Path, Relation, Use, suspects, value_at
from gpusched._features.state.source.expressions import NOTHING
from gpusched._features.state.source.reader import read_accesses
from gpusched._features.state.source.scope import TRIAL
from gpusched._worker.objects import kinds
from gpusched._worker.objects.snapshot import words_in

_RESULTS = {"best_trial", "best_trials", "best_value", "best_params", "trials", "get_trials"}


class CallbackWatch:
    def __init__(self, variables: Variables, callbacks: Sequence[object]) -> None:
        self._snapshot, self._of_trials = variables.snapshot, variables.accesses
        known = len(self._snapshot.functions)
        for index, callback in enumerate(callbacks):
            self._snapshot.add_root(f"callback {index}", callback)
        functions = self._snapshot.functions[known:]
        calls = [(each, [NOTHING, frozenset([TRIAL])]) for each in callbacks]
        self.accesses = read_accesses(self._snapshot, variables.sources, calls, functions)
        self._words = {word for each in functions for word in words_in(each.__code__)}
        self._uses_environment = not self._words.isdisjoint(("environ", "getenv"))
        self.is_needed = bool(self.accesses.all) or self._uses_environment
        self.may_write = bool(self.accesses.writes) or self._uses_environment
        self._appenders: dict[int, list[int]] = {}  # for each list, the trial of each new item

    @property
    def need_order(self) -> bool:
        """Whether it is likely to matter in which order the trials are told."""
        own, trials = self.accesses, self._of_trials
        assigns = any(each.use is not Use.ADD and each.path.is_fixed for each in own.writes)
        clashes = [*suspects(own.writes, own.reads + trials.all), *suspects(trials.writes, own.all)]
        shares = self._uses_environment or self._words & {"set_user_attr", "user_attrs"}
        return bool(assigns or clashes or shares or (own.writes and self._words & _RESULTS))

    def may_see(self, delta: Delta, number: int) -> bool:
        if delta.label.startswith(environment.LABEL):
            return self._uses_environment
        if not self.accesses.all:
            return False
        try:
            address, step = pickle.loads(delta.place)
            owner = self._snapshot.find(address)
        except (LookupError, EOFError, ImportError):
            return True
        return bool(self.accesses.concerning(owner, step, number))

    @contextmanager
    def watching(self, number: int, replay: Replay, catch_up: bool) -> Iterator[list[Accepted]]:
        """Gives a list that has the callbacks' entries once the block has ended."""
        with gpu_values.loading_stand_ins(True):
            replay.catch_up(lambda entry, _: catch_up and entry.order <= number)
        self._snapshot.refresh(self._within_reach())
        watched, entries = self._within_reach(), list[Accepted]()
        arrays = [each for each in watched if id(each) in self._snapshot.arrays]
        before = dict(os.environ) if self._uses_environment else None
        with closing(ArrayWatch(arrays, may_fork=False)) as watch:
            try:
                yield entries
            finally:
                found = [*map(changes.of_array, watch.changes())]
                found += changes.changes_in(self._snapshot, watched)
                verdicts = [self._judge(each, number) for each in found if self._is_theirs(each)]
                verdicts += environment.changes_since(before) if before is not None else ()
                entries += self._log(verdicts, number, replay)

    def _within_reach(self) -> list[Any]:
        holders, ends = {}, []
        for root, steps in {access.path for access in self.accesses.all}:
            for count in range(len(steps) + 1):
                value = value_at(self._snapshot, Path(root, steps[:count]))
                if id(value) not in self._snapshot.contents:
                    break
                holders[id(value)] = value
                if not kinds.is_module(value) or not steps:
                    ends.append(value)
        return [*(holders | {id(each): each for each in self._snapshot.beneath(ends)}).values()]

    def _is_theirs(self, change: Change) -> bool:
        """Another thread, such as a notebook's, may have set other variables meanwhile."""
        is_named = not kinds.is_module(change.owner) or self.accesses.concerning(
            change.owner, change.step, 0
        )
        return bool(is_named) and self._snapshot.address_of(change.owner) is not None

    def _log(self, verdicts: list[Verdict], number: int, replay: Replay) -> Iterator[Accepted]:
        latest = max([number, *(entry.order for entry in replay.log.entries)]) if verdicts else 0
        appends = [v for v in verdicts if v.change.op is Op.EXTEND and v.form is Form.MERGED]
        others = [each for each in verdicts if all(each is not v for v in appends)]
        if number == latest:
            appends, others = [], verdicts
        for name, order, group in ("appends", number, appends), ("callbacks", latest, others):
            writer = DeltaWriter(self._snapshot, replay.log.folder, f"{number}-{name}")
            try:
                deltas = writer.write(group)
            except CannotCarry as obstacle:
                if any(each.is_read for each in group):
                    raise
                yield Accepted(number, None, order, (), unstored=str(obstacle))
                continue
            replay.note_made_here(deltas, writer.values)
            yield from [Accepted(number, None, order, tuple(deltas))] if deltas else []
        for verdict in verdicts:
            if verdict.change.op is Op.EXTEND and isinstance(verdict.change.owner, list):
                self._put_in_order(verdict.change, number)
        self._snapshot.refresh(each.change.owner for each in verdicts)

    def _judge(self, change: Change, number: int) -> Verdict:
        own = self.accesses.concerning(change.owner, change.step, number)
        site = next((each.access.site for each in own if each.access in self.accesses.writes), None)
        matches = self._of_trials.concerning(change.owner, change.step, number)
        harmless = Use.ADD if change.op is Op.EXTEND else Use.ASSIGN
        is_felt = any(
            each.access.use is not Use.SHOW
            and (each.access.use, each.relation) != (harmless, Relation.AT)
            for each in matches
        )
        is_shown = any(each.access.use is Use.SHOW for each in matches)
        return Verdict(
            change, Form.EXCLUSIVE if is_felt else Form.MERGED, is_felt or is_shown, site
        )

    def _put_in_order(self, change: Change, number: int) -> None:
        """Moves a callback's new items in front of those that it added for later trials."""
        items, count = change.owner, len(change.value)
        numbers = self._appenders.setdefault(id(items), [])
        place = bisect.bisect_right(numbers, number)
        if later := len(numbers) - place:
            items[-later - count :] = [*change.value, *items[-later - count : -count]]
        numbers[place:place] = [number] * count
