"""Sees each call that changes a file, by seccomp's user notification: without ptrace.

Reading costs nothing, but no call can be redirected. A process and its descendants can have only
one listener, and their calls fail once that is closed. It needs Linux 5.7.
"""

import errno
import fcntl
import os
import select
import struct
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from gpusched._model.interpreter import python_command
from gpusched._tracing.calls import Call, read_memory
from gpusched._tracing.seccomp import listener_program, notify_of_changes
from gpusched._tracing.syscalls import Effect, syscalls_on, this_machine
from gpusched._tracing.views import Use, View

_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6q"), struct.Struct("QqiI")

_syscalls = cache(lambda: syscalls_on(this_machine()))


def install_listener(with_temporary: bool = False) -> int:
    """The descriptor to answer on, in another process. Raises OSError with the reason.

    `with_temporary`: it also hears of the files that mkstemp and shm_open make.
    """
    return notify_of_changes(with_temporary)


def answer_next(listener: int, on_uses: Callable[[list[Use] | None], bool | None]) -> bool:
    """Waits for a call, and shows it to `on_uses` before it runs. False once no caller is left.

    `on_uses` gets None if the caller's memory may not be read. An OSError from it becomes the
    call's own. If it returns True, the call succeeds without running.
    """
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    if not poll.poll()[0][1] & select.POLLIN:
        return False
    with suppress(FileNotFoundError, InterruptedError):  # a signal has ended the caller's wait
        data = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
        ticket, task, _, number, _, _, *arguments = _NOTIFICATION.unpack(data)
        try:
            uses = _uses(Call(task, _syscalls()[number], arguments))
            is_done, failure = uses != [] and on_uses(uses), 0
        except OSError as error:
            is_done, failure = True, error.errno or errno.EIO
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(ticket, 0, -failure, _CONTINUE * (not is_done)))
    return True


def _uses(call: Call) -> list[Use] | None:
    try:
        uses = [named.use for named in call.paths(View())]
    except PermissionError:
        return None
    return [use for use in uses if use.effect.changes or use.effect == Effect.LOCK]


@cache
def obstacle() -> str | None:
    """Why this process cannot watch its descendants, as a process of its own finds out."""
    python, *arguments = python_command(__name__)
    pipe = subprocess.PIPE
    with subprocess.Popen([python, "-S", *arguments], stdin=pipe, stdout=pipe) as check:
        assert check.stdout
        if (answer := check.stdout.readline().decode()) != "\n":
            return answer.strip() or "a test of seccomp failed"
        try:
            read_memory(check.pid, 0, 1)
        except PermissionError:
            return "one process may not read another's memory here"
    listener_program(False)  # made now, so that forked trials have it
    return None


def main() -> None:
    try:
        install_listener()
    except OSError as error:
        os.write(1, str(error).encode())
    os.write(1, b"\n")
    sys.stdin.read()
