"""Decides for each change whether it can be merged with those of overlapping trials.

What has changed is found by value. The accesses only prove that a change has one of the few forms
for which the order of trials does not matter, or can be restored. Any other change is exclusive.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from gpusched._features.state import changes
from gpusched._features.state.changes import Change, Op
from gpusched._features.state.log import Form
from gpusched._features.state.source.accesses import (
    ANY,
    ASSIGNS,
    OWN,
    READS,
    WRITES,
    Access,
    Accesses,
    Fill,
    Match,
    Path,
    Record,
    Relation,
    Use,
    is_config,
    value_at,
)
from gpusched._worker.objects.kinds import ATTRIBUTE, ITEM, MISSING
from gpusched._worker.objects.snapshot import Snapshot

Stack = list[tuple[CodeType, int]]


@dataclass
class Verdict:
    change: Change
    form: Form
    is_read: bool  # later trials need it
    site: tuple[str, int] | None
    record: Record | None = None
    fill: Fill | None = None
    label: str = ""  # if no variable leads to the place


class Judge:
    def __init__(
        self, snapshot: Snapshot, accesses: Accesses, number: int, marked: Container[object]
    ) -> None:
        """`marked` has the places at which any assignment shows, also one of the old value."""
        self._snapshot, self._accesses, self._number = snapshot, accesses, number
        self._marked = marked

    def verdicts(self, found: Iterable[Change], raised_at: Stack | None) -> list[Verdict]:
        """`raised_at` has the calls that an exception ended, the outermost first."""
        verdicts = [verdict for change in found for verdict in self._expand(change)]
        seen = {(id(each.change.owner), each.change.step) for each in verdicts}
        records = {each.record for each in verdicts}
        for change in self._unseen_assignments(records, raised_at):
            if (place := (id(change.owner), change.step)) not in seen:
                seen.add(place)
                verdict = self._judge(change)
                verdicts += [verdict] if verdict.form in (Form.MERGED, Form.RECORD) else []
        # A record that loses cannot just be dropped if its block has set other things too.
        for verdict in (each for each in verdicts if each.record in self._accesses.mixed_records):
            verdict.record = verdict.record and verdict.record._replace(is_exact=True)
        return verdicts

    def _unseen_assignments(self, records: set[Any], raised_at: Stack | None) -> Iterator[Change]:
        """An assignment of the value that was there already shows in no comparison."""
        for access in self._accesses.all:
            context, path = access.context, access.path
            if access.use not in ASSIGNS or context.certain is None:
                continue
            if context.record not in records if context.record else not _has_run(access, raised_at):
                continue
            owner = value_at(self._snapshot, Path(path.root, path.steps[:-1]), now=True)
            if id(owner) not in self._snapshot.contents:
                continue
            if access.use is Use.UPDATE and context.record and type(owner) is dict:
                yield from (Change(Op.PUT, owner, (ITEM, key), v, v) for key, v in owner.items())
            elif (value := value_at(self._snapshot, path, now=True)) is not MISSING:
                op = Op.SET if is_config(owner) else Op.PUT
                yield Change(op, owner, path.steps[-1], value, value)

    def _matches(self, change: Change) -> list[Match]:
        return self._accesses.concerning(change.owner, change.step, self._number)

    def _expand(self, change: Change) -> Iterator[Verdict]:
        """Takes a new container, as from a defaultdict, for an empty one that has been added to."""
        owner, value = change.owner, change.value
        is_new = change.op is Op.PUT and change.old is MISSING and isinstance(owner, dict)
        if is_new and change.step and isinstance(value, list | set | dict) and _starts_empty(owner):
            matches = [each for each in self._matches(change) if each.access.use is not Use.SHOW]
            only_added_to = all(
                each.access.use not in READS
                and each.relation is not Relation.ABOVE
                and (each.relation is Relation.BELOW or each.access.use is Use.ADD)
                for each in matches
            )
            if matches and only_added_to and value and id(value) not in self._snapshot.objects:
                self._snapshot.add_default(owner, change.step[1])
                for inner in [*changes.changes_in(self._snapshot, [value])]:
                    yield from self._expand(inner)
                return
        yield self._judge(change)

    def _judge(self, change: Change) -> Verdict:
        matches = self._matches(change)
        is_shown = any(each.access.use is Use.SHOW for each in matches)
        matches = [each for each in matches if each.access.use is not Use.SHOW]
        writes = [each for each in matches if each.access.use in WRITES]
        site = next((each.access.site for each in (*writes, *matches)), None)
        verdict = Verdict(change, Form.EXCLUSIVE, True, site)
        if change.op is Op.NATIVE or not matches:
            return verdict
        is_free = not any(each.access.context.record for each in matches)
        if is_free and all(each.is_own or _is_own_cell(change, each) for each in matches):
            return replace(verdict, form=Form.MERGED, is_read=is_shown)
        if any(each.access.use in READS for each in matches):
            return self._when_read(verdict, matches, writes)
        if (record := _record_of(matches)) and not self._may_hide(change, writes):
            is_compared = any(each.access.use is Use.COMPARE for each in matches)
            return Verdict(change, Form.RECORD, is_shown or is_compared, site, record)
        if any(each.access.context.record or each.relation is Relation.ABOVE for each in matches):
            return verdict
        if all(_adds(change, each) for each in matches):
            added = _as_addition(change)
            return Verdict(added, Form.MERGED, is_shown, site) if added else verdict
        end = Relation.AT if change.step else Relation.BELOW
        is_assigned = all(each.access.use in ASSIGNS and each.relation is end for each in matches)
        if not is_assigned or self._may_hide(change, matches):
            return verdict
        is_certain = change.step and any(each.access.is_certain for each in matches)
        form = Form.MERGED if is_certain else Form.CONDITIONAL  # The last trial's value stays.
        return replace(verdict, form=form, is_read=is_shown)

    def _may_hide(self, change: Change, writes: list[Match]) -> bool:
        """Whether another trial could have assigned the old value there, which is no change."""
        if (id(change.owner), change.step) in self._marked:
            return False
        if change.step is None:
            return not _adds_rows(change)
        return change.old is not MISSING and not any(each.access.is_certain for each in writes)

    def _when_read(self, verdict: Verdict, matches: list[Match], writes: list[Match]) -> Verdict:
        change = verdict.change
        is_whole = all(
            each.relation is Relation.AT or (each.rest[-1:] and each.rest[-1][1] in (":", "..."))
            for each in writes
        )
        is_edited = any(each.access.use is Use.MUTATE and not each.rest for each in writes)
        sites = [each.access.site in self._accesses.shuffles for each in writes or matches]
        is_random = all(sites) if writes else any(sites)
        if is_random and is_whole and not is_edited and changes.reorders(change):
            whole = change if change.op is Op.PUT else changes.whole(change.owner)
            return replace(verdict, change=whole, form=Form.MERGED)
        fills = [each.access.context.fill for each in writes]
        if not (fills and all(fills) and all(each.access.use is not Use.MUTATE for each in writes)):
            return verdict
        keys = {each.taken[-1:] for each in writes}
        is_cache = all(each.taken[-1:] in keys and each.taken[-1][0] == ANY for each in matches)
        is_new_key = change.op is Op.PUT and change.old is MISSING
        form = Form.CACHED if is_new_key and is_cache else Form.FILLED
        return replace(verdict, form=form, fill=fills[0])


def _has_run(access: Access, raised_at: Stack | None) -> bool:
    if raised_at is None:
        return True
    reached = dict(raised_at[::-1])
    for code, line in access.context.certain or ():
        if reached.get(code) != line:
            return line < reached.get(code, 0)
    return False


def _starts_empty(owner: dict[Any, Any]) -> bool:
    """Whether a missing item of the dict counts as zero, or as an empty container."""
    if isinstance(owner, defaultdict) and owner.default_factory:
        first = owner.default_factory()
        return isinstance(first, int | float | list | set | dict) and not first
    return type(owner) is Counter or not hasattr(owner, "__missing__")


def _is_own_cell(change: Change, match: Match) -> bool:
    """Whether the trial's number picks the cells of an array or the rows of a frame."""
    keys = [how for how, _ in match.rest if how != ATTRIBUTE]
    return change.op in (Op.CELLS, Op.ROWS) and OWN in keys


def _record_of(matches: list[Match]) -> Record | None:
    records = {each.access.context.record for each in matches}
    is_plain = all(
        each.relation is Relation.AT
        or (each.relation, each.access.use) == (Relation.BELOW, Use.COMPARE)
        for each in matches
    )
    return records.pop() if len(records) == 1 and is_plain else None


def _adds(change: Change, match: Match) -> bool:
    if match.access.use is Use.UPDATE:
        return isinstance(change.owner, set | Counter)
    # A list is either extended or made anew. With both, items could go to one that is given up.
    is_container = change.op is Op.PUT and isinstance(change.value, list | set)
    uses = [Use.JOIN] if is_container else [Use.ADD, Use.JOIN] if change.step else [Use.ADD]
    return match.access.use in uses and match.relation is Relation.AT


def _as_addition(change: Change) -> Change | None:
    if change.op is Op.EXTEND:
        return change if getattr(change.owner, "maxlen", None) is None else None
    if _adds_rows(change):
        return replace(change, op=Op.NEW_ROWS)
    if change.op is not Op.PUT or change.value is MISSING:
        return None
    if change.old is MISSING:
        is_key = isinstance(change.owner, dict) and _starts_empty(change.owner)
        amount = change.value if is_key else None
    else:
        amount = changes.growth(change.old, change.value)
    return None if amount is None else Change(Op.ADD, change.owner, change.step, amount)


def _adds_rows(change: Change) -> bool:
    return change.op is Op.ROWS and not any(label in change.old.index for label, _ in change.value)
