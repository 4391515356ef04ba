"""Finds the trials that may have met a file at another moment than under plain Python.

Few reads of shared paths are observed, so this goes mostly by what trials write.
"""

import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gpusched._features.files import trees
from gpusched._features.files.lookups import shape
from gpusched._features.files.sharing.appends import Appends, is_open_for_writing
from gpusched._features.files.sharing.roots import numbered_part
from gpusched._features.files.sharing.writes import Write, WriteLog, Writer, is_lock_file
from gpusched._tracing.syscalls import Effect

_MOMENT_NS = 50_000_000  # a file that is written faster is unlikely to be met half done

Race = tuple[str, Writer | None]  # a path, and the trial that may still be making it


class Races:
    def __init__(self, log: WriteLog, appends: Appends) -> None:
        self._log, self._appends = log, appends
        self._began_ns = time.time_ns()
        self._most_writes = 0  # of a completed trial that has been accepted
        self._are_tidied = False  # a trial has removed another's file, so none is safe from that
        self._first_writers: dict[str, int] = {}  # by shape, the first accepted trial to write one

    def accept(self, trial: Writer) -> None:
        for path in [*trial.writes]:
            self._first_writers.setdefault(shape(path), trial.number)
        if trial.is_complete:
            self._most_writes = max(self._most_writes, len(trial.writes))

    def changes(self, trial: Writer) -> list[str]:
        """The shared files and folders that it has made, rewritten or removed, without logs."""
        return [
            path
            for path, write in [*trial.writes.items()]
            if write.effects != {Effect.APPEND}
            and not (path in self._log.locked or is_lock_file(path))
            and _has_changed(path, write)
        ]

    def evidence_needed(self, trial: Writer, paths: list[str]) -> int | None:
        """How many paths another trial must have written, to show that these are the trial's own.

        None if nothing can show that: it has removed something, or rewritten another trial's file.
        """
        unnumbered = [trial.writes[path] for path in paths if not _has_number(path, trial)]
        found = [(write.removes, write.before[2]) for write in unnumbered if write.before]
        self._are_tidied |= any(removes and made >= self._began_ns for removes, made in found)
        is_shared = any(removes or made >= self._began_ns for removes, made in found)
        return None if is_shared or (paths and self._are_tidied) else len(unnumbered)

    def has_written(self, count: int | None, others: Iterable[Writer]) -> bool:
        """Whether a trial has run to its end, and written so many paths with no clash."""
        counts = (len(other.writes) for other in others if other.is_complete)
        return count is not None and count <= max([self._most_writes, *counts])

    def has_updated_database(self, trial: Writer) -> bool:
        """Its rows would stay if it were discarded."""
        locked = (path for path in self._log.locked.intersection([*trial.writes]))
        updated = (path for path in locked if Effect.UPDATE in trial.writes[path].effects)
        return any(_holds_data(trees.stamp(path)) for path in updated)

    def lost(self, trial: Writer, has_failed: bool) -> Iterator[Race]:
        """The paths that another trial has made first, or was still writing when they were read."""
        for other in filter(trial.overlaps, self._log.all_writers()):
            for path, write in [*other.writes.items()]:
                if write.before is not None:
                    continue
                if has_failed and path in trial.claimed:
                    # Another name may be free at once. This one is free if its maker removes it.
                    yield path, None if numbered_part(path, [other]) else other
                elif write.is_removed:
                    continue
                elif path in trial.writes:
                    if write.at > trial.began and self._appends.repeats_header(trial, path):
                        yield path, None
                elif _was_read_half_written(trial, path, write, other):
                    yield path, other if is_open_for_writing(path) else None

    def may_build_on(self, trial: Writer, has_failed: bool) -> list[str]:
        """The paths that it has asked about, and that may be an earlier trial's."""
        own = set(map(shape, self.changes(trial))) if trial.looked_up else set()
        others = trial.looked_up.difference([*trial.writes])
        return sorted(path for path in others if has_failed or shape(path) in own)

    def is_written_earlier(self, trial: Writer, path: str) -> bool:
        """Whether an earlier trial had yet to finish with the path when this one began."""
        earlier = (each for each in self._log.rivals(trial, path) if each.number < trial.number)
        return any(_has_changed(path, each.writes[path]) for each in earlier)

    def suspect(self, trial: Writer) -> Race | None:
        """A path that may explain its failure: another has changed it, and it may be shared."""
        found: Race | None = None
        writers = self._log.all_writers()
        shapes = Counter(each for writer in writers for each in set(map(shape, [*writer.writes])))
        for other in filter(trial.overlaps, writers):
            for path in self.changes(other):
                first = self._first_writers.get(shape(path), other.number)
                is_usual = shapes[shape(path)] > 1 or first != other.number
                if _has_number(path, other) or (is_usual and not other.writes[path].removes):
                    continue
                if not os.path.isfile(path) or is_open_for_writing(path):
                    return path, other
                if other.writes[path].last_ns > trial.began_ns:
                    found = path, None
        return found


def _holds_data(stamp: trees.Stamp | None) -> bool:
    return bool(stamp and (stamp[1] or stamp == trees.FOLDER))


def _has_changed(path: str, write: Write) -> bool:
    """An empty file is only a sign, which trials may be using to wait for one another."""
    now = trees.stamp(path)
    return (now != write.before or write.removes) and any(map(_holds_data, (now, write.before)))


def _was_read_half_written(trial: Writer, path: str, write: Write, maker: Writer) -> bool:
    """Whether somebody has read it, and its writing went on while the trial ran."""
    name = _chosen_name(path, maker)
    is_own = _has_number(path, maker) or len(re.findall(r"\d+", name)) > 1 or "tmp" in name
    if is_own or write.effects.isdisjoint((Effect.OVERWRITE, Effect.CREATE)):
        return False
    with suppress(OSError):
        status, opened = os.stat(path), write.last_ns + _MOMENT_NS
        is_read = status.st_atime_ns > opened or os.statvfs(path).f_flag & os.ST_NOATIME
        took_long = status.st_mtime_ns > max(opened, trial.began_ns)
        if is_read and (took_long or is_open_for_writing(path)):
            return shape(path) not in map(shape, [*trial.writes])
    return False


def _chosen_name(path: str, maker: Writer) -> str:
    """The path from the first folder that the trial has made for it, without its extension."""
    top = path
    while os.path.dirname(top) in maker.writes:
        top = os.path.dirname(top)
    return os.path.splitext(path.removeprefix(os.path.dirname(top)))[0]


def _has_number(path: str, maker: Writer) -> bool:
    return str(maker.number) in re.findall(r"\d+", _chosen_name(path, maker))
