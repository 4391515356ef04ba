"""Sees each call that changes a file, by seccomp's user notification: without ptrace.

Reading costs nothing, but no call can be redirected. A process and its descendants can have only
one listener, and their calls fail once that is closed. It needs Linux 5.7.
"""

import errno
import fcntl
import select
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from gpusched._tracing.calls import Call
from gpusched._tracing.syscalls import syscalls_on, this_machine
from gpusched._tracing.views import Use, View

_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6q"), struct.Struct("QqiI")

_syscalls = cache(lambda: syscalls_on(this_machine()))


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
    return [use for use in uses if use.effect.is_observed]
