"""The server that trials are forked from.

One loop has three roles. The origin is the snapshot or the new interpreter. A template is a fork
of it that has loaded more libraries. A supervisor is a fork of a template that runs attempts, one
at a time, so a trial costs a single fork.
"""

import importlib
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import NoReturn

from gpusched._model.errors import one_line
from gpusched._model.messages import Ended, Fork, Launch, Message, Preload, Preloaded
from gpusched._model.text import known_secrets
from gpusched._record.processes import start_time
from gpusched._worker import process_tree
from gpusched._worker.client import Wire
from gpusched._worker.environ import noting_reads_of_trial_variables
from gpusched._worker.process_tree import DUMP_SIGNAL
from gpusched._worker.start import forking
from gpusched._worker.start.forking import InheritedState
from gpusched._worker.start.supervisor import PreforkedTrial, Supervisor, TimeLimit
from gpusched._worker.thread_pools import ThreadLimit

_EXIT_WAIT = 6.0


class Template:
    def __init__(
        self,
        connection: socket.socket,
        inherited: InheritedState,
        attempt: Callable[[int], None],
        between_trials: Sequence[Callable[[dict[str, str]], None]] = (),
    ) -> None:
        """`attempt` runs in each trial's process, given the descriptor for its stacks."""
        self._wire = Wire(connection)
        self._inherited = inherited
        self._attempt, self._between_trials = attempt, between_trials
        self._scheduler = os.getppid()
        self._scheduler_started = start_time(self._scheduler)
        self._threads = ThreadLimit()
        self._preforked: PreforkedTrial | None = None
        self._secrets = known_secrets()

    def serve(self) -> NoReturn:
        try:
            self._inherited.enter_template()
            self._inherited.before_forking()
            signal.signal(DUMP_SIGNAL, signal.SIG_IGN)  # until a trial can answer it
            self._become_subreaper()
            with suppress(ConnectionError):
                while True:
                    self._handle(self._next_order())
            self._wait_for_children()
        finally:
            os._exit(0)  # the frames above belong to the user's script

    def _become_subreaper(self) -> None:
        process_tree.adopt_orphans()
        self._children = process_tree.Children()

    def _scheduler_lives(self) -> bool:
        """Checks the scheduler's process, since a fork of the script may hold its pipe open."""
        return start_time(self._scheduler) == self._scheduler_started

    def _next_order(self) -> Message:
        descriptor = self._wire.socket.fileno()
        while (order := self._wire.pending()) is None:
            if descriptor in self._children.serve(1.0, [descriptor]):
                self._wire.fill()
            elif not self._scheduler_lives():
                raise ConnectionResetError
            self._kill_orphans()
        return order

    def _kill_orphans(self) -> None:
        if any(self._children.take_exit_codes().values()) and self._children.any_left:
            process_tree.send(process_tree.orphans(), signal.SIGKILL)

    def _wait_for_children(self) -> None:
        self._wire.socket.close()
        if self._preforked:
            self._preforked.close()
        deadline, timeout = time.monotonic() + _EXIT_WAIT, 0.0
        while time.monotonic() < deadline:
            self._children.serve(timeout)
            self._kill_orphans()
            if not self._children.any_left:
                return
            timeout = 0.1

    def _handle(self, order: Message) -> None:
        match order:
            case Fork():
                self._fork(socket.socket(fileno=self._wire.descriptors.pop(0)))
            case Preload():
                with process_tree.dying_on_hangup(
                    self._wire.socket
                ):  # or the run's end would wait for it
                    answer = self._preload(order)
                self._wire.send(answer)
            case Launch():
                self._supervise(order)

    def _fork(self, connection: socket.socket) -> None:
        with suppress(OSError):  # the scheduler sees the socket close
            if forking.fork() == 0:
                self._wire.socket.close()
                self._children.close()
                self._wire = Wire(connection)
                self._become_subreaper()
                return
        connection.close()

    def _preload(self, order: Preload) -> Preloaded:
        self._threads.set_variables(order.threads)
        for name in order.modules:
            if name not in sys.modules:
                # If it raises, the trial will meet the error itself.
                with noting_reads_of_trial_variables() as reads, suppress(BaseException):
                    importlib.import_module(name)
                if reads or forking.cuda_has_started() or forking.fork_unsafe_thread():
                    return Preloaded(name.partition(".")[0])
        self._inherited.before_forking()
        return Preloaded(None)

    def _supervise(self, order: Launch) -> None:
        self._threads.apply(order.threads)
        supervisor = Supervisor(order, self._wire, self._children, self._scheduler_lives)
        with ExitStack() as resources:
            try:
                trial = resources.enter_context(closing(self._take_preforked()))
                limit = resources.enter_context(closing(TimeLimit(order.timeout, order.address)))
                trial.wire.send(order)
            except OSError as error:
                ended = Ended(None, start_error=one_line(error))
            else:
                ended = supervisor.run(trial, limit, self._secrets)
        self._wire.send(ended)
        for step in self._between_trials:  # if one raises, this supervisor ends and is replaced
            step(order.environment)
        with suppress(OSError):
            self._preforked = PreforkedTrial(self._become_trial)

    def _take_preforked(self) -> PreforkedTrial:
        preforked, self._preforked = self._preforked, None
        if preforked and start_time(preforked.pid) is None:  # it was killed
            preforked.close()
            preforked = None
        return preforked or PreforkedTrial(self._become_trial)

    def _become_trial(self, orders: Wire, stacks: int) -> NoReturn:
        status = 1
        try:
            os.setsid()
            process_tree.die_with_parent()
            self._wire.socket.close()
            self._children.close()
            try:
                with orders.socket:
                    launch = orders.receive()
            except ConnectionError:
                os._exit(0)
            assert isinstance(launch, Launch)
            self._threads.apply(launch.threads)
            os.environ.update(launch.environment)
            self._secrets.add(launch.secrets)
            self._inherited.enter_trial()
            self._attempt(stacks)
            status = 0
            self._inherited.leave_trial()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
