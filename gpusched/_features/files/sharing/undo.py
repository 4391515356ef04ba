"""Backs up what a trial is about to change, and puts it back if the trial is discarded."""

import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gpusched._features.files import trees
from gpusched._features.files.sharing.writes import REMOVALS, Write, WriteLog, Writer
from gpusched._tracing.syscalls import Effect
from gpusched._tracing.views import is_within

_LARGEST_COPY = 256 * 2**20  # of a file that is removed or updated, which may be a data set


def back_up(path: str, write: Write, effect: Effect, folder: Path) -> None:
    """Does nothing if the file has a backup or needs none. A failure shows only in `undo`."""
    if write.backup or write.before in (None, trees.FOLDER) or write.effects == {Effect.APPEND}:
        return
    if trees.stamp(path) != write.before and Effect.APPEND not in write.effects:
        return
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        backup = Path(tempfile.mkdtemp(dir=folder), "backup")
        if effect in (Effect.MOVE_TO, Effect.REMOVE):  # the file itself will not change
            with suppress(OSError):
                os.link(path, backup, follow_symlinks=False)
        if not os.path.lexists(backup):
            if effect in (Effect.UPDATE, *REMOVALS) and os.lstat(path).st_size > _LARGEST_COPY:
                return
            if effect == Effect.UPDATE and _is_open_here(path):
                return
            shutil.copy2(path, backup, follow_symlinks=False)
        write.backup = backup


def _is_open_here(path: str) -> bool:
    """Closing a copy's descriptor would drop the script's locks, such as SQLite's."""
    return any(os.path.realpath(each.path) == path for each in os.scandir("/proc/self/fd"))


class AbandonedFolders:
    """The folders of discarded attempts, which other trials may have seen and now rely on."""

    def __init__(self) -> None:
        self.paths: set[str] = set()

    def remove(self, within: str) -> None:
        """Removes those that are still empty."""
        for path in sorted((p for p in self.paths.copy() if is_within(p, within)), reverse=True):
            self.paths.discard(path)
            with suppress(OSError):
                os.rmdir(path)


def undo(discarded: Collection[Writer], log: WriteLog, folders: AbandonedFolders) -> list[str]:
    """Undoes all but appends, the latest first. Returns the files that keep a discarded change."""
    writes = [
        (write, path, writer) for writer in discarded for path, write in writer.writes.items()
    ]
    lost = []
    for write, path, writer in sorted(writes, key=lambda each: -each[0].at):
        others = (each.writes[path] for each in log.others(writer, path) if each not in discarded)
        is_in_use = any(_builds_on(other, write) for other in others)
        if write.effects == {Effect.APPEND} or (now := trees.stamp(path)) == write.before:
            continue
        if write.before is None and now == trees.FOLDER:
            folders.paths.add(path)
        elif write.before == trees.FOLDER:
            if write.removes:
                os.makedirs(path, exist_ok=True)
        elif is_in_use or path in log.locked or not (write.backup or write.before is None):
            lost += [path] if now and now[1] else []
        elif write.backup:
            trees.move(write.backup, Path(path))
        else:
            os.unlink(path)
    return lost


def _builds_on(other: Write, write: Write) -> bool:
    """Whether it came later, or made the path in the same moment."""
    both_made_it = other.before is None and write.before is None and not other.is_removed
    return other.at > write.at or both_made_it
