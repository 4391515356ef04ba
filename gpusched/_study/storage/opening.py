"""Opens a storage from what is typed, at the same moment as other nodes do."""

import importlib.util
import json
import os
import random
import re
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar
from urllib.parse import urlsplit

import optuna
from optuna.storages import BaseStorage
from optuna.storages.journal import JournalFileBackend, JournalFileSymlinkLock

from gpusched._model.errors import SetupError, one_line
from gpusched._model.text import Secrets
from gpusched._study.system_attrs import counted_trials

T = TypeVar("T")

_LOST_A_RACE = re.compile(r"already exists|duplicate (key|entry)|unique constraint|deadlock", re.I)
_TRIES = 20
# Without these, a server that has vanished holds up a call for a quarter of an hour or more.
_LIBPQ_LIMITS = {"connect_timeout": 20, "keepalives_idle": 20, "tcp_user_timeout": 60_000}


class _JournalLock(JournalFileSymlinkLock):
    def __init__(self, path: str) -> None:
        self._journal = os.path.abspath(path)  # a relative link would dangle
        super().__init__(self._journal)

    def acquire(self) -> bool:
        """Takes the lock, and mends a line that a dying node has torn: Optuna would not."""
        super().acquire()
        with suppress(OSError), open(self._journal, "r+b") as file:
            mend_last_line(file)
        return True

    def release(self) -> None:
        with suppress(RuntimeError):  # taken from a frozen node, whose line is written all the same
            super().release()


def open_storage(place: str) -> BaseStorage:
    """A database URL, the address of a gRPC proxy, or the path of a journal file."""
    try:
        if place.startswith("grpc://"):
            return _proxy(place)
        if "://" in place:
            return optuna.storages.get_storage(despite_races(lambda: _database(place)))
        path = os.path.abspath(place)
        _check_journal(path)
        return optuna.storages.JournalStorage(JournalFileBackend(path, _JournalLock(path)))
    except Exception as error:
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        message = f"The storage {place} cannot be opened: {one_line(error)}"
        raise SetupError(Secrets({"url": place}).hide(message)) from None


def despite_races(open_database: Callable[[], T]) -> T:
    """Opens a database, and tries again if another node was making its tables meanwhile."""
    for _ in range(_TRIES - 1):
        try:
            return open_database()
        except Exception as error:
            if not _LOST_A_RACE.search(f"{error} {error.__cause__}"):
                raise
        time.sleep(random.SystemRandom().uniform(0.05, 0.5))
    return open_database()


def _database(url: str) -> BaseStorage:
    scheme, _, rest = url.partition("://")
    if scheme in ("postgresql", "postgres"):  # SQLAlchemy's default driver depends on its release
        drivers = [name for name in ("psycopg2", "psycopg") if importlib.util.find_spec(name)]
        if not drivers:
            raise ImportError("there is no PostgreSQL driver; pip install psycopg2-binary")
        scheme = f"postgresql+{drivers[0]}"
    options: dict[str, Any] = {}
    if scheme.startswith("postgresql+psycopg"):
        options["connect_args"] = {k: v for k, v in _LIBPQ_LIMITS.items() if f"{k}=" not in rest}
    return optuna.storages.RDBStorage(f"{scheme}://{rest}", engine_kwargs=options)


def _proxy(url: str) -> BaseStorage:
    address = urlsplit(url)
    if not (address.hostname and address.port):
        raise ValueError("a proxy's address is grpc://HOST:PORT")
    if not hasattr(optuna.storages, "GrpcStorageProxy"):
        raise ImportError("the gRPC proxy needs Optuna 4.2 or later")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        proxy = optuna.storages.GrpcStorageProxy(host=address.hostname, port=address.port)
    proxy.wait_server_ready(_LIBPQ_LIMITS["connect_timeout"])
    return proxy


def _is_torn(file: IO[bytes]) -> bool:
    size = os.fstat(file.fileno()).st_size
    return size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"


def mend_last_line(file: IO[bytes]) -> None:
    """Half a line is cut off. One that only lacks its end, as an editor may leave it, is ended."""
    if _is_torn(file):
        (last,) = deque(file, maxlen=1)
        try:
            json.loads(last)
        except ValueError:
            file.truncate(file.tell() - len(last))
        else:
            file.write(b"\n")


def _check_journal(path: str) -> None:
    with suppress(FileNotFoundError), open(path, "r+b") as file:
        if file.read(11) not in (b"", b'{"op_code":'):
            raise ValueError("it is no Optuna journal")
        if _is_torn(file):  # taking the lock mends it, or waits for whoever is writing that line
            lock = _JournalLock(path)
            lock.acquire()
            lock.release()


def trials_counted_in(place: str, study_name: str) -> int:
    """How much of a whole study's budget is used; nothing if there is no such study yet."""
    storage = open_storage(place)
    try:
        study_id = storage.get_study_id_from_name(study_name)
    except KeyError:
        return 0
    return counted_trials(storage.get_all_trials(study_id, deepcopy=False))
