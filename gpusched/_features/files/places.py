"""The files of a run, its study and its script, and how paths are shown to its user."""

import fcntl
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gpusched._record.summary import RunSummary
from gpusched._study import compat
from gpusched._study.storage.proxy import storage_url

if TYPE_CHECKING:
    import optuna

_TEMPORARY_NAMES = (
    *("{name}.tmp", "{name}.temp", "{name}.part", "{name}.partial"),
    *("{name}_tmp", ".{name}.tmp", "{stem}.tmp"),
)


def base_of(run: RunSummary) -> str:
    return os.path.realpath(run.invocation.cwd if run.invocation else ".")


def shown(path: object, base: str) -> str:
    return str(path).removeprefix(f"{base}/")


def with_temporary_files(path: Path) -> list[Path]:
    """With the usual names of a file that is written first and then renamed to the path."""
    names = (form.format(name=path.name, stem=path.stem) for form in _TEMPORARY_NAMES)
    return [path, *(each for each in map(path.with_name, names) if not os.path.lexists(each))]


def open_logs(unless_in: Collection[Path]) -> dict[int, str]:
    """By descriptor, the files that this process holds open to add to, such as a CSV table."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            if descriptor > 2 and flags & (os.O_WRONLY | os.O_APPEND) and os.path.isfile(path):
                found[descriptor] = path
    return {
        n: path for n, path in found.items() if not any(map(Path(path).is_relative_to, unless_in))
    }


def storage_files(study: "optuna.Study") -> list[str]:
    """The study's SQLite database or journal, with the files that come and go beside it."""
    storage = compat.storage_of(study)
    if journal := compat.journal_path(storage):
        return [os.path.realpath(journal) + ending for ending in ("", ".lock")]
    if not (url := str(storage_url(storage))).startswith("sqlite"):
        return []
    from sqlalchemy.engine import make_url

    database = os.path.realpath((make_url(url).database or ":memory:").removeprefix("file:"))
    return [database + ending for ending in ("", "-journal", "-wal", "-shm")]
