"""Finds a run's project again after it has been moved or copied with its run folder.

The log holds absolute paths. A run folder that is no longer where the log has it shows how the
project has moved, provided that the program's files are at the matching place.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from gpusched._model.events import Invocation
from gpusched._model.text import with_texts

RUNS = "gpusched-runs"


def path_pattern(path: str) -> re.Pattern[str]:
    """Matches a path, alone or as the start of a longer one, in an argument, a URL or a job."""
    return re.compile(rf"(?:(?<![\w.~/-])|(?<=:///)|(?<=://)){re.escape(path)}(?![\w.~+@-])")


class Move(Struct, frozen=True):
    old: str
    new: str

    def path(self, path: str) -> str:
        is_inside = path == self.old or path.startswith(f"{self.old}/")
        return self.new + path.removeprefix(self.old) if is_inside else path

    def texts(self, value: Any) -> Any:
        """Replaces the old place in each text of a nested value."""
        pattern = path_pattern(self.old)
        return with_texts(value, lambda text: pattern.sub(lambda _: self.new, text))

    def invocation(self, typed: Invocation) -> Invocation:
        cwd, script = self.path(typed.cwd), typed.script
        args, flags = self.texts(typed.args), self.texts(typed.flags)
        if cwd == typed.cwd:  # it was started from outside the project, as `run project/train.py`
            relative = Move(os.path.relpath(self.old, cwd), os.path.relpath(self.new, cwd))
            inside = Move(f"./{relative.old}", relative.new)
            args, flags = inside.texts(relative.texts(args)), inside.texts(relative.texts(flags))
        if (old := script_of(typed)) and script:
            new = self.path(old)
            script = script if _resolved(cwd, script) == new else new
        return Invocation(typed.command, cwd, script, typed.module, tuple(args), flags)


def script_of(typed: Invocation) -> str | None:
    """Gives the script's absolute path. A sweep or a queue has none: the run stores its file."""
    has_script = typed.script and typed.command not in ("sweep", "queue", "confirm", "retrain")
    return _resolved(typed.cwd, str(typed.script)) if has_script else None


def _resolved(cwd: str, path: str) -> str:
    return os.path.normpath(os.path.join(cwd, os.path.expanduser(path)))


class Project(Struct, frozen=True):
    """What a run has recorded of where it was."""

    cwd: Path
    files: list[Path]  # the script, or else the files that the command or module loaded
    folder: Path | None  # the run's own; earlier releases did not always record it

    def find_move(self, folder: Path) -> Move | None:
        """Finds where the project is, given where the run folder is now."""
        return next(filter(lambda move: self._fits(move, folder), self.moves_to_try(folder)), None)

    def moves_to_try(self, folder: Path) -> Iterator[Move]:
        if folder == self.folder:
            return
        if self.folder:
            pairs = zip(
                [self.folder, *self.folder.parents], [folder, *folder.parents], strict=False
            )
            for old, new in pairs:
                if old == new or old == old.parent:
                    break
                if self._has_part_in(old):
                    yield self._widened(old, new)
                    break
        for place in [folder, *folder.parents][:-1]:
            if self.cwd.is_relative_to(place):
                return
            if any(file.is_relative_to(self.cwd) for file in self.files):
                yield Move(str(self.cwd), str(place))

    def keeps_layout(self, move: Move, folder: Path) -> bool:
        """Whether the run folder lies in the new place as it did in the old, if by another name."""
        return bool(self.folder and Path(move.path(str(self.folder))).parent == folder.parent)

    def _has_part_in(self, place: Path) -> bool:
        return any(path.is_relative_to(place) for path in (self.cwd, *self.files))

    def _widened(self, old: Path, new: Path) -> Move:
        """Goes up to the top of what has moved, if that holds more of the program, or its git."""
        top = old, new
        while old.name == new.name and old.parent not in (new.parent, old.parent.parent):
            old, new = old.parent, new.parent
            further = [
                new / path.relative_to(old)
                for path in (self.cwd, *self.files)
                if path.is_relative_to(old) and not path.is_relative_to(top[0])
            ]
            if any(map(os.path.exists, [*further, new / ".git"])):
                top = old, new
        return Move(*map(str, top))

    def _fits(self, move: Move, folder: Path) -> bool:
        if moved := [file for file in self.files if file.is_relative_to(move.old)]:
            return any(os.path.isfile(move.path(str(file))) for file in moved)
        return self.keeps_layout(move, folder)


def earlier_folder(typed: Invocation, command: tuple[str, ...], folder: Path) -> Path | None:
    """Works out where a run folder was, for a release that did not record it."""
    words = [part for word in command for part in word.split("=", 1)]
    if "--dir" in words[:-1]:
        return Path(_resolved(typed.cwd, words[words.index("--dir") + 1]))
    if RUNS in folder.parts:
        inside = folder.parts[len(folder.parts) - folder.parts[::-1].index(RUNS) :]
        return Path(typed.cwd, RUNS, *inside)
    return None
