"""Stands between a study and its storage during a run, and waits out a database that is away."""

import math
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from optuna import Study
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.trial import FrozenTrial

from gpusched._model.errors import StorageFailed, one_line
from gpusched._model.events import Waiting
from gpusched._model.text import hide_url_passwords
from gpusched._record.recorder import Recorder
from gpusched._study import compat
from gpusched._worker.remote import STORAGE_METHODS

Interceptor = Callable[..., Any]
"""Called with a method's name and arguments, in the method's place."""
_PASSING = (
    *("OperationalError", "InterfaceError", "TimeoutError", "ConnectionError"),
    "PendingRollbackError",  # Optuna has tried again on the connection that it had just lost
)
_LASTING = re.compile(r"no such (table|column)|disk is full|No space left|readonly|malformed")
# The proxy is away, or its database is: of that, only the text comes through.
_PASSING_BEHIND_PROXY = re.compile(r"StatusCode.UNAVAILABLE|OperationalError|during the commit")
_LONGEST_PAUSE = 5.0


class StorageProxy:
    """Passes for the storage in type checks, and pickles as it: callbacks often save the study."""

    def __init__(self, storage: BaseStorage, interceptor: Interceptor) -> None:
        self.real = storage
        self.view: Callable[[list[FrozenTrial]], list[FrozenTrial]] | None = None
        self._viewer = threading.get_ident()  # the study's thread: others see all trials
        self.every_trial = partial(interceptor, "get_all_trials")
        for name in (STORAGE_METHODS - {"get_all_trials"}) | {compat.STALE_TRIALS_METHOD}:
            if hasattr(storage, name):
                setattr(self, name, partial(interceptor, name))

    def get_all_trials(self, *args: object, **kwargs: object) -> list[FrozenTrial]:
        trials: list[FrozenTrial] = self.every_trial(*args, **kwargs)
        return self.view(trials) if threading.get_ident() == self._viewer and self.view else trials

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.real]),)


def real_storage(study: Study) -> BaseStorage:
    """The study's own, whether or not a run stands in between."""
    storage: Any = compat.storage_of(study)
    return storage.real if type(storage) is StorageProxy else storage


def is_in_memory(storage: object) -> bool:
    return isinstance(storage, InMemoryStorage)


def is_sqlite(storage: object) -> bool:
    return (storage_url(storage) or "").startswith("sqlite")


def is_private(storage: object) -> bool:
    """In memory, if only as a database there, so that no other process can reach it."""
    url = storage_url(storage) or ""
    has_no_file = ":memory:" in url or url.partition("?")[0].endswith("//")
    return is_in_memory(storage) or (is_sqlite(storage) and has_no_file)


def storage_url(storage: object) -> str | None:
    """Returns a database's URL, with its password."""
    url: str | None = getattr(compat.backend_of(storage), "url", None)
    return url


def storage_label(storage: object) -> str | None:
    """Where a study is kept, without a password. None for memory."""
    if is_in_memory(storage):
        return None
    place = storage_url(storage) or compat.journal_path(storage)
    return hide_url_passwords(str(place or type(compat.backend_of(storage)).__name__))


def _root(error: BaseException) -> BaseException:
    """Returns the driver's own error, which Optuna and SQLAlchemy both wrap."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _is_passing(error: BaseException | None) -> bool:
    while error is not None:
        if any(kind.__name__ in _PASSING for kind in type(error).__mro__):
            return not _LASTING.search(str(error))
        if any(kind.__name__ == "RpcError" for kind in type(error).__mro__):
            return bool(_PASSING_BEHIND_PROXY.search(str(error)))
        error = error.__cause__
    return False


class RetryingStorage:
    """Retries single storage calls, so that the sampler never sees the outage."""

    def __init__(self, storage: BaseStorage, recorder: Recorder | None) -> None:
        """Without a recorder there is nowhere to explain a wait, so errors are raised."""
        self._storage, self._recorder = storage, recorder
        self._giving_up = threading.Event()
        self._given_up: str | None = None
        self._last_chance = math.inf

    def give_up(self) -> None:
        """The run is being stopped: after one more failure, try no further."""
        self._last_chance = min(self._last_chance, time.monotonic() + 1)
        self._giving_up.set()

    def wait(self, seconds: float, reason: str) -> None:
        """Sleeps for a caller that waits for another node. Raises soon after `give_up`."""
        if not self._giving_up.is_set():
            self._giving_up.wait(seconds)
        elif time.monotonic() < self._last_chance:
            time.sleep(seconds)
        else:
            raise StorageFailed(f"The study's storage is not available: {reason}")

    def __call__(self, method: str, *args: object, **kwargs: object) -> Any:
        if self._recorder is None:
            return getattr(self._storage, method)(*args, **kwargs)
        pause, waited = 0.1, False
        while self._given_up is None:
            try:
                result = getattr(self._storage, method)(*args, **kwargs)
            except Exception as error:
                reason = self._reason(error, self._recorder)
            else:
                if waited:
                    self._recorder.write(Waiting({}))
                return result
            if not waited:
                self._recorder.write(Waiting({"storage": reason}))
            if self._giving_up.wait(pause):
                self._given_up = reason
            pause, waited = min(pause * 2, _LONGEST_PAUSE), True
        raise StorageFailed(f"The study's storage is not available: {self._given_up}")

    @staticmethod
    def _reason(error: Exception, recorder: Recorder) -> str:
        """Raises unless the error is worth waiting out."""
        reason: str = recorder.secrets.hide(one_line(_root(error)))
        if _is_passing(error):
            return reason
        if isinstance(error, OSError) or _LASTING.search(reason):
            raise StorageFailed(f"The study's storage failed: {reason}") from error
        raise error
