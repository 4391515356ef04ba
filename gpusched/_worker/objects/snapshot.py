"""All objects that the user's code can reach, each with what it held at one moment.

An object is known in other processes by its address: a root, and the steps that led from there to
the object when the snapshot was taken.
"""

import copy
import importlib
import os
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import filterfalse, islice
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from gpusched._worker.modules import is_own
from gpusched._worker.objects import frames, kinds
from gpusched._worker.objects.kinds import ATOMS, ATTRIBUTE, ITEM, LINK, Contents, Kind, Step

Address = tuple[Step, ...]
MODULE, ROOT = "module", "root"  # the first step of an address
_POSITION = "position"  # of a dict's value, where its key is no plain value
_DEFAULT = "default"  # an item that is made when it is first used, as in a defaultdict
ANY_VARIABLE = frozenset({"globals", "eval", "exec", "vars", "__dict__"})
_OF_IPYTHON = re.compile(r"_i*\d*|_+|_[iod]h|In|Out|exit|quit|get_ipython|open")


class Snapshot:
    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.contents: dict[int, Contents] = {}
        self.arrays: dict[int, Any] = {}  # and tensors, whose numbers are watched apart
        self.functions: list[FunctionType] = []  # the user's
        self.words: set[str] = set()  # the names that those functions mention
        self._roots: dict[Step, Any] = {}
        self._root_of: dict[int, Step] = {}
        self._members: dict[object, list[int]] = {}  # the objects that each root has brought
        self._parent: dict[int, int] = {}  # through which each was found
        self._other_parents: dict[int, set[int]] = defaultdict(set)
        self._first_contents: dict[int, Contents] = {}  # of those that have been refreshed
        self._steps: dict[tuple[int, bool], dict[int, list[Step]]] = {}
        self._unnamed: dict[str, list[tuple[object, int]]] = defaultdict(list)
        self._queue: deque[Any] = deque()
        self._modules: dict[str, list[str]] | None = None

    # ---- taking it ----

    @classmethod
    def of(cls, objective: object, study: object) -> "Snapshot":
        snapshot = cls()
        snapshot.add_root("environment", os.environ)
        snapshot.add_root("study", study)
        snapshot.add_root("objective", objective)
        return snapshot

    def add_root(self, name: object, value: object) -> None:
        self._roots[ROOT, name] = value
        if id(value) not in self.objects:
            self._root_of[id(value)] = ROOT, name
            known = len(self.objects)
            self._reach(value, None)
            self._walk()
            self._members[name] = [*islice(reversed(self.objects), len(self.objects) - known)]

    def remove_root(self, name: object) -> None:
        """Lets go of values that trials have sent, and that nothing refers to any more."""
        del self._roots[ROOT, name]
        tables = self.objects, self.contents, self.arrays, self._first_contents, self._root_of
        for key in self._members.pop(name, ()):
            value = self.objects[key]
            if not (kinds.is_module(value) or (callable(value) and hasattr(value, "__qualname__"))):
                for table in (*tables, self._parent, self._other_parents):
                    table.pop(key, None)
                self._steps.pop((key, False), None)
                self._steps.pop((key, True), None)

    def add_module(self, module: ModuleType) -> None:
        """Takes in all its variables, named or not."""
        self._reach(module, None)
        self._mention(kinds.attributes_of(module))
        self._walk()

    def refresh(self, owners: Iterable[Any]) -> None:
        """Takes the present contents of these objects. Addresses stay as they were."""
        for owner in owners:
            if id(owner) in self.contents:
                self._first_contents.setdefault(id(owner), self.contents[id(owner)])
                self._steps.pop((id(owner), False), None)
                self._queue.append(owner)
        self._walk()

    def add_default(self, owner: dict[Any, Any], key: object) -> None:
        """Treats a new item of a dict as one that was there before, and empty."""
        value, before = owner[key], self.contents[id(owner)]
        self._first_contents.setdefault(id(owner), before)
        self.contents[id(owner)] = before._replace(items=before.items | {key: value})
        self._steps.pop((id(owner), False), None)
        self.objects[id(value)], self._parent[id(value)] = value, id(owner)
        self.contents[id(value)] = Contents(kinds.items_of(_emptied(value)), {})

    def _reach(self, value: object, parent: int | None) -> None:
        if (key := id(value)) in self.objects:
            if parent is not None and self._parent.get(key) != parent:
                self._other_parents[key].add(parent)
        elif not (kinds.is_plain_key(value) or _is_constant(value)):
            self.objects[key] = value
            if parent is not None:
                self._parent[key] = parent
            self._queue.append(value)

    def _walk(self) -> None:
        keys: list[Any] = []
        while self._queue:
            value = self._queue.popleft()
            key, kind = id(value), kinds.kind_of(value)
            is_new = key not in self.contents
            contents = self.contents[key] = contents_of(value, kind)
            if is_new and kind in (Kind.ARRAY, Kind.TENSOR):
                self.arrays[key] = value
            if is_new and kinds.is_users_function(value):
                self.functions.append(value)
                self._mention(words_in(value.__code__))
            for part in _items_in(contents, kind):
                self._reach(part, key)
            if type(value) not in (dict, list, tuple):
                self._reach_attributes(value, contents.attributes)
                for _, part in _links(value, kind):
                    self._reach(part, key)
            keys += _keys_in(contents, kind)
            if not self._queue:  # Last, since an object that is only a key gets no address.
                while keys:
                    self._reach(keys.pop(), None)

    def _reach_attributes(self, owner: Any, attributes: dict[str, Any]) -> None:
        """Of a module or a class, only what the code names counts as reached."""
        if kinds.is_module(owner):
            is_main = vars(owner).get("__name__") == "__main__"
            wildcards = ANY_VARIABLE if is_main else ANY_VARIABLE | {"getattr"}
        elif isinstance(owner, type) and all(map(kinds.is_users, owner.__mro__[:-1])):
            wildcards = frozenset({"getattr"})
        else:
            wildcards = None
        for name, part in attributes.items():
            if type(part) in ATOMS:
                continue
            words = [name] if _OF_IPYTHON.fullmatch(name) else [name, *(wildcards or ())]
            if wildcards is None or name[:2] == "__" or not self.words.isdisjoint(words):
                self._reach(part, id(owner))
            else:
                for word in words:
                    self._unnamed[word].append((part, id(owner)))

    def _mention(self, words: Iterable[str]) -> None:
        if self._modules is None:
            self._modules = defaultdict(list)
            for name in [*sys.modules]:
                self._modules[name.rpartition(".")[2]].append(name)
        for word in sorted(set(words) - self.words):
            self.words.add(word)
            for part, parent in self._unnamed.pop(word, ()):
                self._reach(part, parent)
            for name in filter(is_own, self._modules.get(word.rpartition(".")[2], ())):
                self._reach(sys.modules[name], None)  # the function may import it

    # ---- from an object to its holders ----

    def holders(self, key: int) -> Iterator[tuple[Any, Step]]:
        """The objects that hold this one, each with the step to it."""
        first = [self._parent[key]] if key in self._parent else []
        for parent in filter(
            self.contents.__contains__, [*first, *self._other_parents.get(key, ())]
        ):
            for step in self._steps_from(parent, at_first=False).get(key, ()):
                yield self.objects[parent], step

    def _steps_from(self, parent: int, at_first: bool) -> dict[int, list[Step]]:
        at_first = at_first and parent in self._first_contents
        if (parent, at_first) not in self._steps:
            contents = (self._first_contents if at_first else self.contents)[parent]
            steps = self._steps[parent, at_first] = defaultdict(list)
            for step, part in parts_of(self.objects[parent], contents):
                steps[id(part)].append(step)
        return self._steps[parent, at_first]

    def address_of(self, value: object) -> Address | None:
        """None for an object that is new since the snapshot."""
        key = id(value)
        if key not in self.objects:
            return None
        if issubclass(type(value), ModuleType):
            return ((MODULE, "__main__" if value is sys.modules["__main__"] else _name(value)),)
        if key in self._root_of:
            return (self._root_of[key],)
        parent = self._parent.get(key, 0)
        if (above := self.address_of(self.objects.get(parent))) is None:
            return None
        if steps := self._steps_from(parent, at_first=True).get(key):
            how, name = steps[0]
            if how == ITEM and not kinds.is_plain_key(name):
                first = self._first_contents.get(parent) or self.contents[parent]
                how, name = _POSITION, [*map(id, first.items.values())].index(key)
            return (*above, (how, name))
        steps = self._steps_from(parent, at_first=False).get(key)
        if (
            steps
            and isinstance(self.objects[parent], dict)
            and isinstance(value, list | set | dict)
        ):
            return (*above, (_DEFAULT, (steps[0][1], _emptied(value))))
        return None

    def find(self, address: Address) -> Any:
        """The object that has this address here. Raises LookupError if there is none."""
        (how, name), *steps = address
        value = loaded_module(name) if how == MODULE else self._roots[how, name]
        if how == MODULE and id(value) not in self.objects:
            self.add_module(value)
        for how, name in steps:
            key, kind = id(value), kinds.kind_of(value)
            held = (
                self._first_contents.get(key) or self.contents.get(key) or contents_of(value, kind)
            )
            if how == _DEFAULT:
                part = value.setdefault(name[0], copy.copy(name[1]))
                self.refresh([value] if id(part) not in self.objects else [])
            elif how == _POSITION:
                part = [*held.items.values()][name]
            elif how == LINK:
                part = dict(_links(value, kind))[name]
            elif (part := kinds.part_at(held, (how, name))) is kinds.MISSING:
                raise LookupError(f"there is no {name!r}")
            value = part
        return value

    def beneath(self, values: Iterable[Any]) -> list[Any]:
        """These objects, and all that they hold. Code is not entered."""
        found, unread = dict[int, Any](), [*values]
        while unread:
            value = unread.pop()
            if id(value) in self.contents and id(value) not in found:
                found[id(value)] = value
                parts = parts_of(value, self.contents[id(value)])
                unread += (part for step, part in parts if not is_scope(value, step))
        return [*found.values()]

    def label_of(self, owner: Any, step: Step | None) -> str:
        """The variable that holds the place, as its user would write it."""
        path: list[tuple[Any, Step]] = [(owner, step)] if step else []
        seen = {id(owner)}
        while not (kinds.is_module(owner) or isinstance(owner, type)):
            holders = [each for each in self.holders(id(owner)) if id(each[0]) not in seen]
            # The values that a trial has sent are a root, but no variable.
            holders.sort(key=lambda each: self.is_sent(each[0]))
            if not holders:
                break
            path.insert(0, holders[0])
            seen.add(id(owner := holders[0][0]))
            if type(owner) is FunctionType and path[0][1][0] == LINK:
                break
        return _label(owner, path)

    def is_sent(self, holder: object) -> bool:
        """Whether it is the root of the values that a trial has sent."""
        return id(holder) in self._root_of and type(holder) is tuple

    def replace(self, old: object, new: object) -> bool:
        """Puts another object wherever this one is held. False if some holder cannot take it."""
        is_whole = True
        for holder, step in [*self.holders(id(old))]:
            if isinstance(holder, tuple) and not self.is_sent(holder):
                items = [new if item is old else item for item in holder]
                is_whole &= self.replace(holder, tuple.__new__(type(holder), items))
            elif step[0] == LINK:
                is_whole = False
            elif not isinstance(holder, tuple):
                kinds.put(holder, step, new)
        return is_whole


def loaded_module(name: str) -> Any:
    """Imports it only if need be: an import waits for a thread that is still in the module."""
    return sys.modules.get(name) or importlib.import_module(name)


def contents_of(value: Any, kind: Kind) -> Contents:
    if kind is Kind.PLAIN:
        return Contents(kinds.items_of(value), kinds.attributes_of(value))
    if kind is Kind.FRAME:
        return Contents(frames.FrameCopy(value), {})
    if kind is Kind.NATIVE:
        fingerprint = kinds.fingerprint(value)
        return Contents(fingerprint, kinds.attributes_of(value) if fingerprint is None else {})
    if kind is Kind.BOOKKEEPING and not kinds.is_keras_object(type(value)):
        names = kinds.attributes_set_by_user(type(value))
        return Contents(None, {n: v for n, v in kinds.attributes_of(value).items() if n in names})
    if kind is Kind.TENSOR and hasattr(value, "requires_grad") and value.is_leaf:
        return Contents(None, {"requires_grad": value.requires_grad, "grad": value.grad})
    return Contents(None, kinds.attributes_of(value) if kind is Kind.ARRAY else {})


def parts_of(value: Any, contents: Contents) -> Iterator[tuple[Step, Any]]:
    """All that an object holds, apart from atoms."""
    kind, items = kinds.kind_of(value), contents.items
    if kind is Kind.PLAIN and isinstance(items, dict | tuple):
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        yield from (((ITEM, key), part) for key, part in pairs if type(part) not in ATOMS)
    yield from (((ATTRIBUTE, name), part) for name, part in contents.attributes.items())
    yield from (((LINK, name), part) for name, part in _links(value, kind))


def is_scope(holder: object, step: Step) -> bool:
    """Whether the step leads from the user's function to its globals or closure."""
    return step[0] == LINK and kinds.is_users_function(holder)


def _links(value: Any, kind: Kind) -> Iterator[tuple[str, object]]:
    return frames.objects_in(value) if kind is Kind.FRAME else kinds.links_of(value, kind)


def _items_in(contents: Contents, kind: Kind) -> Iterable[Any]:
    if kind is not Kind.PLAIN or not isinstance(items := contents.items, dict | tuple):
        return ()
    values = items.values() if isinstance(items, dict) else items
    return (
        () if ATOMS.issuperset(map(type, values)) else (v for v in values if type(v) not in ATOMS)
    )


def _keys_in(contents: Contents, kind: Kind) -> Iterable[Any]:
    """A dict's keys, or a set's members, that may be able to change."""
    if kind is not Kind.PLAIN or not isinstance(items := contents.items, dict | frozenset):
        return ()
    return () if ATOMS.issuperset(map(type, items)) else filterfalse(kinds.is_plain_key, items)


def _is_constant(value: object) -> bool:
    is_of_process = value is sys.modules or value is sys.path or value is sys.argv
    return is_of_process or kinds.kind_of(value) is Kind.CONSTANT


def _emptied(container: Any) -> Any:
    empty = copy.copy(container)
    empty.clear()
    return empty


def _name(module: object) -> str:
    return str(vars(module).get("__name__"))


def words_in(code: CodeType) -> Iterator[str]:
    """Every global, attribute and imported name that the code mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from words_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as for getattr
            yield constant


def _label(start: Any, path: list[tuple[Any, Step]]) -> str:
    """Follows attributes of the user's own objects, and ends at a container or a library's."""
    if kinds.is_module(start):
        names = [] if _name(start) == "__main__" else [_name(start)]
    else:
        names = [start.__name__] if isinstance(start, type) else []
    for holder, (how, name) in path:
        is_own_object = (
            kinds.is_module(holder) or isinstance(holder, type) or type(holder) is CellType
        )
        is_namespace = type(holder).__name__.endswith("Namespace") or kinds.is_users(type(holder))
        if names and not (is_own_object or (is_namespace and how == ATTRIBUTE)):
            break
        if how == ITEM or name in ("args", "defaults", "keywords"):
            names += [] if how == LINK else [name if isinstance(name, str) else f"argument {name}"]
        elif not (type(holder) is CellType or name == "__self__"):
            names += [f"self.{name}" if is_namespace and not names else name]
    return ".".join(names) or "objective"
