"""The stored changes of one `optimize` call: a list of accepted trials, and files of values.

Trials catch up from it, the script's process takes its results from it, and so does a resume.
"""

import enum
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace


class Form(enum.Enum):
    """How a change combines with those of overlapping trials."""

    MERGED = "merged"  # it is made in the order of the trials' numbers
    CONDITIONAL = "conditional"  # the same, unless its trial has looked at other trials' results
    RECORD = "record"  # it is made if its record wins
    CACHED = "cached"  # a new key of a cache, which concerns only those who use that key
    FILLED = "filled"  # as the next, but equal changes are known to be one and the same
    EXCLUSIVE = "exclusive"  # trials that overlapped it have read a stale value
    ASSIGNED = "assigned"  # the same, except for those that have assigned it too


COMPARED = (Form.CACHED, Form.FILLED, Form.EXCLUSIVE, Form.ASSIGNED)
"""Changes of these forms have a digest, and are accepted in the order of the trials' numbers."""


class Delta(Struct, frozen=True, omit_defaults=True):
    """What one trial, or its callbacks, changed in one variable."""

    label: str
    form: Form
    file: str  # holds its changes, perhaps with those of other deltas
    index: int  # its place in that file
    is_read: bool  # later trials need it
    place: bytes  # the pickled address of one of the objects that it changes, and the step there
    site: tuple[str, int] | None = None
    needs: tuple[str, ...] = ()  # the files whose objects its own file refers to
    is_plain: bool = False  # loading it cannot start threads or CUDA
    digest: str = ""
    record: tuple[str, str, str] | None = None  # its label, operator and value; JSON has no inf
    touches: frozenset[int] = frozenset()  # hashes of the places that it changes
    overwrites: bool = False  # nothing is left of what those places held before
    appended: int = 0  # how many items it adds to a list
    left_behind: str = ""  # why a placeholder stands for its value
    is_exact: bool = False  # its trial must run again if another's record beats this one

    @property
    def key(self) -> tuple[str, int]:
        return self.file, self.index


class Manifest(Struct, frozen=True):
    """What an attempt tells the scheduler of its changes."""

    deltas: tuple[Delta, ...] = ()
    obstacle: str = ""  # why the run cannot go on


class Accepted(Struct, frozen=True, tag=True, omit_defaults=True):
    number: int
    attempt: int | None  # None for the trial's callbacks
    order: int  # entries are applied by this, and then as they were written
    deltas: tuple[Delta, ...]
    voids: tuple[tuple[str, int], ...] = ()  # deltas that lose to another's record, or repeat it
    unstored: str = ""  # why the changes of callbacks are not here


class Dropped(Struct, frozen=True, tag=True):
    """Nothing is left of the changes in this file, so it may be deleted."""

    file: str


class ChangeLog:
    def __init__(self, folder: Path) -> None:
        self.folder, self.size = folder, 0
        self.entries: list[Accepted] = []
        self.void: set[tuple[str, int]] = set()
        self.dropped: set[str] = set()

    def read(self, end: int | None = None) -> None:
        """Takes in the lines up to that offset. A line that a kill has torn is the last."""
        if end is not None and end <= self.size:
            return
        with open(self.folder / "log.jsonl", "rb") as file:
            file.seek(self.size)
            data = file.read(-1 if end is None else end - self.size)
        for line in data.splitlines(keepends=True):
            if line.endswith(b"\n"):
                self._take(_decoder.decode(line), len(line))

    def write(self, entry: Accepted | Dropped) -> None:
        stored = entry
        if isinstance(entry, Accepted):  # Others can read the log, and could guess a secret.
            stored = replace(entry, deltas=tuple(replace(d, digest="") for d in entry.deltas))
        line = msgspec.json.encode(stored) + b"\n"
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "log.jsonl", "ab") as file:
            file.write(line)
        self._take(entry, len(line))

    def _take(self, entry: Accepted | Dropped, size: int) -> None:
        if isinstance(entry, Dropped):
            self.dropped.add(entry.file)
        else:
            self.entries.append(entry)
            self.void.update(entry.voids)
        self.size += size

    def keep_only(self, entries: list[Accepted]) -> None:
        self.entries = entries
        self.void = {key for entry in entries for key in entry.voids}

    def unvoided(self, entry: Accepted) -> Iterator[Delta]:
        return (delta for delta in entry.deltas if delta.key not in self.void)

    def live(self, entry: Accepted) -> Iterator[Delta]:
        return (delta for delta in self.unvoided(entry) if delta.file not in self.dropped)

    def manifest(self, number: int, attempt: int) -> Path:
        return self.folder / f"{number}-{attempt}-manifest.json"

    def delete(self, pattern: str) -> None:
        for path in self.folder.glob(pattern):
            with suppress(OSError):
                path.unlink()


_decoder = msgspec.json.Decoder(Accepted | Dropped)


def private(path: str, flags: int) -> int:
    """Opens a file that only its owner can read, since variables may hold secrets."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, flags, 0o600)


class Sweeper:
    """Finds the files that later changes have made needless, such as an earlier best model's."""

    def __init__(self, log: ChangeLog) -> None:
        self._log, self._taken = log, 0
        self._unsettled: list[Accepted] = []
        self._standing: dict[str, list[Delta]] = {}  # by label
        self._uses: dict[str, set[object]] = {}  # of each file: its deltas, and other files
        self._needs: dict[str, tuple[str, ...]] = {}

    def needless_files(self, lowest_open: float) -> Iterator[str]:
        """An entry is settled once no trial that comes before it is still open."""
        for entry in self._log.entries[self._taken :]:
            self._taken += 1
            self._unsettled.append(entry)
            for delta in entry.deltas:
                self._needs[delta.file] = delta.needs
                self._use(delta.file, delta.index)
        settled = [entry for entry in self._unsettled if entry.order < lowest_open]
        self._unsettled = [entry for entry in self._unsettled if entry.order >= lowest_open]
        for delta in (d for entry in sorted(settled, key=lambda e: e.order) for d in entry.deltas):
            standing = self._standing.setdefault(delta.label, [])
            if delta.key in self._log.void:
                yield from self._release(delta.file, delta.index)
                continue
            for old in (
                [d for d in standing if d.touches <= delta.touches] if delta.overwrites else ()
            ):
                standing.remove(old)
                yield from self._release(old.file, old.index)
            standing += [delta] if delta.touches else []

    def is_needed(self, file: str) -> bool:
        return bool(self._uses[file])

    def _use(self, file: str, user: object) -> None:
        was_needed = bool(self._uses.setdefault(file, set()))
        self._uses[file].add(user)
        for needed in () if was_needed else self._needs.get(file, ()):
            self._use(needed, file)

    def _release(self, file: str, user: object) -> Iterator[str]:
        self._uses[file].discard(user)
        if not self._uses[file]:
            yield file
            for needed in self._needs.get(file, ()):
                yield from self._release(needed, file)
