"""The part in a trial's process: redirects its private paths, and has its writes observed."""

import json
import os
import pickle
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

from gpusched._features.files import lookups
from gpusched._features.files.redirection import PathMap
from gpusched._tracing import attaching
from gpusched._tracing.calls import place_of
from gpusched._tracing.seccomp import install_listener
from gpusched._tracing.syscalls import Effect
from gpusched._tracing.views import Use, is_within
from gpusched._worker import patches

VERSIONS = "GPUSCHED_PRIVATE"  # as JSON, the place of each path that --private names
OBSERVER = "GPUSCHED_OBSERVER"  # as JSON, the arguments of a Reporter


@dataclass
class IsolateFiles:
    logs: dict[int, str]  # by descriptor, the files that the script holds open

    @contextmanager
    def around(self, trial: object) -> Iterator[None]:
        places = json.loads(os.environ.pop(VERSIONS, "{}"))
        observer = os.environ.pop(OBSERVER, None)
        reporter = Reporter(*json.loads(observer)) if observer else None
        logs = tuple(n for n, path in self.logs.items() if place_of(os.getpid(), n) == path)
        if reporter and not (places or reporter.places):
            reporter.observe_writes(logs)
        elif places := places | (reporter.places if reporter else {}):
            attaching.redirect(PathMap(places, reporter), logs=logs)
        with reporter.reporting_lookups() if reporter else nullcontext():
            yield


class Reporter:
    """Shows an attempt's uses of paths to the scheduler, and waits until they may go ahead."""

    def __init__(self, address: str, token: str, places: dict[str, str]) -> None:
        """`places`: where the attempt has its version of each path that has become private."""
        self._address, self._token, self.places = address, token, places
        self._connection: socket.socket | None = None
        self._reported: set[tuple[str, Effect]] = set()

    def observe_writes(self, logs: tuple[int, ...]) -> None:
        """Uses a seccomp listener, or else a tracer. With neither, the scheduler is told."""
        try:
            listener = install_listener(logs=logs)
        except OSError:
            try:
                attaching.redirect(PathMap({}, self), changes_only=True, logs=logs)
            except OSError:
                self._report(None)
        else:
            self._connect([listener]).close()
            os.close(listener)

    @contextmanager
    def reporting_lookups(self) -> Iterator[None]:
        patches.enable_here("lookups")
        try:
            yield
        except FileNotFoundError as error:
            lookups.note(error.filename)
            raise
        finally:
            for path in lookups.noted():
                if not any(is_within(path, private) for private in self.places):
                    self._report([Use(path, Effect.LOOK, os.getpid())])

    def __call__(self, uses: list[Use]) -> None:
        """Called in the tracer's process, before each system call that uses a path."""
        if any(map(self._is_news, uses)):
            self._report(uses)

    def _is_news(self, use: Use) -> bool:
        if use.effect.is_observed:
            return True
        is_private = any(
            is_within(use.path, path)
            or (use.effect == Effect.LIST and use.path == os.path.dirname(path))
            for path in self.places
        )
        if not is_private or (use.path, use.effect) in self._reported:
            return False
        self._reported.add((use.path, use.effect))
        return True

    def _report(self, uses: list[Use] | None) -> None:
        with suppress(ConnectionError):  # the scheduler has died, and the attempt is being ended
            self._connection = self._connection or self._connect([])
            self._connection.send(pickle.dumps(uses), socket.MSG_NOSIGNAL)
            self._connection.recv(1)

    def _connect(self, descriptors: Collection[int]) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.setblocking(True)
        connection.connect("\0" + self._address)
        socket.send_fds(connection, [self._token.encode()], descriptors)
        return connection
