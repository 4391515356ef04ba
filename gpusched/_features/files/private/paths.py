"""The view of a trial whose private paths stand for its own versions."""

import os
from collections.abc import Callable, Mapping, Sequence

from gpusched._tracing.views import Use, View

Observer = Callable[[list[Use]], object]


def _translate(path: str, table: Mapping[str, str], prefixes: tuple[str, ...]) -> str:
    if path.startswith(prefixes):
        for old, new in table.items():
            if path == old or path.startswith(old + "/"):
                return new + path[len(old) :]
    return path


class PathMap(View):
    def __init__(self, versions: Mapping[str, str], observer: Observer | None = None) -> None:
        """The place of each private path's version. Neither has a symbolic link in it."""
        self._versions, self._observer = dict(versions), observer
        self._originals = {version: path for path, version in versions.items()}
        self._private, self._stored = tuple(versions), tuple(self._originals)
        self._parents = set(map(os.path.dirname, versions))

    def find(self, path: str) -> str:
        return _translate(path, self._versions, self._private)

    def shown(self, place: str) -> str:
        return _translate(place, self._originals, self._stored)

    def prepare(self, uses: Sequence[Use]) -> list[str] | None:
        if self._observer:
            self._observer(list(uses))
        return super().prepare(uses)

    def listing(self, folder: str) -> dict[str, str] | None:
        if folder not in self._parents:
            return None
        private = [path for path in self._private if os.path.dirname(path) == folder]
        names = [*os.listdir(self.find(folder)), *map(os.path.basename, private)]
        return {name: self.find(os.path.join(folder, name)) for name in names}
