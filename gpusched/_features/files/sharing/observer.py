"""The scheduler's threads that hear what attempts are about to do to files."""

import os
import pickle
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from gpusched._model.messages import peer_user
from gpusched._tracing.notifications import answer_next
from gpusched._tracing.views import Use

OnUses = Callable[[list[Use] | None], None]
"""Gets the uses of one system call before it runs, or None if they cannot be seen."""

_LONGEST_MESSAGE = 2**16
_CLOSE_SECONDS = 2.0


class Blocked(Exception):
    """Raised by an `OnUses`. The call never runs, and its attempt waits until it is killed."""


class Observer:
    """Has a thread for each running attempt, so that one's backup holds up no other."""

    def __init__(self) -> None:
        self.address = f"gpusched-files-{secrets.token_hex(12)}"
        self.attempts: dict[str, OnUses] = {}  # by the token with which each connects
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(True)
        self._socket.bind("\0" + self.address)
        self._socket.listen(socket.SOMAXCONN)
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)  # counts the threads that wait beyond the first
        self._is_closed = False
        self._add_thread()

    def close(self) -> None:
        """Waits for the threads, which would keep a later `optimize` call from forking."""
        self._is_closed = True
        for _ in self._threads:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as waker:
                waker.connect_ex("\0" + self.address)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self._socket.close()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._accept, name="gpusched-files", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                connection, _ = self._socket.accept()
            except OSError:  # out of descriptors, until another attempt ends
                time.sleep(0.1)
                continue
            if not (self._is_closed or self._idle.acquire(blocking=False)):
                self._add_thread()
            with connection, suppress(ConnectionError):
                if peer_user(connection) == os.geteuid():
                    connection.setblocking(True)
                    self._serve(connection)
            self._idle.release()

    def _serve(self, connection: socket.socket) -> None:
        token, listeners, _, _ = socket.recv_fds(connection, 64, 1, socket.MSG_CMSG_CLOEXEC)
        try:
            if (on_uses := self.attempts.get(token.decode())) is None:
                return
            while listeners and answer_next(listeners[0], on_uses):
                pass
            while message := connection.recv(_LONGEST_MESSAGE):
                on_uses(pickle.loads(message))
                connection.send(b"!", socket.MSG_NOSIGNAL)
        except Blocked:
            hangup = select.poll()
            hangup.register(listeners[0] if listeners else connection, 0)
            hangup.poll()
        finally:
            for listener in listeners:
                os.close(listener)
