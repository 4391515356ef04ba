"""The view of a trial whose private paths stand for its own versions."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from gpusched._model.interpreter import python_command
from gpusched._tracing import attaching
from gpusched._tracing.views import Use, View


def _translate(path: str, table: Mapping[str, str], prefixes: tuple[str, ...]) -> str:
    if path.startswith(prefixes):
        for old, new in table.items():
            if path == old or path.startswith(old + "/"):
                return new + path[len(old) :]
    return path


class PathMap(View):
    def __init__(
        self, versions: Mapping[str, str], observer: Callable[[list[Use]], object] | None = None
    ) -> None:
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


@cache
def obstacle() -> str | None:
    """Why paths cannot be redirected on this machine, as a process of its own finds out."""
    python, *arguments = python_command(__name__)
    check = subprocess.run([python, "-S", *arguments], capture_output=True, text=True)
    if check.returncode == 0:
        return None
    return check.stderr.strip().rpartition("\n")[2] or f"a test ended with {check.returncode}"


def main() -> None:
    try:
        attaching.redirect(PathMap({"/redirected": os.path.realpath(__file__)}))
    except OSError as error:
        sys.exit(str(error))
    if not os.path.isfile("/redirected"):
        sys.exit("a test's path was not redirected")
