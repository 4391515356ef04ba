"""The trial's end of its pipe. Any thread or child process of the trial may use it."""

import os
import pickle
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gpusched._model.assignment import FOLLOWER, SUSPENDABLE, assignment
from gpusched._model.errors import GpuschedError
from gpusched._model.events import json_safe
from gpusched._model.messages import (
    Call,
    Deframer,
    Log,
    Message,
    Pause,
    Remark,
    Reply,
    Report,
    frame,
)
from gpusched._model.outcome import STOP_SIGNALS
from gpusched._worker.pickling import dumps

_WITHOUT_WAITING = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_PROMPT_REPLY = 0.02
_PROMPT_READ = 0.5  # a trial that floods its pipe is held up for less than this at a time

# A connection serves one request at a time, so threads and signal handlers need no lock.
_idle: dict[tuple[int, str], list["Wire"]] = {}
_main_pid: int | None = None
_last_step: int | None = None
_signals: tuple[int, int] | None = None


class Wire:
    """Messages over a blocking Unix socket."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever socket.setdefaulttimeout says
        self.socket = connection
        self.descriptors: list[int] = []  # those that came with messages
        self._deframer = Deframer()

    def send(self, message: Message) -> None:
        self.socket.sendall(frame(message), socket.MSG_NOSIGNAL)

    def pending(self) -> Message | None:
        return self._deframer.pop()

    def fill(self) -> None:
        """Read once. Raises ConnectionError if the other end has gone."""
        data, descriptors, _, _ = socket.recv_fds(self.socket, 2**16, 4, socket.MSG_CMSG_CLOEXEC)
        if not data:
            raise ConnectionResetError("the pipe was closed")
        self.descriptors += descriptors
        self._deframer.feed(data)

    def receive(self) -> Message:
        while (message := self.pending()) is None:
            self.fill()
        return message


class Suspended(SystemExit):
    """Unwinds the objective, whose trial goes on from its checkpoint on other GPUs."""


def become_main_process() -> None:
    global _main_pid
    _main_pid = os.getpid()


def watch_signals() -> None:
    """Has Python write each signal's number to a pipe, whoever handles the signal."""
    global _signals
    _signals = _signals or os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(_signals[1], warn_on_full_buffer=False)


def may_have_been_signalled() -> bool:
    """Whether INT, TERM or HUP has come, or other code such as asyncio has ended the watch."""
    assert _signals
    with suppress(OSError):
        is_blind = signal.set_wakeup_fd(-1) != _signals[1]
        return is_blind or not set(os.read(_signals[0], 2**16)).isdisjoint(STOP_SIGNALS)
    return False


def remark(text: str, *, warning: bool = True, topic: str = "") -> None:
    """Tell the run's user, once a run for each topic. The topic is the text unless given."""
    if (given := assignment()) and given.address:
        Client(given.address).post(Remark(json_safe(text), warning, topic))
    else:  # a replay
        print(f"gpusched: {text}", file=sys.stderr)


class Client:
    def __init__(self, address: str) -> None:
        self.address = address

    def call(self, method: str, *args: object, **kwargs: object) -> Any:
        request = Call(method, dumps((args, kwargs)))
        with self._connection() as wire:
            reply = self._exchange(wire, request)
        assert isinstance(reply, Reply)
        value = pickle.loads(reply.value)
        if not reply.ok:
            raise value
        return value

    def post(self, message: Message) -> None:
        """Send without waiting, so that a slow storage does not hold up the GPU."""
        if os.environ.get(FOLLOWER):  # rank 0 speaks for the trial
            return
        with self._connection() as wire:
            self._send(wire, message)
        if os.environ.get(SUSPENDABLE):
            self._pause_after(message)
        if os.getpid() != _main_pid:
            self.call("flush")  # or the parent's next request could overtake this message

    def should_prune(self) -> bool:
        if not (verdict := bool(self.call("should_prune"))) and os.environ.get(SUSPENDABLE):
            self._pause(after_report=False)
        return verdict

    def _pause_after(self, message: Message) -> None:
        global _last_step
        if isinstance(message, Report):
            _last_step = message.step
            self._pause(after_report=True)
        elif isinstance(message, Log) and message.step == _last_step:
            self._pause(after_report=False)

    def _pause(self, after_report: bool) -> None:
        with self._connection() as wire:
            reply = self._exchange(wire, Pause(after_report))
        if isinstance(reply, Reply) and not reply.ok:
            raise Suspended("gpusched: the trial goes on from its checkpoint, on other GPUs")

    def _exchange(self, wire: Wire, request: Message) -> Message:
        self._send(wire, request)
        self._wait_until(wire, select.POLLIN, _PROMPT_REPLY)
        return wire.receive()

    def _send(self, wire: Wire, message: Message) -> None:
        rest = memoryview(frame(message))
        while rest:
            try:
                rest = rest[wire.socket.send(rest, _WITHOUT_WAITING) :]
            except BlockingIOError:
                self._wait_until(wire, select.POLLOUT, _PROMPT_READ)

    def _wait_until(self, wire: Wire, event: int, own_seconds: float) -> None:
        """Waits for the pipe. Only a long wait pauses the time limit, so a loop can time out."""
        poll = select.poll()
        poll.register(wire.socket, event)
        if not poll.poll(own_seconds * 1000):
            with _time_limit_paused(self.address):
                poll.poll()

    @contextmanager
    def _connection(self) -> Iterator[Wire]:
        idle = _idle.setdefault((os.getpid(), self.address), [])
        try:
            wire, fresh = idle.pop(), False
        except IndexError:
            wire, fresh = Wire(socket.socket(socket.AF_UNIX)), True
        try:
            if fresh:
                wire.socket.connect("\0" + self.address)
            yield wire
        except BaseException as error:
            wire.socket.close()  # it may hold half a message
            if not isinstance(error, ConnectionError):
                raise
            raise GpuschedError(
                "This trial's scheduler cannot be reached: the trial has ended, or this process "
                "is on another machine. Pass plain values (trial.params) instead of the trial."
            ) from None
        idle.append(wire)


def waiting_address(address: str) -> str:
    """Names the supervisor's socket, a connection to which pauses the attempt's time limit."""
    return f"\0{address}-waiting"


@contextmanager
def _time_limit_paused(address: str) -> Iterator[None]:
    with socket.socket(socket.AF_UNIX) as connection:
        # Only the main thread may pause it: another could not resume it if the GIL were stuck.
        if threading.current_thread() is threading.main_thread():
            connection.connect_ex(waiting_address(address))  # refused if there is no time limit
        try:
            yield
        finally:
            with suppress(OSError):  # a child that was forked meanwhile has a copy
                connection.shutdown(socket.SHUT_RDWR)
