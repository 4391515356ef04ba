"""Writes a trial's changes to files, with a description of each variable's for the scheduler."""

import hashlib
import os
import pickle
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpusched._features.state import changes
from gpusched._features.state.changes import Change, Op
from gpusched._features.state.log import COMPARED, Delta, Form, private
from gpusched._features.state.pickling import LeftBehind, Pickler
from gpusched._features.state.rules import Verdict
from gpusched._features.state.source.accesses import value_at
from gpusched._model.errors import one_line
from gpusched._model.text import describe, known_secrets, shorten
from gpusched._worker.objects import kinds
from gpusched._worker.objects.kinds import ITEM, MISSING
from gpusched._worker.objects.snapshot import Address, Snapshot

_MOST_FILES = 32  # of one attempt


class CannotCarry(Exception):
    """A change cannot be made in another process."""

    def __init__(self, label: str, site: tuple[str, int] | None, reason: str) -> None:
        super().__init__(cannot_carry(label, site, reason))


def show_site(site: tuple[str, int] | None) -> str:
    return f" ({os.path.basename(site[0])}, line {site[1]})" if site else ""


def cannot_carry(label: str, site: tuple[str, int] | None, reason: str) -> str:
    return (
        f"What trials do to `{label}`{show_site(site)} cannot reach another process: {reason}. "
        "Make it a local variable of the objective, and save what you need in "
        "gpusched.current().dir. Or add --discard-state, and trials change no variable."
    )


@dataclass
class Group:
    """The changes that become one delta."""

    label: str
    first: Verdict
    record: tuple[str, str, str] | None
    changes: list[Change] = field(default_factory=list)
    moves_key: bool = False
    left_behind: str = ""


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha1()

    def write(self, data: Any) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class DeltaWriter:
    def __init__(self, snapshot: Snapshot, folder: Path, stem: str) -> None:
        self.values: dict[str, tuple[Any, ...]] = {}  # by file, as `sent_values` gives them
        self._snapshot, self._folder, self._stem = snapshot, folder, stem
        self._addresses: dict[int, Address | None] = {}
        self._count = 0

    def write(self, verdicts: Iterable[Verdict]) -> list[Delta]:
        """Raises CannotCarry."""
        groups = self._grouped(verdicts)
        try:
            return self._write_all(groups)
        except OSError:
            raise
        except Exception:
            self._leave_behind(groups)
            return self._write_all(groups)

    def _address_of(self, value: object) -> Address | None:
        if id(value) not in self._snapshot.objects:
            return None
        if id(value) not in self._addresses:
            self._addresses[id(value)] = self._snapshot.address_of(value)
        return self._addresses[id(value)]

    # ---- from changes to groups ----

    def _grouped(self, verdicts: Iterable[Verdict]) -> list[Group]:
        groups: dict[object, Group] = {}
        for verdict in verdicts:
            change = verdict.change
            if verdict.form in COMPARED and self._changes_nothing(change):
                continue
            label = verdict.label or self._snapshot.label_of(change.owner, change.step)
            if verdict.fill and change.step and change.step[0] == ITEM:
                label += f"[{known_secrets().hide(describe(change.step[1]))}]"
            if (record := self._record_in(verdict)) is None and verdict.record:
                verdict = replace(verdict, form=Form.EXCLUSIVE, is_read=True)
            if verdict.fill and verdict.fill.is_set_up and not verdict.fill.has_outside_effect:
                verdict = replace(verdict, form=Form.MERGED, is_read=False)  # each process does it
            key = label, verdict.form, verdict.is_read, record
            group = groups.setdefault(key, Group(label, verdict, record))
            group.changes += self._sendable(change, group)
            group.moves_key |= _moves_key(change)
        return [*groups.values()]

    def _changes_nothing(self, change: Change) -> bool:
        """Whether it assigns an equal value, and the user's code cannot tell the two apart."""
        if change.op is not Op.PUT or type(change.old) is not type(change.value):
            return False
        is_constant = kinds.kind_of(change.value) is kinds.Kind.CONSTANT
        if not (is_constant or kinds.is_of_library(type(change.owner))):
            return False
        old, new = _Digest(), _Digest()
        try:
            Pickler(old, lambda _: None).dump(change.old)  # type: ignore[arg-type]
            Pickler(new, lambda _: None).dump(change.value)  # type: ignore[arg-type]
        except Exception:
            return False
        return old.hash.digest() == new.hash.digest()

    def _record_in(self, verdict: Verdict) -> tuple[str, str, str] | None:
        """None too if the record is no number."""
        if verdict.record is None:
            return None
        path, operator, _ = verdict.record
        try:
            value = value_at(self._snapshot, path, now=True)
            number = float(value.item() if hasattr(value, "item") else value + 0)
        except (TypeError, ValueError, RuntimeError):
            return None
        label = self._snapshot.label_of(self._snapshot.objects[path.root], path.steps[0])
        label += "".join(f"[{describe(name)}]" for _, name in path.steps)
        return (label, operator, repr(number)) if number == number else None

    def _sendable(self, change: Change, group: Group) -> list[Change]:
        """A native object cannot be changed in place, so a copy takes its place."""
        if self._address_of(change.owner) is None:
            reason = "it is held only as a key, or in a set"
            raise CannotCarry(type(change.owner).__name__, group.first.site, reason)
        if change.op is not Op.NATIVE:
            return [changes.for_sending(change)]
        holders = [*self._snapshot.holders(id(owner := change.owner))]
        holders = [each for each in holders if not self._snapshot.is_sent(each[0])]
        if not holders or any(type(h) is tuple or step[0] == kinds.LINK for h, step in holders):
            reason = f"a {type(owner).__name__} is changed in place"
            raise CannotCarry(group.label, group.first.site, reason)
        self._addresses[id(owner)] = None
        return [Change(Op.PUT, holder, step, owner) for holder, step in holders]

    def _leave_behind(self, groups: list[Group]) -> None:
        """Finds what cannot be pickled. Trials can do without it if each makes its own."""
        fills = set()
        for group in groups:
            try:
                self._dump(_Digest(), group.changes)
            except Exception as error:
                first = group.first
                reason = f"it cannot be pickled ({shorten(one_line(error), 200)})"
                is_scratch = first.form in (Form.MERGED, Form.CONDITIONAL) and all(
                    each.step and each.step[0] != ITEM for each in group.changes
                )
                if not (is_scratch or first.fill) or {c.op for c in group.changes} != {Op.PUT}:
                    raise CannotCarry(group.label, first.site, reason) from None
                group.left_behind = cannot_carry(group.label, first.site, reason)
                placeholder = LeftBehind(group.left_behind)
                group.changes = [replace(each, value=placeholder) for each in group.changes]
                fills.add(first.fill)
        for group in groups:  # with `is_loaded` but without what was loaded, a trial would fail
            if group.left_behind or (group.first.fill and group.first.fill in fills):
                group.first = replace(group.first, form=Form.MERGED, is_read=False)

    # ---- from groups to files ----

    def _dump(self, file: Any, value: object) -> Pickler:
        pickler = Pickler(file, self._address_of)
        pickler.dump(value)
        return pickler

    def _write_all(self, groups: list[Group]) -> list[Delta]:
        """What may soon be overwritten gets a file of its own, which can then be deleted."""
        bundles: dict[object, list[Group]] = defaultdict(list)
        for group in groups:
            is_apart = _overwrites(group) and len(bundles) < _MOST_FILES
            bundles[group.first.is_read, is_apart and group.label].append(group)
        written: list[tuple[list[Group], str, Pickler]] = []
        for bundle in bundles.values():
            name, pickler = self._write_file(bundle)
            if sharing := [w for w in written if not w[2].copied.keys().isdisjoint(pickler.copied)]:
                # Variables that share a new object must be pickled together, to go on sharing it.
                written = [each for each in written if all(each is not s for s in sharing)]
                for old in [name, *(each[1] for each in sharing)]:
                    (self._folder / old).unlink()
                    del self.values[old]
                bundle = [*(group for each in sharing for group in each[0]), *bundle]
                name, pickler = self._write_file(bundle)
            written.append((bundle, name, pickler))
        places = {id(g): (name, n, p) for bundle, name, p in written for n, g in enumerate(bundle)}
        return [self._describe(group, *places[id(group)]) for group in groups]

    def _write_file(self, bundle: list[Group]) -> tuple[str, Pickler]:
        self._count += 1
        name, content = f"{self._stem}-{self._count}.pickle", [group.changes for group in bundle]
        with open(self._folder / name, "wb", opener=private) as file:
            pickler = self._dump(file, content)
        is_private = pickler.has_secret or any(c.owner is os.environ for g in content for c in g)
        if not is_private:  # A colleague can then copy the run folder and resume.
            os.chmod(self._folder / name, self._folder.stat().st_mode & 0o666)
        self.values[name] = changes.sent_values(content)
        return name, pickler

    def _describe(self, group: Group, file: str, index: int, pickler: Pickler) -> Delta:
        first, digest = group.changes[0], _Digest()
        if group.first.form in COMPARED:
            self._dump(digest, group.changes)
        places = ((self._address_of(each.owner), each.step) for each in group.changes)
        is_appended = first.op is Op.EXTEND and isinstance(first.owner, list)
        is_lasting = group.moves_key or any(c.op in (Op.EXTEND, Op.ADD) for c in group.changes)
        return Delta(
            group.label,
            group.first.form,
            file,
            index,
            group.first.is_read,
            _pickled_place(self._address_of(first.owner), first),
            group.first.site,
            tuple(sorted(root for root in pickler.roots if str(root).endswith(".pickle"))),
            pickler.is_plain and first.op is not Op.SEEK,  # A supervisor shares the file's offset.
            digest.hash.hexdigest() if group.first.form in COMPARED else "",
            group.record,
            frozenset(() if is_lasting else map(_hash, places)),
            _overwrites(group),
            len(first.value) if is_appended else 0,
            group.left_behind,
            bool(group.first.record and group.first.record.is_exact),
        )


def _overwrites(group: Group) -> bool:
    return all(each.op in (Op.REPLACE, Op.PUT, Op.SET, Op.SEEK) for each in group.changes)


def _moves_key(change: Change) -> bool:
    """Such a change stays needed, since a key's place in a dict depends on when it was added."""
    is_put = change.op in (Op.PUT, Op.SET) and not kinds.is_module(change.owner)
    return is_put and (change.old is MISSING or change.value is MISSING)


def _hash(place: object) -> int:
    return int.from_bytes(hashlib.sha1(repr(place).encode()).digest()[:7], "big")


def _pickled_place(address: Address | None, change: Change) -> bytes:
    """Empty unless it is made of plain values, which the scheduler can load at no risk."""
    return pickle.dumps(place) if kinds.is_plain_key(place := (address, change.step)) else b""
