"""What has changed since a snapshot, found by value, and how to make the same change elsewhere."""

import enum
import numbers
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import filterfalse
from operator import is_
from typing import Any

import numpy

from gpusched._features.state import arrays, gpu_values
from gpusched._worker.objects import frames, kinds
from gpusched._worker.objects.kinds import ATTRIBUTE, ITEM, MISSING, Contents, Kind, Step
from gpusched._worker.objects.snapshot import Snapshot, contents_of


class Op(enum.Enum):
    PUT = enum.auto()  # sets or removes an item or attribute
    SET = enum.auto()  # sets one through the object's own code, as a library's config needs
    ADD = enum.auto()  # adds to an item or attribute
    EXTEND = enum.auto()  # adds items to a list, deque or set
    CELLS = enum.auto()  # sets some cells of an array
    ROWS = enum.auto()  # sets cells of a frame by their labels
    NEW_ROWS = enum.auto()  # adds rows at the end of a frame
    REPLACE = enum.auto()  # gives the object other items altogether
    SEEK = enum.auto()  # moves to another position in a file
    NATIVE = enum.auto()  # it cannot be made elsewhere


@dataclass
class Change:
    op: Op
    owner: Any
    step: Step | None = None
    value: Any = None
    old: Any = MISSING  # it stays in the process that found the change


def changes_in(snapshot: Snapshot, values: Iterable[Any]) -> Iterator[Change]:
    """Apart from those to the numbers of arrays."""
    for value in values:
        before = snapshot.contents[id(value)]
        if type(value) is tuple or (type(value) in (dict, list) and _same(before.items, value)):
            continue
        kind = kinds.kind_of(value)
        if kind is Kind.BOOKKEEPING and not kinds.attributes_set_by_user(type(value)):
            continue
        if kind is Kind.FRAME:
            yield from _in_frame(value, before.items) if before.items.differs(value) else ()
            continue
        now = contents_of(value, kind)
        if kind is Kind.NATIVE:
            yield from [Change(Op.NATIVE, value)] if now.items != before.items else ()
        elif now.items is not None and not _same(before.items, now.items):
            yield from _in_items(value, before.items, now.items)
        if not _same(before.attributes, now.attributes):
            puts = _puts(value, ATTRIBUTE, before.attributes, now.attributes)
            yield from filterfalse(_is_of_process, puts)


def _is_of_process(change: Change) -> bool:
    """Whether an import has bound a module, or a library has attached, say, its `Trainer`."""
    owner, name = type(change.owner), change.step and change.step[1]
    is_attached = kinds.kind_of(change.value) is Kind.BOOKKEEPING and kinds.is_of_library(owner)
    return kinds.is_module(change.value) or (
        is_attached and name not in kinds.attributes_set_by_user(owner)
    )


def _same(old: Any, new: Any) -> bool:
    if len(old) != len(new) or isinstance(old, frozenset):
        return isinstance(old, frozenset) and old == new
    same_values = not isinstance(old, dict) or all(map(is_, old.values(), new.values()))
    return same_values and all(map(is_, old, new))


def _puts(owner: Any, how: str, old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[Change]:
    for key in [*(key for key in old if key not in new), *new]:
        if (before := old.get(key, MISSING)) is not (now := new.get(key, MISSING)):
            yield Change(Op.PUT, owner, (how, key), now, before)


def _in_items(owner: Any, old: Any, new: Any) -> Iterable[Change]:
    if isinstance(old, dict):
        kept = [key for key in old if key in new]
        if [*new][: len(kept)] == kept:
            return _puts(owner, ITEM, old, new)
    elif (more := growth(old, new)) is not None:
        return [Change(Op.EXTEND, owner, None, more)]
    elif isinstance(old, tuple) and len(old) == len(new) and not isinstance(owner, deque):
        puts = [*_puts(owner, ITEM, dict(enumerate(old)), dict(enumerate(new)))]
        if not is_reordering([put.old for put in puts], [put.value for put in puts]):
            return puts
    return [Change(Op.REPLACE, owner, None, new, old)]


def _in_frame(frame: Any, before: frames.FrameCopy) -> Iterable[Change]:
    if not before.is_exact:
        return [Change(Op.REPLACE, frame, None, frame.copy())]
    if columns := frames.replaced_columns(before.frame, frame):
        return [Change(Op.SET, frame, (ITEM, name), column) for name, column in columns.items()]
    rows = frames.changed_cells(before.frame, frame)
    op, value = (Op.ROWS, rows) if rows else (Op.REPLACE, frame.copy())
    return [Change(op, frame, None, value, before.frame)]


def of_array(found: arrays.ArrayChange) -> Change:
    array = found.array
    if found.cells is None:
        return whole(array)
    return Change(Op.CELLS, array, None, found.cells, found.old_values)


def whole(owner: Any) -> Change:
    """The change that gives an object its present items."""
    kind = kinds.kind_of(owner)
    if kind is Kind.TENSOR:
        value = owner.detach() if arrays.is_array(owner) else gpu_values.on_host(owner)
    elif kind is Kind.ARRAY:
        value = numpy.asarray(owner).view()
    else:
        value = owner.copy() if kind is Kind.FRAME else kinds.items_of(owner)
    return Change(Op.REPLACE, owner, None, value)


def growth(old: Any, new: Any) -> Any:
    """What has been added to one value to give the other. None if it is no addition."""
    is_number = isinstance(old, numbers.Number) and not isinstance(old, bool)
    if is_number and (old == 0 or isinstance(new, numbers.Number)):
        return new if old == 0 else new - old if old - old == 0 else None
    if type(old) is not type(new):
        return None
    if type(old) in (str, bytes):
        return new[len(old) :] if new.startswith(old) else None
    if type(old) in (list, tuple):
        return new[len(old) :] if _same(old, new[: len(old)]) else None
    return new - old if type(old) in (set, frozenset) and new >= old else None


def is_reordering(old: Any, new: Any) -> bool:
    """Whether the two have the same items or rows."""
    if type(old) is not type(new):
        return False
    if isinstance(old, list | tuple):
        return Counter(map(_identity, old)) == Counter(map(_identity, new))
    if kinds.kind_of(old) is Kind.FRAME:
        try:
            return arrays.same_rows(frames.row_hashes(old), frames.row_hashes(new))
        except TypeError:  # the cells cannot be hashed
            return False
    views = [arrays.raw(each) for each in (old, new) if arrays.is_array(each)]
    return bool(views) and not any(view is None for view in views) and arrays.same_rows(*views)


def _identity(item: object) -> object:
    return (type(item), item) if type(item) in kinds.ATOMS else id(item)


def reorders(change: Change) -> bool:
    if change.op is Op.CELLS:
        old = (view := arrays.raw(change.owner)).copy()
        old.reshape(-1)[change.value] = change.old
        return arrays.same_rows(old, view)
    return is_reordering(change.old, change.owner if change.op is Op.ROWS else change.value)


def for_sending(change: Change) -> Change:
    """Leaves out the old value, and gives changed cells their new ones."""
    if change.op is not Op.CELLS:
        return Change(change.op, change.owner, change.step, change.value)
    cells = numpy.flatnonzero(change.value)
    return Change(Op.CELLS, change.owner, None, (cells, arrays.raw(change.owner).flat[cells]))


def sent_values(lists: list[list[Change]]) -> tuple[Any, ...]:
    """The objects that these changes give to variables, as opposed to copy from."""
    return tuple(
        change.value
        for each in lists
        for change in each
        if change.op is not Op.CELLS and (change.step or kinds.kind_of(change.owner) is Kind.PLAIN)
    )


def apply(change: Change) -> None:
    owner, step, value = change.owner, change.step, change.value
    match change.op:
        case Op.PUT if step:
            kinds.put(owner, step, value)
        case Op.SEEK:
            owner.seek(value)
        case Op.SET if step and value is MISSING:
            owner.pop(step[1], None)
        case Op.SET if step:
            owner.__setitem__(step[1], value) if step[0] == ITEM else setattr(owner, step[1], value)
        case Op.ADD if step:
            old = kinds.part_at(Contents(owner, kinds.attributes_of(owner)), step)
            is_set = isinstance(old, set | frozenset)
            kinds.put(
                owner, step, value if old is MISSING else old | value if is_set else old + value
            )
        case Op.EXTEND:
            _base_of(owner).update(owner, value) if isinstance(owner, set) else owner.extend(value)
        case Op.CELLS:
            arrays.raw(owner).flat[value[0]] = value[1]
        case Op.ROWS | Op.NEW_ROWS:
            for label, row in value:
                frames.set_cells(owner, label if change.op is Op.ROWS else len(owner), row)
        case Op.REPLACE:
            _replace(owner, value)


def _base_of(container: Any) -> Any:
    """The built-in class, whose methods a subclass cannot have changed."""
    return next(kind for kind in type(container).__mro__ if kind.__module__ in _BUILT_IN)


_BUILT_IN = ("builtins", "collections")


def _replace(owner: Any, value: Any) -> None:
    kind = kinds.kind_of(owner)
    if kind is Kind.FRAME:
        owner._update_inplace(value)
    elif kind is Kind.TENSOR:
        gpu_values.overwrite(owner, value)
    elif kind is Kind.ARRAY:
        owner.resize(value.shape, refcheck=False)
        numpy.asarray(owner)[...] = value
    elif isinstance(owner, dict | numpy.ndarray):
        _base_of(owner).clear(owner) if isinstance(owner, dict) else None
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            kinds.put(owner, (ITEM, key), item)
    else:
        _base_of(owner).clear(owner)
        apply(Change(Op.EXTEND, owner, None, value))
