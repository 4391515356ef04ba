"""The places where the user's code mentions a variable, and which of them concern a change."""

import enum
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, MemberDescriptorType
from typing import Any, NamedTuple

from gpusched._worker.objects import kinds
from gpusched._worker.objects.kinds import ATTRIBUTE, ITEM, LINK, MISSING, Kind, Step
from gpusched._worker.objects.snapshot import Snapshot, is_scope

# The steps to an item whose key is computed. Each goes with the key's source text.
OWN = "own"  # it holds the trial's number
ANY = "any"  # it may differ from trial to trial
EVERY = "every"  # a slice or a loop's variable, which is the same in all trials

_CONFIG_CLASSES = r"omegaconf\.|ml_collections\."
_CONFIG_STORES = ("_content", "_val", "_fields")


class Path(NamedTuple):
    root: int  # the id of an object in the snapshot
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> "Path":
        return Path(self.root, (*self.steps, step))

    @property
    def is_fixed(self) -> bool:
        return all(how in (ATTRIBUTE, ITEM) for how, _ in self.steps)

    def starts_with(self, other: "Path") -> bool:
        return self.root == other.root and self.steps[: len(other.steps)] == other.steps

    def may_meet(self, other: "Path") -> bool:
        pairs = zip(self.steps, other.steps, strict=False)
        return self.root == other.root and all(
            a == b or {a[0], b[0]} & {ANY, EVERY} for a, b in pairs
        )


class Use(enum.Enum):
    READ = enum.auto()  # anything that is not understood, which may also write
    MUTATE = enum.auto()  # the same, but it is plain to see that it writes
    SHOW = enum.auto()  # it is only printed or logged
    ASSIGN = enum.auto()
    ADD = enum.auto()  # `append`, `+=` and the like
    JOIN = enum.auto()  # `x = x + more`, which adds by making a new object
    UPDATE = enum.auto()  # it assigns in a dict, and adds in a set or a Counter
    COMPARE = enum.auto()  # the test of a record


READS = (Use.READ, Use.MUTATE)
ASSIGNS = (Use.ASSIGN, Use.UPDATE)
WRITES = (Use.MUTATE, Use.ASSIGN, Use.ADD, Use.JOIN, Use.UPDATE)


class Record(NamedTuple):
    """A variable that is assigned as in `if x < best: best = x`."""

    path: Path
    operator: str  # its name in `operator`: a new value wins if it holds for (new, old)
    is_exact: bool = False  # its block leaves a trace that cannot be undone if another value wins


@dataclass(eq=False)
class Fill:
    """A block that runs only while a variable is missing, as in `if data is None:`."""

    is_set_up: bool  # it only makes calls and sets its flag, which each process may need
    has_outside_effect: bool = False


class Context(NamedTuple):
    # If the statement runs whenever its trial, or its record's block, gets that far: its
    # function and line, after those of the calls that lead there.
    certain: tuple[tuple[CodeType, int], ...] | None = None
    record: Record | None = None
    fill: Fill | None = None


class Access(NamedTuple):
    path: Path
    use: Use
    site: tuple[str, int]
    context: Context
    assigned: frozenset[Path] = frozenset()  # what the trial is sure to have assigned by then

    @property
    def is_certain(self) -> bool:
        """Whether it is known where it assigns, and in which trials."""
        is_whole = self.use is Use.UPDATE and self.context.record is not None
        is_single = self.use is Use.ASSIGN and self.path.is_fixed
        return self.context.certain is not None and (is_whole or is_single)


class Relation(enum.Enum):
    """Where a path ends, as seen from a place."""

    ABOVE = enum.auto()  # at an object that holds the place
    AT = enum.auto()
    BELOW = enum.auto()  # inside the place's value


class Match(NamedTuple):
    access: Access
    relation: Relation
    taken: tuple[Step, ...]  # the path's steps up to the place
    rest: tuple[Step, ...]

    @property
    def is_own(self) -> bool:
        return any(how == OWN for how, _ in self.taken)


Route = tuple[tuple[Any, Step], ...]


class Accesses:
    def __init__(
        self, snapshot: Snapshot, found: Iterable[Access], shuffles: set[tuple[str, int]]
    ) -> None:
        self.all, self.shuffles = [*found], shuffles
        self.reads = [each for each in self.all if each.use in READS]
        self.writes = [each for each in self.all if each.use in WRITES]
        self.uncertain = {
            each.path
            for each in self.writes
            if each.use in ASSIGNS
            and not (each.is_certain or each.context.fill or OWN in dict(each.path.steps))
        }
        """Where only some trials assign, or trials assign under a computed key."""
        self.mixed_records = _mixed_records(self.writes, self.reads)
        self._snapshot = snapshot
        self._by_start: dict[tuple[int, object], list[Access]] = defaultdict(list)
        for access in self.all:
            root, steps = access.path
            is_named = (
                steps and steps[0][0] == ATTRIBUTE and kinds.is_module(snapshot.objects[root])
            )
            self._by_start[root, steps[0] if is_named else None].append(access)

    def concerning(self, owner: Any, step: Step | None, number: int) -> list[Match]:
        """Those that may touch an object, or one item or attribute of it, in the given trial."""
        routes, matches = [*self._routes(owner, step)], []
        for root, route in routes:
            named = self._by_start.get((root, route[0][1]), ()) if route else ()
            for access in (*self._by_start.get((root, None), ()), *named):
                if (found := _follow(access.path.steps, route, number)) is None:
                    continue
                if access.use in WRITES or not _covers(access.assigned, routes, number):
                    steps = access.path.steps
                    matches.append(Match(access, found[0], steps[: found[1]], steps[found[1] :]))
        return matches

    def is_importable(self, owner: Any) -> bool:
        """Whether a module other than the script holds it."""
        roots = (self._snapshot.objects[root] for root, _ in self._routes(owner, None))
        return any(kinds.is_module(each) and each is not sys.modules["__main__"] for each in roots)

    def _routes(self, owner: Any, step: Step | None) -> Iterator[tuple[int, Route]]:
        """Each object that holds the place, directly or not, with a way down from it."""
        unread: deque[tuple[Any, Route]] = deque([(owner, ((owner, step),) if step else ())])
        seen = set()
        while unread:
            value, route = unread.popleft()
            yield id(value), tuple(each for each in route if not _is_transparent(*each))
            for holder, down in self._snapshot.holders(id(value)):
                is_circle = holder is value or any(holder is each for each, _ in route)
                if not (is_circle or is_scope(holder, down) or (id(holder), down) in seen):
                    seen.add((id(holder), down))
                    unread.append((holder, ((holder, down), *route)))


def _mixed_records(writes: list[Access], reads: list[Access]) -> set[Record]:
    """The records whose blocks set something that other code uses too."""
    users: dict[Path, set[Record | None]] = {a.path: set() for a in writes if a.context.record}
    for access in (each for each in writes + reads if each.path in users):
        users[access.path].add(access.context.record)
    return {record for each in users.values() if len(each) > 1 for record in each if record}


def _covers(assigned: Iterable[Path], routes: list[tuple[int, Route]], number: int) -> bool:
    ends = (
        (path, _follow(path.steps, route, number))
        for path in assigned
        if path.is_fixed  # A trial's own item is another trial's to read.
        for root, route in routes
        if root == path.root
    )
    return any(
        end and end[0] is not Relation.BELOW and end[1] == len(path.steps) for path, end in ends
    )


def _is_transparent(holder: Any, step: Step) -> bool:
    """Whether the source leaves the step out, as from an instance to its class."""
    if step[0] == LINK:
        return bool(step[1].startswith("class "))
    return step[1] in _CONFIG_STORES and kinds.derives_from(type(holder), _CONFIG_CLASSES)


def _follow(steps: tuple[Step, ...], route: Route, number: int) -> tuple[Relation, int] | None:
    """How a path ends on a route, and after how many steps. None if it leaves the route."""
    for count, (holder, (how, key)) in enumerate(route):
        if count == len(steps) or how == LINK:
            return Relation.ABOVE, count
        wanted = steps[count]
        is_by_name = isinstance(holder, dict) and isinstance(wanted[1], str) and wanted[1] in holder
        is_setattr = wanted[0] == ANY and how == ATTRIBUTE and wanted[1].startswith("setattr(")
        if not (is_by_name or is_setattr or is_stored(holder, wanted)):
            return Relation.ABOVE, count  # the object's own code takes over from here
        if wanted[0] == OWN and str(number) not in repr(key):
            return None
        if wanted[0] in (ATTRIBUTE, ITEM) and wanted[1] != key:
            return None
    return Relation.AT if len(steps) == len(route) else Relation.BELOW, len(route)


def is_stored(holder: Any, step: Step) -> bool:
    """Whether the step only fetches what the object stores under that name."""
    kind, (how, name) = type(holder), step
    if how != ATTRIBUTE:
        if isinstance(holder, list | tuple | deque) and isinstance(name, str) and how == ITEM:
            return False
        getter = getattr(kind, "__getitem__", None)
        is_built_in = any(
            getter is vars(each)["__getitem__"] for each in (dict, list, tuple, deque)
        )
        return is_built_in or kinds.kind_of(holder) is Kind.FRAME
    if kinds.is_module(holder) or kind is CellType:
        return True
    bases = (holder if isinstance(holder, type) else kind).__mro__
    member = next((vars(base)[name] for base in bases if name in vars(base)), MISSING)
    if hasattr(type(member), "__get__") and type(member) is not MemberDescriptorType:
        return False
    return not hasattr(kind, "__getattr__") or name in kinds.attributes_of(holder)


def is_config(holder: object) -> bool:
    return kinds.derives_from(type(holder), _CONFIG_CLASSES) or (
        isinstance(holder, dict) and type(holder).__setattr__ is not object.__setattr__
    )


def value_at(snapshot: Snapshot, path: Path, now: bool = False) -> Any:
    """What the path leads to in the snapshot, or at present. MISSING if that is not plain."""
    value = snapshot.objects[path.root]
    for step in path.steps:
        if step[0] not in (ATTRIBUTE, ITEM) or value is MISSING:
            return MISSING
        if now and is_config(value):
            value = getattr(value, str(step[1]), MISSING)
        elif kinds.kind_of(value) is not Kind.PLAIN or not is_stored(value, step):
            return MISSING
        elif now or id(value) not in snapshot.contents:
            value = kinds.part_at(kinds.Contents(value, kinds.attributes_of(value)), step)
        else:
            value = kinds.part_at(snapshot.contents[id(value)], step)
    return value


def suspects(writers: Iterable[Access], readers: Iterable[Access]) -> Iterator[Access]:
    """The writes that other trials are likely to read. This is a guess, and costs only time."""
    reads: dict[int, list[Access]] = defaultdict(list)
    for read in readers:
        if all(how != OWN for how, _ in read.path.steps):
            reads[read.path.root].append(read)
    for write in writers:
        if any(
            write.path.may_meet(read.path) and not any(map(write.path.starts_with, read.assigned))
            for read in reads[write.path.root]
        ):
            yield write
