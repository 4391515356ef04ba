"""Supervises one attempt: starts it, logs its output, times it, and ends its whole process tree.

The supervisor is the trial's parent and a subreaper, so "no children left" means that the tree is
dead, daemons included. It holds the deadline itself: a busy scheduler cannot delay it.
"""

import math
import os
import signal
import socket
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from typing import NoReturn

from gpusched._model.messages import Ended, Launch, Printed, Started, Stop, peer_user
from gpusched._model.text import Secrets
from gpusched._record.output import OutputLog
from gpusched._worker import process_tree
from gpusched._worker.client import Wire, waiting_address
from gpusched._worker.process_tree import DUMP_SIGNAL
from gpusched._worker.procfs import oom_killed_since, oom_kills, raise_oom_score
from gpusched._worker.tracebacks import users_stacks

_SUSPENDED_AFTER = 2.0  # it is advanced twice a second, unless the whole job was suspended
_LEFTOVER_GRACE = 0.5  # for a trial's daemons, and for trials whose scheduler died
_LATEST_ORDER = 6.0  # after the grace. None comes for a trial that has exited without a result.
_KILL_WAIT = 4.0
_DUMP_WAIT = 0.2
_ANNOUNCE_EVERY = 0.05
_CHECK_EVERY = 0.5
_STACKS_LIMIT = 64_000


class TimeLimit:
    """An attempt's time limit, whose clock stands still while the attempt waits for the scheduler.

    The scheduler cannot keep this account: it may be the one that is suspended.
    """

    def __init__(self, seconds: float | None, address: str) -> None:
        self._looked_at = time.monotonic()
        self.deadline = self._looked_at + (seconds or math.inf)
        self._waiting: dict[int, socket.socket] = {}
        self._listener: socket.socket | None = None
        if seconds:
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(waiting_address(address))
            self._listener.listen(socket.SOMAXCONN)

    @property
    def descriptors(self) -> list[int]:
        return [self._listener.fileno(), *self._waiting] if self._listener else []

    def advance(self, readable: Collection[int]) -> bool:
        """Call it after each wait for `descriptors`. Returns whether the clock has run again."""
        now, stood = time.monotonic(), bool(self._waiting)
        if stood or now - self._looked_at > _SUSPENDED_AFTER:
            self.deadline += now - self._looked_at
        self._looked_at = now
        for descriptor in self._waiting.keys() & readable:
            self._waiting.pop(descriptor).close()
        if self._listener and self._listener.fileno() in readable:
            connection, _ = self._listener.accept()
            if peer_user(connection) == os.geteuid():
                self._waiting[connection.fileno()] = connection
            else:
                connection.close()
        return stood and not self._waiting

    def close(self) -> None:
        for connection in filter(None, [self._listener, *self._waiting.values()]):
            connection.close()


class PreforkedTrial:
    """A trial's process, forked ahead of its order so that a free GPU never waits for a fork."""

    def __init__(self, trial_main: Callable[[Wire, int], NoReturn]) -> None:
        """`trial_main` takes over the child, given its wire and the descriptor for its stacks."""
        with ExitStack() as self._resources:
            self.output, written = map(self._own, os.pipe())
            self.stacks = self._own(process_tree.anonymous_file())
            ours, theirs = map(self._resources.enter_context, socket.socketpair())
            self.pid = os.fork()
            if self.pid == 0:
                ours.close()
                os.dup2(written, 1)
                os.dup2(written, 2)
                os.close(written)
                os.close(self.output)
                trial_main(Wire(theirs), self.stacks)
            theirs.close()
            # Our copy of the write end stays open: the tree's end counts, not the pipe's.
            self._resources = self._resources.pop_all()
        self.wire = Wire(ours)
        raise_oom_score(self.pid)

    def _own(self, descriptor: int) -> int:
        self._resources.callback(os.close, descriptor)
        return descriptor

    def close(self) -> None:
        """A process that is still waiting for its order leaves."""
        self._resources.close()


class Supervisor:
    def __init__(
        self,
        launch: Launch,
        wire: Wire,
        children: process_tree.Children,
        scheduler_lives: Callable[[], bool],
    ) -> None:
        self._launch, self._wire, self._children = launch, wire, children
        self._scheduler_lives = scheduler_lives
        self._abandoned = False
        self._kills_before = oom_kills()
        self._status: int | None = None
        self._timed_out_at: float | None = None
        self._stopping = False
        self._exited_at = math.inf
        self._announce_at = 0.0
        self._check_at = time.monotonic() + _CHECK_EVERY

    def run(self, trial: PreforkedTrial, limit: TimeLimit, secrets: Secrets) -> Ended:
        """Follows a process that has just been given its order."""
        self._pid, self._stacks, self._limit = trial.pid, trial.stacks, limit
        self._tell(Started(self._pid, limit.deadline))
        secrets.add(self._launch.secrets)
        self._log = OutputLog(self._launch.output_path, self._launch.log_limit, secrets)
        self._children.readers[trial.output] = self._on_output
        survivors = self._watch()
        self._children.reset()
        stacks = os.pread(self._stacks, _STACKS_LIMIT, 0).decode(errors="replace")
        killed = oom_killed_since(self._kills_before)
        return Ended(
            self._status,
            timed_out_at=self._timed_out_at,
            stacks=users_stacks(stacks),
            output_tail=self._log.close(),
            oom_killed=killed and self._status == -signal.SIGKILL,
            survivors=survivors,
            log_error=self._log.error,
        )

    def _watch(self) -> tuple[int, ...]:
        """Returns once the tree is dead, or with the pids that cannot be killed."""
        children = self._children
        while True:
            is_timed = self._status is None and not self._stopping
            left = self._limit.deadline - time.monotonic() if is_timed else math.inf
            self._serve(min(max(left, 0.01), _CHECK_EVERY))
            self._status = children.take_exit_codes().get(self._pid, self._status)
            if not children.any_left:
                return ()
            self._log.refresh()
            now = time.monotonic()
            if self._stopping:
                if now >= children.kill_at + _KILL_WAIT:
                    return tuple(process.pid for process in process_tree.descendants())
            elif self._status is not None:
                self._exited_at = min(self._exited_at, now)
                if not self._has_child_at_work(now):
                    self._stop(Stop(min(self._launch.grace, _LEFTOVER_GRACE)))
            elif now >= self._limit.deadline:
                self._timed_out_at = now
                self._stop(Stop(self._launch.grace, dump_stacks=True))

    def _has_child_at_work(self, now: float) -> bool:
        """Whether a trial that ended well has left a child, which may still be saving a result.

        The scheduler ends it after the grace, and says so. A daemon has left the trial's session.
        """
        is_late = now > self._exited_at + self._launch.grace + _LATEST_ORDER
        return self._status == 0 and not is_late and process_tree.any_in_session(self._pid)

    def _on_output(self, data: bytes) -> None:
        self._log.write(data)
        if self._launch.announce_output and time.monotonic() >= self._announce_at:
            self._announce_at = time.monotonic() + _ANNOUNCE_EVERY
            self._tell(Printed())

    def _serve(self, timeout: float) -> None:
        if self._abandoned:
            self._children.serve(timeout)
            return
        while isinstance(order := self._wire.pending(), Stop):
            self._stop(order)
        orders = self._wire.socket.fileno()
        ready = self._children.serve(timeout, [orders, *self._limit.descriptors])
        if self._limit.advance(ready):
            self._tell(Started(self._pid, self._limit.deadline))
        try:
            if orders in ready:
                self._wire.fill()
            elif time.monotonic() >= self._check_at:
                self._check_at = time.monotonic() + _CHECK_EVERY
                if not self._scheduler_lives():
                    raise ConnectionResetError
        except ConnectionError:
            self._abandoned = True
            self._stop(Stop(min(self._launch.grace, _LEFTOVER_GRACE)))

    def _stop(self, order: Stop) -> None:
        self._children.kill_after(order.grace)
        if not self._stopping:
            self._stopping = True
            if order.dump_stacks and self._status is None:
                self._dump_stacks()
            process_tree.terminate_descendants()

    def _dump_stacks(self) -> None:
        os.kill(self._pid, DUMP_SIGNAL)
        size, deadline = 0, time.monotonic() + _DUMP_WAIT
        while time.monotonic() < deadline:
            time.sleep(0.02)
            before, size = size, os.fstat(self._stacks).st_size
            if size and size == before:
                return

    def _tell(self, message: Started | Printed) -> None:
        with suppress(ConnectionError):
            self._wire.send(message)
