"""Where a run and its study lie, and how paths are shown to its user."""

import os
from typing import TYPE_CHECKING

from gpusched._record.summary import RunSummary
from gpusched._study import compat
from gpusched._study.storage.proxy import storage_url

if TYPE_CHECKING:
    import optuna


def base_of(run: RunSummary) -> str:
    return os.path.realpath(run.invocation.cwd if run.invocation else ".")


def shown(path: object, base: str) -> str:
    return str(path).removeprefix(f"{base}/")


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
