"""What travels between the scheduler and the processes it starts, and how it is framed."""

import signal
import socket
import struct
from functools import reduce
from operator import or_
from typing import Any

import msgspec
from msgspec import Struct

from gpusched._model.errors import GpuschedError
from gpusched._model.outcome import EXIT_ADVICE, Outcome, failure, signal_name
from gpusched._model.units import show_size

MAX_MESSAGE = 256 * 2**20


class Message(Struct, tag=True, array_like=True):
    """Each direct subclass in this file is a kind of message."""


# ---- on a trial's pipe ----


class Call(Message):
    """A method of the trial, study or storage. Answered by a Reply."""

    method: str
    arguments: bytes  # pickled


class Reply(Message):
    ok: bool
    value: bytes  # the pickled result, or exception


class Report(Message):
    step: int
    value: float


class Log(Message):
    step: int
    metrics: dict[str, float]


class Remark(Message):
    """A notice for the run's user. Of those with the same topic, only the first is shown."""

    text: str
    warning: bool
    topic: str


class Pause(Message):
    """Says that a suspendable trial could stop here. A Reply that is not ok makes it stop."""

    after_report: bool


class Result(Message):
    outcome: Outcome
    at: float  # on the machine's monotonic clock
    errors: str = ""  # the whole messages of the exception and of those that led to it
    late_imports: tuple[str, ...] = ()
    cpu_only: tuple[str, ...] = ()  # the loaded frameworks that were built without GPU support
    signalled: bool = False  # the trial's own handler may have had INT, TERM or HUP


# ---- to and from a template ----


class Fork(Message):
    """Fork, and let the copy serve the socket that comes with this message."""


class Preload(Message):
    modules: tuple[str, ...]
    threads: int


class Preloaded(Message):
    unsafe_package: str | None  # the first whose import rules out a fork


class Launch(Message):
    """Start one attempt, and keep it until its whole tree is dead."""

    environment: dict[str, str]
    address: str  # of the attempt's pipe
    threads: int
    output_path: bytes
    log_limit: int
    grace: float
    timeout: float | None
    announce_output: bool
    secrets: dict[str, str] = {}  # with their placeholders; the storage's is in no variable


class Started(Message):
    """The attempt has its process. It is sent again whenever the deadline has moved."""

    pid: int
    deadline: float  # monotonic; infinite without a timeout


class Printed(Message):
    """The attempt has written output lately."""


class Stop(Message):
    grace: float
    dump_stacks: bool = False


class Ended(Message):
    status: int | None  # the exit status, minus the signal, or None if it is not known
    timed_out_at: float | None = None
    stacks: str = ""
    output_tail: str = ""
    oom_killed: bool | None = None  # whether the kernel killed for memory during the attempt
    survivors: tuple[int, ...] = ()  # pids that outlived SIGKILL
    start_error: str | None = None
    log_error: str | None = None


def without_result(ended: Ended) -> Outcome:
    """The failure of a process that ended before it sent a Result."""
    if ended.start_error:
        return failure("start-failed", f"could not start: {ended.start_error}")
    if ended.status is None:
        return failure("signal", "killed, with the gpusched process that watched over it")
    if ended.status >= 0:
        message = f"exited with status {ended.status} and no result"
        return failure("exit", message, ended.stacks, EXIT_ADVICE)
    message = f"killed by {signal_name(-ended.status)}"
    if ended.status != -signal.SIGKILL:
        return failure("signal", f"{message} ({signal.strsignal(-ended.status)})", ended.stacks)
    if ended.oom_killed:
        return failure("host-oom", f"{message} from the kernel's out-of-memory (OOM) killer")
    if ended.oom_killed is None:
        return failure("signal", f"{message}, possibly from the out-of-memory (OOM) killer")
    return failure("signal", f"{message}, not from the kernel's out-of-memory (OOM) killer")


class PipeError(GpuschedError):
    """A message is too large, or the bytes on a pipe are no message."""


_MAGIC = b"gs"
_HEAD = struct.Struct("!2sI")
_encoder = msgspec.msgpack.Encoder()
_kinds: list[Any] = Message.__subclasses__()
_decoder = msgspec.msgpack.Decoder(reduce(or_, _kinds))


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE:
        raise PipeError(
            f"a message of {show_size(size)} is over the limit of {show_size(MAX_MESSAGE)}; "
            "save large objects in gpusched.current().dir or as artifacts"
        )


def frame(message: Message) -> bytes:
    body = _encoder.encode(message)
    _check_size(len(body))
    return _HEAD.pack(_MAGIC, len(body)) + body


class Deframer:
    """Turns bytes, however they were cut, back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def pop(self) -> Message | None:
        """The next whole message, if one has arrived."""
        if len(self._buffer) < _HEAD.size:
            return None
        magic, size = _HEAD.unpack_from(self._buffer)
        if magic != _MAGIC:
            raise PipeError("the pipe holds bytes that are no message")
        _check_size(size)
        end = _HEAD.size + size
        if len(self._buffer) < end:
            return None
        body = self._buffer[_HEAD.size : end]
        del self._buffer[:end]
        try:
            message: Message = _decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise PipeError(f"the pipe holds a damaged message ({error})") from None
        return message


def peer_user(connection: socket.socket) -> int:
    """The user at the other end, as the kernel vouches."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])
