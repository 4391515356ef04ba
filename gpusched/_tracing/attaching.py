"""Puts this process, with all that it will start, under a helper process that serves a view."""

import ctypes
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress

from gpusched._model.interpreter import python_command
from gpusched._tracing.calls import open_memories
from gpusched._tracing.notifications import answer_next
from gpusched._tracing.rewriting import REQUEST_MARK
from gpusched._tracing.seccomp import install_listener, trace_path_calls
from gpusched._tracing.syscalls import syscalls_on, this_machine
from gpusched._tracing.tracer import Tracer
from gpusched._tracing.views import Use, View, error

_SET_PTRACER = 0x59616D61
_REDIRECT, _TRACE, _LISTEN = "redirect", "trace", "listen"
_libc = ctypes.CDLL(None, use_errno=True)


def redirect(view: View, changes_only: bool = False, logs: tuple[int, ...] = ()) -> None:
    """This process sees the view for life. Raises OSError with the reason if it cannot."""
    _start_helper(view, _REDIRECT).close()
    trace_path_calls(changes_only, logs)
    try:
        request(_keep_view)
    except OSError:
        raise OSError("another program watches this one's system calls with seccomp") from None


def trace(view: View) -> None:
    """As `redirect`, for the calls that change files, but slower. It lasts until `detach`."""
    _start_helper(view, _TRACE).close()


def listen(view: View) -> None:
    """As `trace`, without ptrace and for life. The view may refuse or skip a call, not move it."""
    with _start_helper(view, _LISTEN) as channel, open("/proc/self/mem", "rb") as memory:
        listener = install_listener(with_temporary=True)
        socket.send_fds(channel, [b"!"], [listener, memory.fileno()])
        os.close(listener)


def detach() -> None:
    with suppress(OSError):  # the tracer is gone before it can answer
        request(_exit)


def request(change: Callable[[View], View | None]) -> None:
    """The tracer calls `change` with this process's view. It may return the view to use next."""
    data = ctypes.create_string_buffer(b"\0" + pickle.dumps(change))  # to the kernel, no path
    number = next(n for n, call in syscalls_on(this_machine()).items() if call.name == "mkdirat")
    arguments = number, 0, ctypes.addressof(data), len(data), REQUEST_MARK
    if _libc.syscall(*map(ctypes.c_ulong, arguments)):
        raise error(ctypes.get_errno())


def _keep_view(view: View) -> None:
    pass


def _exit(view: View) -> None:
    os._exit(0)


def _start_helper(view: View, mode: str) -> socket.socket:
    this_machine()
    python, *arguments = python_command(__name__)
    ours, theirs = socket.socketpair()
    with theirs:
        subprocess.run([python, "-S", *arguments], stdin=theirs.fileno(), stdout=subprocess.DEVNULL)
    with ours, ours.makefile("rb") as answers:
        if not (pid := answers.readline()):
            raise OSError("the tracer did not start")
        _libc.prctl(_SET_PTRACER, ctypes.c_ulong(int(pid)))  # or Yama would allow ancestors only
        ours.sendall(pickle.dumps((os.getpid(), view, mode)))
        if (answer := answers.readline().decode()) != "\n":
            raise OSError(answer.strip() or "the tracer did not start")
        return ours.dup()


def main() -> None:
    """Says its pid, reads its order, and answers with an empty line or an error."""
    if os.fork():  # the traced process must not have a child that it did not start
        os._exit(0)
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # a process that is told to end may still save
    channel = socket.socket(fileno=0)
    channel.sendall(b"%d\n" % os.getpid())
    pid, view, mode = pickle.load(channel.makefile("rb"))
    if mode == _LISTEN:
        _serve_listener(channel, pid, view)
    else:
        _serve_tracer(channel, pid, view, is_filtered=mode == _REDIRECT)
    os._exit(0)


def _serve_tracer(channel: socket.socket, pid: int, view: View, is_filtered: bool) -> None:
    try:
        tracer = Tracer(pid, view, is_filtered)
    except OSError as failure:
        channel.sendall(f"ptrace is not allowed here ({failure.strerror})\n".encode())
        return
    channel.sendall(b"\n")
    tracer.run()
    view.close()


def _serve_listener(channel: socket.socket, pid: int, view: View) -> None:
    def on_uses(uses: list[Use] | None) -> bool:
        if uses is None:
            view.on_unreadable()
        return bool(uses and view.prepare(uses) is None)

    channel.sendall(b"\n")
    os.dup2(1, 2)  # it lives as long as any daemon of the script's, and must hold no pipe open
    if descriptors := socket.recv_fds(channel, 1, 2)[1]:
        listener, open_memories[pid] = descriptors
        while answer_next(listener, on_uses):
            pass
        view.close()
