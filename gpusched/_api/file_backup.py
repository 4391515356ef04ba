"""Keeps the user's files whole while a resumed script runs its top level again."""

import atexit
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from gpusched._model.errors import SetupError
from gpusched._record.atomic import write_atomically
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._tracing import attaching
from gpusched._tracing.restoring import keep_regenerated, restore
from gpusched._tracing.saving import LOCK, PAUSED, UNREADABLE, Saving
from gpusched._views.console import say
from gpusched._views.lines import show_path

_PROTECTION = "GPUSCHED_PROTECT_FILES"
WAY_OUT = f"If the script may change them, set {_PROTECTION}=0."
_MOST_NAMED = 5
_PLACE = "run-folder"  # in a backup: a link to where the run folder was then


def protects_files() -> bool:
    return os.environ.get(_PROTECTION) != "0"


def storage_files(runs: Iterable[RunSummary]) -> list[str]:
    """The files that hold the runs' studies, from the present working folder."""
    paths = set()
    for run in runs:
        for label in filter(None, {call.started.storage for call in run.calls}):
            path = label.partition(":///")[2].partition("?")[0] or label
            for move in run.moves:
                path = move.path(path)
            paths.add(os.path.realpath(path))
    return sorted(paths)


def _listed(paths: Sequence[str]) -> str:
    rest = len(paths) - _MOST_NAMED
    names = ", ".join(show_path(Path(path)) for path in paths[:_MOST_NAMED])
    return names + f" and {rest:,} more" * (rest > 0)


class FileBackup:
    """Between `start` and `stop`, a file is saved before it is removed or overwritten.

    The backup lies in the run folder. `restore` empties it, and so do this process's exit, its
    helper if it is killed, and the next resume if both are.
    """

    def __init__(self, folder: RunFolder, runs: Sequence[RunSummary]) -> None:
        self._runs, self._run_folder = runs, folder.path.resolve()
        self._began = min(run.header.time for run in runs if run.header)
        self._home = self._run_folder / ".resume-backup"
        self._backup = self._home / os.urandom(6).hex()
        self._displaced = self._run_folder / "displaced-files"
        self._paused = self._backup / PAUSED
        self._pid, self._restored = os.getpid(), dict[str, None]()
        self._lock: IO[str] | None = None
        self._detach: Callable[[], None] | None = None
        self._has_listener = False
        atexit.register(self._at_exit)

    def start(self) -> None:
        if self._lock is None:
            self._take_turn()
            self._backup.mkdir()
            (self._backup / _PLACE).symlink_to(self._run_folder)
            self._attach()
        self._paused.unlink(missing_ok=True)

    def restore(self) -> None:
        """Puts all back, and saves nothing until the next `start`."""
        if self._lock is None:
            return
        if (self._backup / UNREADABLE).exists():
            raise SetupError(
                "The script starts a program that writes files, and resume may not see which: one "
                f"process may not read another's memory here. No file was changed. {WAY_OUT}"
            )
        self._paused.touch()
        try:
            self._put_back_all_but_setup()
        except OSError as error:
            self._paused.unlink(missing_ok=True)
            raise SetupError(
                f"The script has changed {show_path(Path(error.filename or 'a file'))} on its way "
                f"to optimize, and that cannot be undone while it runs: {error.strerror}. It is "
                "put back now. Close the file before that call, or give it a new name each time."
            ) from None

    def _put_back_all_but_setup(self) -> None:
        """A file is from the setup if it is older than the search, or as a resume has left it."""
        listed, displaced = self._home / "setup-files.json", self._displaced / self._backup.name
        times = json.loads(listed.read_bytes()) if listed.exists() else {}
        setup = keep_regenerated(
            str(self._backup),
            lambda path, time: time < self._began * 1e9 or time == times.get(path),
            str(displaced),
        )
        self._put_back(self._backup, goes_on=True)
        if setup:
            times |= {path: os.stat(path).st_mtime_ns for path in setup}
            write_atomically(listed, json.dumps(times).encode())
        if new := [path for path, is_new in setup.items() if is_new]:
            earlier = f"What it had written before is in {show_path(displaced)}."
            say([f"The script has written {_listed(new)} anew. {earlier}"])

    def restore_storages(self) -> None:
        """Puts the studies' files back before the script opens one, and so makes it anew."""
        if self._lock:
            self._paused.touch()
            try:
                self._put_back(self._backup, goes_on=True, within=storage_files(self._runs))
            finally:
                self._paused.unlink()

    def stop(self) -> None:
        """Ends the backup and says what was put back. Call `restore` first."""
        if self._lock is None:
            return
        if self._detach:
            self._detach()
        # Renamed first, or a listener would wake up once the pause's mark is gone.
        shutil.rmtree(self._backup.rename(f"{self._backup}-emptied"), ignore_errors=True)
        self._lock.close()
        self._lock = self._detach = None
        if paths := [*self._restored]:
            say([f"Put back what the script had removed or overwritten again: {_listed(paths)}."])
        self._restored.clear()

    def _take_turn(self) -> None:
        """Nodes that resume together take turns, or one would save what another has emptied."""
        try:
            self._home.mkdir(exist_ok=True)
            self._lock = (self._home / LOCK).open("a")
            with suppress(OSError):  # a file system without locks must not bar the run
                fcntl.lockf(self._lock, fcntl.LOCK_EX)
            for left in filter(Path.is_dir, self._home.iterdir()):
                self._recover(left)
        except OSError as error:
            raise SetupError(
                f"Resume cannot keep your files safe: {error.strerror} ({error.filename})."
            ) from None

    def _recover(self, backup: Path) -> None:
        """Puts back a killed resume's backup, and keeps the files that it replaces."""
        place = backup / _PLACE
        if place.is_symlink() and place.readlink() != self._run_folder:
            raise SetupError(
                f"A killed resume has left files of yours in {show_path(backup)}, and the run "
                "folder has moved since. Copy them back to their places, and remove that folder."
            )
        displaced = self._displaced / backup.name
        self._put_back(backup, displaced=str(displaced))
        shutil.rmtree(backup)
        if displaced.exists():
            say([f"A killed resume had changed your files. What it left: {show_path(displaced)}"])

    def _attach(self) -> None:
        if self._has_listener:  # it cannot be removed, and has only been idle
            return
        needed = [str(self._home), str(self._run_folder / "events.jsonl")]
        view = Saving(str(self._backup), needed, self._began, storage_files(self._runs))
        try:
            attaching.trace(view)
            self._detach = attaching.detach
        except OSError as no_tracer:
            try:
                attaching.listen(view)
            except OSError as no_listener:
                raise SetupError(
                    "Resume runs the script's top level again, and cannot keep that from "
                    f"destroying your files: {no_tracer}, and {no_listener}. {WAY_OUT}"
                ) from None
            self._has_listener = True

    def _put_back(
        self,
        backup: Path,
        goes_on: bool = False,
        within: Sequence[str] = ("/",),
        displaced: str | None = None,
    ) -> None:
        paths = restore(str(backup), storage_files(self._runs), within, goes_on, displaced)
        self._restored.update(dict.fromkeys(paths))

    def _at_exit(self) -> None:
        if self._lock and os.getpid() == self._pid:
            self._paused.touch()
            self._put_back(self._backup)
            self.stop()
