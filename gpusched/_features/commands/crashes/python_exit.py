"""Notes how a command's Python programs, and their threads and processes, end. It runs in them.

It serves under every shell, and wherever the program's output goes. `records.py` reads the notes.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FILE = "GPUSCHED_FAILURES"  # /proc/PID/fd/N, where PID is the trial's
SHELLS = ("sh", "dash", "bash", "ash", "busybox", "zsh", "ksh", "mksh")

_SCRIPT_DESCRIPTORS = (255, 10)  # where bash and dash keep their script open
_LONGEST_TRACEBACK = 20_000


def watch() -> None:
    try:
        path = os.environ[FILE]
        callers = _callers(path)
        if not callers:  # The trial gets this one's status.
            return
        _note(path, "start", (_arguments("self"), callers, is_in_background("self")))
    except (OSError, LookupError, ValueError):  # The trial is over, or this is another machine.
        return
    pid = os.getpid()
    atexit.register(_at_exit, path, pid)
    # These skip the exit hooks, which would look like death by a signal.
    for name in ("_exit", "execv", "execve"):
        _note_before(name, path, pid)


def watch_threads(threading: Any) -> None:
    original: Any = getattr(threading, "excepthook", None)  # Python 3.7 has none, and calls none.

    def excepthook(crash: Any) -> None:
        original(crash)
        # Libraries' daemon threads often raise as the program ends.
        if crash.exc_type is not SystemExit and not threading.current_thread().daemon:
            _note_crash(threading.get_native_id(), crash.exc_value)

    threading.excepthook = excepthook


def watch_processes(process: Any) -> None:
    original = process.BaseProcess._bootstrap

    def _bootstrap(*args: Any, **kwargs: Any) -> Any:
        status = original(*args, **kwargs)
        if status:
            _note_crash(os.getpid(), None, status)
        return status

    process.BaseProcess._bootstrap = _bootstrap


def _note_crash(task: int, error: BaseException | None, status: int = 1) -> None:
    """Notes a thread or a forked process as a program that this Python has called."""
    try:
        path, arguments = os.environ[FILE], _arguments("self")
        _note(path, "start", (arguments, [("python", arguments, []), *_callers(path)], False), task)
        _note(path, "traceback", _traceback_of(error), task)
        _note(path, "status", status, task)
    except (OSError, LookupError, ValueError):
        return


def is_in_background(pid: int | str) -> bool:
    """POSIX has a script's shell ignore QUIT, signal 3, in what it starts with `&`."""
    return bool(int(_status(pid, b"SigIgn"), 16) & 0b100)


def _status(pid: int | str, name: bytes) -> bytes:
    with open(f"/proc/{pid}/status", "rb") as file:
        return file.read().split(b"\n" + name + b":")[1].split()[0]


def _arguments(pid: int | str) -> list[str]:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]


def _callers(path: str) -> list[tuple[str, list[str], list[str]]]:
    """The ancestors below the trial, up to the first Python: program, arguments and open script."""
    found: list[tuple[str, list[str], list[str]]] = []
    pid, trial = os.getppid(), int(path.split("/")[2])
    while pid != trial and not (found and found[-1][0].startswith("python")):
        program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        links = (f"/proc/{pid}/fd/{number}" for number in _SCRIPT_DESCRIPTORS)
        scripts = [os.readlink(link) for link in links if os.path.isfile(link)]
        found.append((program, _arguments(pid), scripts))
        pid = int(_status(pid, b"PPid"))
    return found


def _note(path: str, kind: str, content: object, task: int = 0) -> None:
    with open(path, "ab", 0) as file:
        file.write(f"\x1e{kind} {task or os.getpid()}\0{content!a}".encode())


def _note_before(name: str, path: str, pid: int) -> None:
    original = getattr(os, name)

    def noting(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() == pid and os.path.exists(path):
            _note(path, "status", args[0] if name == "_exit" and args else 0)
        return original(*args, **kwargs)

    noting.__module__, noting.__qualname__, noting.__name__ = "os", name, name  # for pickle
    setattr(os, name, noting)
    if original in os.supports_fd:
        os.supports_fd.add(noting)


def _at_exit(path: str, pid: int) -> None:
    if os.getpid() != pid or not os.path.exists(path):
        return
    error = getattr(sys, "last_value", None)
    if isinstance(error, (BrokenPipeError, type(None))) and _has_lost_its_reader():
        _note(path, "status", 0)
        return
    if error is not None:
        _note(path, "traceback", _traceback_of(error))
    try:
        _have_libc_note_status(path)
    except (ImportError, AttributeError):  # Only glibc has on_exit.
        _note(path, "status", int(error is not None))


def _traceback_of(error: BaseException | None) -> str:
    if error is None:
        return ""
    import traceback

    lines = traceback.format_exception(type(error), error, error.__traceback__)
    return "".join(lines)[-_LONGEST_TRACEBACK:]


def _has_lost_its_reader() -> bool:
    import select

    output = select.poll()
    output.register(1, 0)
    return any(events & select.POLLERR for _, events in output.poll(0))


def _have_libc_note_status(path: str) -> None:
    """Python's exit hooks do not learn the exit status, but those of C do.

    `on_exit` calls its function with the status and one argument, which is just what `fputc`
    takes. So the status becomes the note's last byte, and `exit` then writes the note as a whole.
    """
    import ctypes

    libc = ctypes.CDLL(None)
    on_exit, libc.fopen.restype = libc.on_exit, ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fopen(path.encode(), b"ae"))
    if stream:
        libc.fputs(f"\x1eexit {os.getpid()} ".encode(), stream)
        on_exit(libc.fputc, stream)
