"""Notes the numbered paths that the user's code asks about, such as another trial's checkpoint.

The kernel cannot show these calls without slowing every import and data loader.
"""

import os
import re
import sys
from typing import Any

from gpusched._model.installed import is_installed_file

_ASK_FOR_OTHERS = ("genericpath", "pathlib")
_MOST_SHAPES, _MOST_OF_A_SHAPE = 200, 20  # a data set has many files, but few shapes

_by_shape: dict[str, set[str]] = {}


def shape(path: str) -> str:
    """What paths have in common that differ only in their numbers."""
    return re.sub(r"[0-9a-f]{8,}|\d+", "0", path)


def watch() -> None:
    """Replaces `os.stat`, on which `os.path.exists` and `Path.exists` rest."""
    original = os.stat

    def stat(path: Any, *args: Any, **kwargs: Any) -> os.stat_result:
        caller = sys._getframe().f_back
        while caller and str(caller.f_globals.get("__name__")).startswith(_ASK_FOR_OTHERS):
            caller = caller.f_back
        if caller and not is_installed_file(caller.f_code.co_filename):
            note(path)
        return original(path, *args, **kwargs)

    stat.__module__, stat.__qualname__ = "os", "stat"  # for pickle
    for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        functions.add(stat)
    setattr(os, "stat", stat)  # noqa: B010


def note(path: object) -> None:
    if isinstance(path, str | os.PathLike) and len(_by_shape) < _MOST_SHAPES:
        name = os.fsdecode(path)
        if re.search(r"\d", name) and "\0" not in name:
            paths = _by_shape.setdefault(shape(name), set())
            if len(paths) < _MOST_OF_A_SHAPE:
                paths.add(os.path.abspath(name))


def noted() -> list[str]:
    """The paths so far, with their symbolic links resolved."""
    return [os.path.realpath(path) for paths in [*_by_shape.values()] for path in [*paths]]
