"""Saves each file just before a process removes or overwrites it. The change itself is real."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from os.path import lexists

from gpusched._tracing import databases
from gpusched._tracing.restoring import REPLACED, UPDATED, restore
from gpusched._tracing.syscalls import Effect
from gpusched._tracing.views import Use, View, error, is_folder, is_within

# In a backup: nothing is saved while the first exists, and the second tells of a refused call.
PAUSED, UNREADABLE = "paused", "unreadable"
LOCK = "lock"  # beside the backups' folders
_NOT_FILES = ("/proc/", "/sys/")


class Saving(View):
    def __init__(
        self, backup: str, needed: Sequence[str], began: float, storages: Sequence[str]
    ) -> None:
        """Without the paths in `needed`, no resume could follow. `began`: when the search did."""
        self._backup, self._needed = backup, needed
        self._began, self._storages = began, storages
        self._new: set[str] = set()  # made by this process, so there is nothing to save
        self._older: set[str] = set()
        self._seemingly_removed: set[str] = set()

    def prepare(self, uses: Sequence[Use]) -> list[str] | None:
        if self._is_active():
            for use in uses:
                if self._is_skipped(use):
                    return None
                self._save_for(use)
        elif not lexists(self._backup):  # trials are running, and may write what was new
            self._new.clear()
            self._older.clear()
        return super().prepare(uses)

    def on_unreadable(self) -> None:
        if self._is_active():
            open(f"{self._backup}/{UNREADABLE}", "w").close()
            raise error(errno.EPERM)

    def close(self) -> None:
        """Puts all back if the process was killed, unless the next one has done so."""
        with suppress(OSError), open(f"{os.path.dirname(self._backup)}/{LOCK}", "a") as lock:
            if lexists(self._backup):
                fcntl.lockf(lock, fcntl.LOCK_EX)
                restore(self._backup, self._storages)
                shutil.rmtree(self._backup)

    def _is_active(self) -> bool:
        return lexists(self._backup) and not lexists(f"{self._backup}/{PAUSED}")

    def _is_skipped(self, use: Use) -> bool:
        """What is needed only seems to go when a folder around it is removed."""
        path = use.path
        if not any(is_within(each, path) or is_within(path, each) for each in self._needed):
            return False
        if use.effect == Effect.MOVE_FROM:
            raise error(errno.EBUSY)
        if use.effect == Effect.REMOVE and lexists(path):
            self._seemingly_removed.add(path)
            return True
        return use.effect == Effect.MAKE_FOLDER and path in self._seemingly_removed

    def _save_for(self, use: Use) -> None:
        path, effect = use.path, use.effect
        if (
            not effect.changes
            or path.startswith((*_NOT_FILES, self._backup))
            or "/__pycache__/" in path
        ):
            return
        owner = databases.owner_of(path)
        if owner and any(map(databases.is_database, (owner, self._copy(REPLACED, owner)))):
            path, effect = owner, Effect.UPDATE
        if self._is_new(path):
            return
        if not lexists(path):
            if not lexists(self._copy(REPLACED, path)):
                self._new.add(path)
        elif effect == Effect.UPDATE:
            self._save_updated(path)
        elif effect in (Effect.OVERWRITE, Effect.REMOVE, Effect.MOVE_TO, Effect.MOVE_FROM):
            self._save_replaced(path, effect)

    def _is_new(self, path: str) -> bool:
        while path and path not in self._new:
            path = path.rpartition("/")[0]
        return bool(path)

    def _save_updated(self, path: str) -> None:
        """A file that has not changed since the search began holds none of its work."""
        if not os.path.isfile(path) or any(
            lexists(self._copy(k, path)) for k in (REPLACED, UPDATED)
        ):
            return
        changed = max(os.stat(each).st_ctime for each in databases.files_of(path))
        if path in self._older or changed < self._began:
            self._older.add(path)
            return
        with suppress(databases.Locked):  # by the process itself, in the middle of a change
            self._write_copy(UPDATED, path, may_link=False)

    def _save_replaced(self, path: str, effect: Effect) -> None:
        mode, copy = os.lstat(path).st_mode, self._copy(REPLACED, path)
        stays_in_use = effect in (Effect.OVERWRITE, Effect.MOVE_FROM)
        if stat.S_ISDIR(mode):
            if is_folder(copy) or not lexists(copy):
                self._make_folders(REPLACED, path)
                for name in os.listdir(path) if effect == Effect.MOVE_FROM else ():
                    self._save_for(Use(f"{path}/{name}", effect, 0))
        elif not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            return
        elif lexists(copy):
            if stays_in_use and os.path.samestat(os.lstat(copy), os.lstat(path)):  # a failed unlink
                self._write_copy(REPLACED, path, may_link=False)
        elif lexists(earlier := self._copy(UPDATED, path)):
            self._make_folders(REPLACED, os.path.dirname(path))
            os.replace(earlier, copy)
        else:
            self._write_copy(REPLACED, path, may_link=not stays_in_use)

    def _copy(self, kind: str, path: str) -> str:
        return f"{self._backup}/{kind}{path}"

    def _make_folders(self, kind: str, path: str) -> None:
        if not lexists(copy := self._copy(kind, path)):
            if path != "/":
                self._make_folders(kind, os.path.dirname(path))
            os.mkdir(copy)
            os.chmod(copy, stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)

    def _write_copy(self, kind: str, path: str, may_link: bool) -> None:
        copy = self._copy(kind, path)
        self._make_folders(kind, os.path.dirname(path))
        is_database = databases.is_database(path)
        if may_link and not is_database:
            with suppress(OSError):  # as on another file system
                os.link(path, copy, follow_symlinks=False)
                return
        partial = f"{self._backup}/partial"
        with suppress(FileNotFoundError):
            os.unlink(partial)
        if is_database and databases.copy(path, partial):
            shutil.copystat(path, partial)
        else:
            shutil.copy2(path, partial, follow_symlinks=False)
        os.replace(partial, copy)
