"""Tells libraries from the user's own modules."""

import csv
import glob
import os
import sys
from contextlib import suppress
from functools import cache

from gpusched._model.installed import is_installed_file


def is_library_file(path: str) -> bool:
    return is_installed_file(path) or is_in_target_folder(path)


def is_in_target_folder(path: str) -> bool:
    """Whether pip has installed it in another folder of the import path, as with --target."""
    if is_installed_file(path):
        return False
    path = os.path.normpath(path)
    folders = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    return any(path.startswith(folder) and path in _installed_in(folder) for folder in folders)


@cache
def _installed_in(folder: str) -> set[str]:
    files: set[str] = set()
    for record in glob.glob("*.dist-info/RECORD", root_dir=folder):
        with suppress(OSError, ValueError), open(f"{folder}/{record}", encoding="utf-8") as rows:
            files.update(os.path.join(folder, row[0]) for row in csv.reader(rows) if row)
    return files


def entry_script() -> str | None:
    """The file of `__main__`, if it is the user's own."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    is_users = path and path.endswith(".py") and not is_library_file(path)
    return os.path.abspath(str(path)) if is_users else None


def file_of(module: object) -> str | None:
    """Returns a module's file. It avoids getattr, which makes a lazy module load."""
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return path if isinstance(path, str) and os.path.isabs(path) else None


def is_library(name: str) -> bool:
    path = file_of(sys.modules.get(name))
    return path is not None and is_library_file(path) and not name.endswith("__main__")


def is_own(name: str) -> bool:
    path = file_of(sys.modules.get(name))
    is_main = sys.modules.get(name) is sys.modules.get("__main__")
    return path is not None and path.endswith(".py") and not is_library_file(path) and not is_main
