"""Which trials have written which shared paths, and when two of them clash."""

import math
import os
import re
import stat
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpusched._features.files import trees
from gpusched._tracing.calls import place_of
from gpusched._tracing.syscalls import Effect
from gpusched._tracing.views import Use

REMOVALS = Effect.REMOVE, Effect.MOVE_FROM
REPLACEMENTS = Effect.OVERWRITE, Effect.CREATE, Effect.MOVE_TO, *REMOVALS
is_lock_file = re.compile(r"(\b|_)lock[^/]*$", re.IGNORECASE).search
_SQLITE_COMPANION = re.compile(r"-(journal|wal|shm)$")


@dataclass(slots=True)
class Write:
    """All that one trial has done to one path."""

    at: float
    before: trees.Stamp | None  # None if the path did not exist
    effects: set[Effect] = field(default_factory=set)
    backup: Path | None = None
    is_removed: bool = False
    last_ns: int = 0  # when the last call was made, on the clock of files' times

    @property
    def replaces(self) -> bool:
        return not self.effects.isdisjoint(REPLACEMENTS)

    @property
    def removes(self) -> bool:
        return not self.effects.isdisjoint(REMOVALS)


@dataclass(eq=False)
class Writer:
    """A trial, from its first attempt after any that was discarded."""

    number: int
    began: float = field(default_factory=time.monotonic)
    began_ns: int = field(default_factory=time.time_ns)  # on the clock of files' times
    told: float = math.inf  # when its callbacks had run
    is_complete: bool = False  # it has returned a value, and no clash of its own is pending
    is_accepted: bool = False
    records: frozenset[str] = frozenset()  # the variables of that kind which it has assigned
    writes: dict[str, Write] = field(default_factory=dict)
    looked_up: set[str] = field(default_factory=set)  # by the user's own code
    claimed: set[str] = field(default_factory=set)  # by a call that fails if the path exists

    def overlaps(self, other: "Writer") -> bool:
        """Whether plain Python would not have shown this trial the other's finished work."""
        return other is not self and (other.told > self.began or other.number > self.number)


def with_content(uses: list[Use], source: str) -> Iterator[Use]:
    """The uses of one call, and for a renamed folder those of all in it. `source` is its place."""
    is_rename = uses[0].effect == Effect.MOVE_FROM
    for name in [name for name, _ in trees.entries(Path(source))] if is_rename else [""]:
        for use in uses:
            yield use._replace(path=f"{use.path}/{name}") if name else use


def _is_agreed(use: Use) -> bool:
    """Whether a file is removed by one who holds a lock in its folder, as a cache is tidied."""
    if use.effect != Effect.REMOVE:
        return False
    for name in os.listdir(f"/proc/{use.task}/fd"):
        with suppress(OSError):
            is_beside = os.path.dirname(place_of(use.task, int(name))) == os.path.dirname(use.path)
            if is_beside and "\nlock:" in Path(f"/proc/{use.task}/fdinfo/{name}").read_text():
                return True
    return False


class WriteLog:
    """Any thread may call it."""

    def __init__(self) -> None:
        self.locked: set[str] = set()  # the files whose users take turns by locking them
        self._writers: dict[str, list[Writer]] = {}
        self._told: deque[Writer] = deque()
        self._lock = threading.RLock()

    def add(self, writer: Writer, use: Use, may_clash: bool) -> Write | list[Writer]:
        """Notes a use that is about to happen, or returns the trials with which it clashes."""
        with self._lock:
            now, path = trees.stamp(use.path), use.path
            if use.effect in (Effect.CREATE, Effect.MAKE_FOLDER):
                writer.claimed.add(path)
            if use.effect in REMOVALS and self._is_temporary(writer, path, now):
                if use.effect == Effect.REMOVE or "tmp" not in os.path.basename(path):
                    return []
                now = None  # so that it is cleared away if its renaming is blocked
            if not self._matters(use, now):
                return []
            is_lock = is_lock_file(path) and self._holds_no_data(path, now)
            is_checked = may_clash and use.effect in REPLACEMENTS and not is_lock
            if is_checked and (rivals := self.rivals(writer, path)):
                return [] if _is_agreed(use) else rivals
            if path not in writer.writes:
                writer.writes[path] = Write(time.monotonic(), now)
                self._writers.setdefault(path, []).append(writer)
            write = writer.writes[path]
            write.effects.add(use.effect)
            write.last_ns = time.time_ns()
            write.is_removed = use.effect in REMOVALS and os.path.lexists(path)
            return write

    def _is_temporary(self, writer: Writer, path: str, now: trees.Stamp | None) -> bool:
        """Whether mkstemp or shm_open seems to have made it, which is not observed."""
        return now is not None and now[2] >= writer.began_ns and path not in self._writers

    def _matters(self, use: Use, now: trees.Stamp | None) -> bool:
        """False for a call that will fail, and for one on a file that is made to be shared."""
        path, effect = use.path, use.effect
        if (database := _SQLITE_COMPANION.sub("", path)) != path and database in self.locked:
            return False
        if now is None:
            return effect not in (Effect.UPDATE, Effect.APPEND) or bool(use.flags & os.O_CREAT)
        if effect == Effect.CREATE:
            return False
        if now == trees.FOLDER:
            return effect in (Effect.MAKE_FOLDER, Effect.MOVE_TO, *REMOVALS)
        return now[0] in (stat.S_IFREG, stat.S_IFLNK) and effect != Effect.MAKE_FOLDER

    def _holds_no_data(self, path: str, now: trees.Stamp | None) -> bool:
        return now is None or now[1] == 0 or now[0] == stat.S_IFLNK or path in self.locked

    def all_writers(self) -> set[Writer]:
        with self._lock:
            return {writer for writers in self._writers.values() for writer in writers}

    def others(self, writer: Writer, path: str) -> list[Writer]:
        with self._lock:
            return [other for other in self._writers.get(path, ()) if other is not writer]

    def rivals(self, writer: Writer, path: str) -> list[Writer]:
        """Those that overlap the writer, unless they have removed the file that they made."""

        def has_left(write: Write) -> bool:
            return write.is_removed and write.before is None and not os.path.lexists(path)

        others = filter(writer.overlaps, self.others(writer, path))
        return [other for other in others if not has_left(other.writes[path])]

    def changed_in_place(self, writer: Writer) -> list[tuple[str, list[Writer]]]:
        """The clashes that show only at the writer's end.

        A file that is opened for update may be only read, or be locked after it is opened.
        """
        found = []
        for path, write in [*writer.writes.items()]:
            if Effect.UPDATE not in write.effects or path in self.locked:
                continue
            now, rivals = trees.stamp(path), self.rivals(writer, path)
            earlier = {each.writes[path].before for each in (writer, *rivals)}
            if rivals and now and now[1] and earlier != {now}:
                found.append((path, rivals))
        return found

    def close(self, writer: Writer, oldest: float) -> None:
        """`oldest`: when the first of the open trials began. What was told before is forgotten."""
        writer.told = time.monotonic()
        if writer.writes:
            self._told.append(writer)
        while self._told and self._told[0].told < oldest:
            self.forget(self._told.popleft())

    def forget(self, writer: Writer) -> None:
        with self._lock:
            for path in writer.writes:
                self._writers[path].remove(writer)
                if not self._writers[path]:
                    del self._writers[path]
