"""Chooses the files and folders that become private after a clash.

These are guesses. A wrong one costs a further clash, or some needless links.
"""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from gpusched._features.files import trees
from gpusched._features.files.lookups import shape
from gpusched._features.files.places import shown, with_temporary_files
from gpusched._features.files.sharing.writes import Writer
from gpusched._record.atomic import write_atomically
from gpusched._tracing.views import is_within

_MOST_FILES = 10_000  # in a private folder, since each attempt gets a link to each
_MOST_FORESEEN = 50


def numbered_part(path: str, rivals: Collection[Writer]) -> str | None:
    """The path, or the folder that a rival has made for it, if that name ends in a number."""
    folder = os.path.dirname(path)
    if folder[-1].isdigit() and any(folder in rival.writes for rival in rivals):
        return folder
    return path if Path(path).stem[-1:].isdigit() else None


class Roots:
    """The private paths. None lies in another."""

    def __init__(
        self, file: Path, base: str, protected: Collection[str], locked: Collection[str]
    ) -> None:
        """`file` keeps them for later calls. No root may hold a protected or a locked path."""
        self._file, self._base, self._protected, self._locked = file, base, protected, locked
        names = os.fsdecode(file.read_bytes()).split("\0")[:-1] if file.exists() else []
        self.paths = [*filter(self._is_allowed, (os.path.join(base, name) for name in names))]

    def around(self, path: str) -> str | None:
        return next((root for root in self.paths if is_within(path, root)), None)

    def add(self, path: str, rivals: Collection[Writer]) -> str | None:
        """Makes the path private, and returns its root. None if it cannot be."""
        if (root := self._root_for(path, rivals)) is None:
            return None
        paths = self.paths
        for each in [root, *self._foreseen(path, rivals)]:
            for new in map(str, with_temporary_files(Path(each))):
                if not any(is_within(new, old) for old in paths):
                    paths = [*(old for old in paths if not is_within(old, new)), new]
        names = "".join(f"{shown(each, self._base)}\0" for each in paths)  # a project may move
        write_atomically(self._file, os.fsencode(names))
        self.paths = paths
        return root

    def _root_for(self, path: str, rivals: Collection[Writer]) -> str | None:
        """The folder is taken if more names are likely to clash in it, as in `checkpoint-500`."""
        folder, choices = os.path.dirname(path), []
        if numbered := numbered_part(path, rivals):
            choices.append(os.path.dirname(numbered))
        if any(os.path.dirname(root) == folder for root in self.paths):
            choices.append(folder)
        return next(filter(self._is_allowed, [*choices, path]), None)

    def _is_allowed(self, root: str) -> bool:
        if any(is_within(path, root) for path in (*self._protected, *self._locked)):
            return False
        try:
            return all(count < _MOST_FILES for count, _ in enumerate(trees.entries(Path(root))))
        except OSError:
            return False

    def _foreseen(self, path: str, rivals: Iterable[Writer]) -> list[str]:
        """The other files of the rivals that every trial is likely to write."""

        def is_likely(other: str) -> bool:
            own_part = other.removeprefix(os.path.commonpath([path, other]))
            is_alike = shape(other) == shape(path)
            return is_alike or not re.search(r"\d", os.path.splitext(own_part)[0])

        written = (p for rival in rivals for p, write in [*rival.writes.items()] if write.replaces)
        files = (other for other in written if os.path.isfile(other) and is_likely(other))
        found = [file for file in files if os.path.getsize(file) and self._is_allowed(file)]
        return found[:_MOST_FORESEEN]
