"""Puts a trial's process, with all that it will start, under a tracer of its own."""

import os
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from gpusched._features.files.private.paths import Observer, PathMap
from gpusched._features.files.temporary import with_temporary_files
from gpusched._model.interpreter import python_command
from gpusched._tracing import attaching


def redirect(folders: Mapping[str, str], observer: Observer | None = None) -> None:
    """It lasts as long as the process. Raises OSError with the reason if it cannot be done.

    The observer is pickled, and is called in the tracer's process before each use of a path.
    Without folders, it hears only of the calls that change or lock a file.
    """
    versions = {
        str(each): os.path.join(folder, each.name)
        for path, folder in folders.items()
        for each in with_temporary_files(Path(path))
    }
    attaching.redirect(PathMap(versions, observer), changes_only=not folders)


@cache
def obstacle() -> str | None:
    """Why paths cannot be redirected on this machine, as a process of its own finds out."""
    python, *arguments = python_command(__name__)
    check = subprocess.run([python, "-S", *arguments], capture_output=True, text=True)
    if check.returncode == 0:
        return None
    return check.stderr.strip().rpartition("\n")[2] or f"a test ended with {check.returncode}"


def main() -> None:
    folder, name = os.path.split(os.path.realpath(__file__))
    try:
        redirect({f"/{name}": folder})
    except OSError as error:
        sys.exit(str(error))
    if not os.path.isfile(f"/{name}"):
        sys.exit("a test's path was not redirected")
