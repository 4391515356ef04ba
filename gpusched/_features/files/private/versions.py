"""The versions of one private path in a run folder. The path itself changes only in `_put`."""

import hashlib
import os
import tempfile
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpusched._features.files import trees
from gpusched._features.files.places import with_temporary_files
from gpusched._record.folder import RunFolder


@dataclass(frozen=True)
class Versions:
    path: Path
    name: str  # as it is shown: relative if it lies below the program's folder
    folder: RunFolder

    @property
    def _home(self) -> Path:
        return self.folder.path / "private"

    @property
    def lock_file(self) -> Path:
        return self._home / "lock"

    def _below(self, folder: Path) -> Path:
        return folder / self.name.lstrip("/")

    def before(self, call: int) -> Path:
        """The copy of what the path held when that `optimize` call first began."""
        return self._below(self._home / f"before-{call}")

    def of_trial(self, number: int) -> Path:
        return self._below(self.folder.trial(number) / "private")

    def _mark(self, call: int) -> Path:
        digest = hashlib.sha256(os.fsencode(self.name)).hexdigest()[:16]
        return self._home / "saved" / f"{call}-{digest}"

    def has_original(self, call: int) -> bool:
        """Whether `before` can be relied on. It is missing if the path was."""
        return self._mark(call).exists()

    def save_original(self, call: int, storage: Container[str]) -> None:
        """Once, since on resume the path may hold a trial's version already."""
        if (mark := self._mark(call)).exists():
            return
        mark.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(self.path) and not os.path.lexists(self.before(call)):
            self.before(call).parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._home) as scratch:
                trees.copy(self.path, whole := Path(scratch, "copy"), durably=True, skip=storage)
                try:
                    whole.replace(self.before(call))
                except OSError:
                    if not self.before(call).exists():  # or another node was first
                        raise
        mark.touch()

    def begin(self, number: int, source: Path) -> dict[str, str]:
        """Gives the trial its version. Returns the place of the path and of its temporary files."""
        if source != (own := self.of_trial(number)):
            trees.remove(own)
            trees.copy(source, own)
        folder = own.parent.resolve()
        return {str(each): str(folder / each.name) for each in with_temporary_files(self.path)}

    def is_written(self, number: int, call: int) -> bool:
        own = self.of_trial(number)
        return os.path.lexists(own) and trees.differ(own, self.before(call))

    def drop_if_unwritten(self, number: int, call: int) -> None:
        with suppress(OSError):
            if not self.is_written(number, call):
                trees.remove(self.of_trial(number))
                os.removedirs(self.of_trial(number).parent)  # up to the one with output.log

    def settle(self, number: int, call: int) -> Path | None:
        """Makes the path hold what that trial left. Returns where it saved someone else's work."""
        start, placed = self.before(call), self._home / "placed"
        placed.mkdir(parents=True, exist_ok=True)
        kept = [self.of_trial(int(name)) for name in os.listdir(placed) if name.isdigit()]
        is_written = self.is_written(number, call)
        if not (is_written or kept):
            return None
        if is_written:
            (placed / str(number)).touch()  # first, so that a resume knows a half-made folder
        return self._put(self.of_trial(number) if is_written else start, start, kept)

    def take_back(self, number: int, call: int) -> Path | None:
        """Undoes `settle`, and returns the same."""
        return self._put(self.before(call), self.of_trial(number), [])

    def _put(self, version: Path, start: Path, kept: list[Path]) -> Path | None:
        spare = self._below(self._home / f"replaced-{time.time_ns()}")
        trees.put_in_place(self.path, version, start, kept, spare)
        return spare if os.path.lexists(spare) else None
