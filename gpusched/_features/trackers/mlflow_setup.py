"""Trials take turns to open an MLflow store or experiment, since the first one creates it."""

import fcntl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from gpusched._model.assignment import assignment

_LOCK = ".gpusched-mlflow"  # in the run folder

_thread = threading.local()  # `has_turn` while this thread holds the lock


@contextmanager
def _turn() -> Iterator[None]:
    with ExitStack() as stack:
        if (given := assignment()) and given.address and not getattr(_thread, "has_turn", False):
            with suppress(OSError):  # A file system may have no locks.
                file = stack.enter_context((Path(given.dir).parents[1] / _LOCK).open("a"))
                fcntl.flock(file, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A fork may share the file.
            _thread.has_turn = True
            stack.callback(setattr, _thread, "has_turn", False)
        yield


def open_databases_in_turn(module: Any) -> None:
    module.SqlAlchemyStore.__init__ = _turn()(module.SqlAlchemyStore.__init__)


def open_folders_in_turn(module: Any) -> None:
    module.FileStore.__init__ = _turn()(module.FileStore.__init__)


def set_experiments_in_turn(mlflow: Any) -> None:
    mlflow.set_experiment = _turn()(mlflow.set_experiment)
