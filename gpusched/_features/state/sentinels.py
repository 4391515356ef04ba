"""Makes an assignment show although it gives a place the value that it had already.

A place that trials only assign, and never read, holds a sentinel while the trial runs.
"""

import dis
import enum
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy

from gpusched._features.state import arrays
from gpusched._features.state.changes import Change, Op
from gpusched._features.state.source.accesses import (
    ASSIGNS,
    Accesses,
    Path,
    Relation,
    is_config,
    value_at,
)
from gpusched._worker.objects import kinds
from gpusched._worker.objects.kinds import ATTRIBUTE, ITEM, MISSING, Contents, Kind, Step
from gpusched._worker.objects.snapshot import Snapshot

_MOST_ITEMS = 1000  # of a dict or list
_MOST_BYTES = 2**27  # of an array


class Sentinel(enum.Enum):
    UNASSIGNED = enum.auto()


class Sentinels:
    def __init__(self, snapshot: Snapshot, accesses: Accesses, number: int) -> None:
        self.places: dict[tuple[int, Step | None], Any] = {}  # each with its value
        self.are_complete = True  # If not, the other places' changes are exclusive.
        self._snapshot = snapshot
        for owner, step in (place for path in accesses.uncertain for place in self._at(path)):
            matches = accesses.concerning(owner, step, number)
            old = _part(owner, step) if step else owner
            if old is MISSING or (step and any(each.access.is_certain for each in matches)):
                continue
            end = Relation.AT if step else Relation.BELOW
            is_unread = all(each.access.use in ASSIGNS and each.relation is end for each in matches)
            sets_cells = step or all(m.rest and m.rest[-1][0] != ATTRIBUTE for m in matches)
            if (
                is_unread
                and sets_cells
                and not (accesses.is_importable(owner) and self._imports_more)
            ):
                self.places[id(owner), step] = old
            else:
                self.are_complete = False

    @cached_property
    def _imports_more(self) -> bool:
        """Whether a trial may load a module, whose reads are not among the accesses."""
        steps = (step for each in self._snapshot.functions for step in dis.get_instructions(each))
        return any(s.opname == "IMPORT_NAME" and s.argval not in sys.modules for s in steps)

    def _at(self, path: Path) -> list[tuple[Any, Step | None]]:
        """The places that an assignment to the path may reach."""
        holders = (Path(path.root, path.steps[:count]) for count in range(len(path.steps)))
        owner: Any = MISSING
        for owner in (value_at(self._snapshot, each) for each in holders):
            if id(owner) in self._snapshot.arrays:  # The other steps lead to a view of it.
                break
        if id(owner) in self._snapshot.arrays:
            if self._can_fill(owner):
                return [(owner, None)]
        elif id(owner) in self._snapshot.contents and kinds.kind_of(owner) is Kind.PLAIN:
            if isinstance(owner, set):
                return []
            if path.is_fixed and value_at(self._snapshot, path) is not MISSING:
                return [(owner, path.steps[-1])]
            if path.is_fixed and not (is_config(owner) or kinds.is_of_library(type(owner))):
                return []
            if isinstance(owner, dict | list) and len(owner) <= _MOST_ITEMS:
                keys = owner if isinstance(owner, dict) else range(len(owner))
                return [(owner, (ITEM, key)) for key in keys]
        self.are_complete = False
        return []

    def _can_fill(self, array: Any) -> bool:
        """Whether it holds floats in memory that nothing else reads."""
        view = arrays.raw(array)
        if view is None or "float" not in str(array.dtype) or view.dtype.kind != "u":
            return False
        others = (arrays.raw(each) for each in self._snapshot.arrays.values() if each is not array)
        is_shared = any(numpy.may_share_memory(view, each) for each in others)
        is_own = view.flags.writeable and not is_shared and view not in arrays.SharedMemory()
        return bool(is_own and view.nbytes <= _MOST_BYTES)

    def put(self) -> None:
        for (key, step), old in self.places.items():
            if step:
                kinds.put(self._snapshot.objects[key], step, Sentinel.UNASSIGNED)
            else:
                view = arrays.raw(old)
                view[...] = _rare_nan(view)

    def take(self) -> Iterator[Change]:
        """Puts unassigned values back, and gives the assignments that no comparison would find."""
        for (key, step), old in self.places.items():
            owner = self._snapshot.objects[key]
            if step is None:
                if (cells := (view := arrays.raw(owner)) != _rare_nan(view)).any():
                    yield Change(Op.CELLS, owner, None, cells.ravel())
            elif (now := _part(owner, step)) is Sentinel.UNASSIGNED:
                kinds.put(owner, step, old)
            elif now is old:
                yield Change(Op.PUT, owner, step, old, old)


def _part(owner: Any, step: Step) -> Any:
    return kinds.part_at(Contents(owner, kinds.attributes_of(owner)), step)


def _rare_nan(view: Any) -> Any:
    """Bits that are a NaN in a float of any width, but not one that a computation gives."""
    return view.dtype.type(numpy.iinfo(view.dtype).max - 37)
