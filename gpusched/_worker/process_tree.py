"""Watching and ending a process's descendants. Only processes found here are ever signalled."""

import ctypes
import fcntl
import math
import os
import select
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

DUMP_SIGNAL = signal.SIGRTMIN + 7  # a trial answers it with its threads' stacks

_READ_SIZE = 2**16  # all that a pipe holds
_KILL_EVERY = 0.01
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
libc = ctypes.CDLL(None)
_prctl, flush_c_streams = libc.prctl, libc.fflush  # looked up once, not in each trial


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


@contextmanager
def dying_on_hangup(connection: socket.socket) -> Iterator[None]:
    """SIGIO ends this process if the other end closes, or writes, during the block."""
    flags = fcntl.fcntl(connection, fcntl.F_GETFL)
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, flags | os.O_ASYNC)
    yield
    fcntl.fcntl(connection, fcntl.F_SETFL, flags)


def reap() -> tuple[dict[int, int], bool]:
    """The exit codes of the children that have ended, and whether any child is left."""
    ended: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return ended, False
        if pid == 0:
            return ended, True
        ended[pid] = os.waitstatus_to_exitcode(status)


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def any_in_session(session: int) -> bool:
    for process in descendants():
        with suppress(OSError):
            if os.getsid(process.pid) == session:
                return True
    return False


def orphans() -> list[psutil.Process]:
    """Finds the trials of a killed supervisor: children outside gpusched's own session."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error, OSError):
            if os.getsid(child.pid) != os.getsid(0):
                found += [child, *child.children(recursive=True)]
    return found


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def terminate_descendants() -> None:
    processes = descendants()
    send(processes, signal.SIGTERM)
    send(processes, signal.SIGCONT)  # a stopped process cannot act on TERM


def die_of(number: int) -> None:
    """Dies of a signal that was put off until the children had ended."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def anonymous_file() -> int:
    """A file that vanishes with its last descriptor, whatever kills its holders."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("gpusched")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Children:
    """The loop that supervises this process's children: call `serve` for as long as it matters."""

    def __init__(self) -> None:
        self.readers: dict[int, Callable[[bytes], object]] = {}  # by pipe, until its end
        self.any_left = True
        self.kill_at = math.inf
        self._to_kill = descendants
        self._exit_codes: dict[int, int] = {}
        self._wakeup, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)

    def serve(self, timeout: float, others: Collection[int] = ()) -> set[int]:
        """Waits for a signal, a child's end or something to read; then reaps, and feeds `readers`.

        Returns the descriptors that could be read. `others` are the caller's to read.
        """
        until_kill = self.kill_at - time.monotonic()
        if until_kill <= 0 and self.any_left:
            send(self._to_kill(), signal.SIGKILL)
        timeout = min(timeout, max(until_kill, _KILL_EVERY))
        ready = _readable([self._wakeup, *self.readers, *others], timeout)
        if self._wakeup in ready:
            os.read(self._wakeup, _READ_SIZE)
        ended, self.any_left = reap()
        self._exit_codes |= ended
        if ended and self.readers:
            ready |= _readable(self.readers, 0)  # what they wrote last
        for pipe, reader in list(self.readers.items()):
            if pipe in ready:
                if data := os.read(pipe, _READ_SIZE):
                    reader(data)
                else:
                    del self.readers[pipe]
        return ready

    def take_exit_codes(self) -> dict[int, int]:
        """By pid, of the children that have ended since the last call."""
        codes, self._exit_codes = self._exit_codes, {}
        return codes

    def kill_after(
        self, grace: float, whom: Callable[[], list[psutil.Process]] = descendants
    ) -> None:
        """From then on, `serve` sends KILL. An earlier time that was set before stands."""
        self.kill_at, self._to_kill = min(self.kill_at, time.monotonic() + grace), whom

    def reset(self) -> None:
        """Forgets the last children, before the next are started."""
        self.readers, self.kill_at, self._exit_codes = {}, math.inf, {}

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        os.close(self._wakeup)
        os.close(self._wakeup_writer)


def _readable(descriptors: Iterable[int], timeout: float) -> set[int]:
    poll = select.poll()  # not `selectors`: after a fork, each page touched is copied
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(max(timeout, 0) * 1000)}
