"""Finds the trials that may have met a file at another moment than under plain Python.

Reads of shared paths are not observed, so these are guesses. A wrong one costs an attempt.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from gpusched._features.files import trees
from gpusched._features.files.sharing.appends import Appends, is_open_for_writing
from gpusched._features.files.sharing.writes import REMOVALS, Write, WriteLog, Writer
from gpusched._tracing.syscalls import Effect

_EXISTS, _MISSING = os.strerror(errno.EEXIST), os.strerror(errno.ENOENT)
_MOMENT_NS = 50_000_000  # a file that is written faster is unlikely to be met half done


def lost_race(
    trial: Writer, error: str, log: WriteLog, appends: Appends
) -> tuple[str, Writer | None] | None:
    """A path that spoils the attempt, and the trial that is still making it, if one is.

    `error`: what the attempt said as it failed.
    """
    for other in filter(trial.overlaps, log.all_writers() if _MISSING in error else ()):
        for path, write in [*other.writes.items()]:
            if f"{os.path.basename(path)}'" in error and not write.effects.isdisjoint(REMOVALS):
                return path, other
    for path, maker, write in _made_by_others(trial, log):
        if path in trial.claimed or path in trial.writes:
            is_too_late = _EXISTS in error or appends.repeats_header(trial, path)
            if is_too_late and write.at > trial.began:
                return path, None
        elif write.effects == {Effect.MAKE_FOLDER}:
            if _MISSING in error and f"{os.path.basename(path)}/" in error:
                return path, maker
        elif _was_read_half_written(trial, path, write) and not _is_own(path, maker):
            has_its_own = _shape(path) in map(_shape, [*trial.writes])
            if not has_its_own:
                return path, maker if is_open_for_writing(path) else None
    return None


def may_be_out_of_order(trial: Writer, log: WriteLog) -> bool:
    """Whether it has written a file that earlier trials may yet write, and can still be undone."""
    writes = [*trial.writes.items()]
    if any(
        Effect.UPDATE in write.effects and _holds_data(path)
        for path, write in writes
        if path in log.locked
    ):
        return False
    files = (path for path, write in writes if write.effects != {Effect.APPEND})
    return any(_holds_data(path) and (trial.records or not _is_own(path, trial)) for path in files)


def _holds_data(path: str) -> bool:
    return bool((stamp := trees.stamp(path)) and stamp[1])


def _made_by_others(trial: Writer, log: WriteLog) -> Iterator[tuple[str, Writer, Write]]:
    for other in filter(trial.overlaps, log.all_writers()):
        for path, write in [*other.writes.items()]:
            if write.before is None and not write.is_removed:
                yield path, other, write


def _was_read_half_written(trial: Writer, path: str, write: Write) -> bool:
    """Whether somebody has read it, and its writing went on while the trial ran."""
    if write.effects.isdisjoint((Effect.OVERWRITE, Effect.CREATE)) or not trees.stamp(path):
        return False
    with suppress(OSError):
        status, opened = os.stat(path), write.last_ns + _MOMENT_NS
        is_read = status.st_atime_ns > opened or os.statvfs(path).f_flag & os.ST_NOATIME
        took_long = status.st_mtime_ns > max(opened, trial.began_ns)
        return bool(is_read and (took_long or is_open_for_writing(path)))
    return False


def _is_own(path: str, maker: Writer) -> bool:
    """Whether the name seems to be made for one trial: from its number, the time or chance."""
    top = path
    while os.path.dirname(top) in maker.writes:
        top = os.path.dirname(top)
    name = os.path.splitext(path.removeprefix(os.path.dirname(top)))[0]
    numbers = [int(each) for each in re.findall(r"\d+", name)]
    return maker.number in numbers or len(numbers) > 1 or "tmp" in name


def _shape(path: str) -> str:
    return re.sub(r"\d+", "0", path)
