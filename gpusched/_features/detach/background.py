"""--detach: the run gets a session of its own, and the command returns once it has started.

The run writes to a pipe. The process that the shell waits for passes that on to the terminal, and
ends as the run does if it is refused. Once the run has started, a fork of that process goes on
copying the pipe to a log in the run folder, whose place is not known any earlier.
"""

import io
import json
import os
import select
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

from gpusched._model.outcome import STOP_SIGNALS
from gpusched._model.text import known_secrets
from gpusched._record.folder import RunFolder
from gpusched._record.output import SecretFilter
from gpusched._views.console import say
from gpusched._views.feed import POLL_SECONDS
from gpusched._views.lines import quoted_path, show_path

LOG = "detached.log"
_CHUNK = 2**16


def fork_from_terminal() -> Callable[[RunFolder], None]:
    """Returns only in the run's process, with what to call once the run has started."""
    # A pipe must not get the number of a standard stream that is closed.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    (output, output_end), (news, news_end) = os.pipe(), os.pipe()
    if pid := os.fork():
        os.close(output_end)
        _wait_for_start(pid, output, news)
    _leave_terminal(output_end)
    for descriptor in (output, output_end, news):
        os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    unsent = [news_end]

    def on_started(folder: RunFolder) -> None:
        while unsent:
            with suppress(OSError), open(unsent.pop(), "wb") as pipe:
                # The script may have loaded further secrets, as from a .env file.
                news = [str(folder.path), str(folder.home), known_secrets().placeholders]
                pipe.write(json.dumps(news).encode() + b"\n")

    return on_started


def _leave_terminal(output: int | None) -> None:
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream, source in enumerate([nothing, output or nothing, output or nothing]):
        os.dup2(source, stream)
    os.close(nothing)


def _wait_for_start(pid: int, output: int, news: int) -> NoReturn:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the user may log out while the script loads

    def pass_on(number: int, frame: object) -> None:
        try:
            os.killpg(pid, number)  # as the terminal would
        except ProcessLookupError:  # it has no session of its own yet
            os.kill(pid, number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    with tempfile.SpooledTemporaryFile(2**24) as so_far:
        while not select.select([news], [], [], 0)[0]:
            _show(output, so_far, 0.05)
            _exit_if_ended(pid, output, so_far)
        with open(news, "rb", closefd=False) as pipe:
            *paths, placeholders = json.loads(pipe.readline())
        folder, home = map(Path, paths)
        known_secrets().add(placeholders)
        secret_filter = SecretFilter(known_secrets())
        _show(output, so_far, 2 * POLL_SECONDS)  # the opening lines come from a view's thread
        log = _open_log(home / LOG, so_far, secret_filter)
    for number in STOP_SIGNALS:  # the copying ends when the run does, and no earlier
        signal.signal(number, signal.SIG_IGN)
    if os.fork():
        path = quoted_path(RunFolder(folder))
        with suppress(OSError):
            say(
                [
                    f"The run goes on in the background, as process {pid}.",
                    f"  To follow it: gpusched status --watch {path}",
                    f"  To stop it: gpusched control stop {path}",
                    *([f"  Its output: {show_path(home / LOG)}"] if log is not None else []),
                ]
            )
        os._exit(0)
    _leave_terminal(None)
    while data := os.read(output, _CHUNK):
        _write(log, secret_filter.feed(data))
    _write(log, secret_filter.held)
    os._exit(0)


def _show(output: int, so_far: IO[bytes], seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0 and select.select([output], [], [], left)[0]:
        if not (data := os.read(output, _CHUNK)):
            time.sleep(left)
            return
        _write(2, data)
        with suppress(OSError):
            so_far.write(data)


def _exit_if_ended(pid: int, output: int, so_far: IO[bytes]) -> None:
    ended, status = os.waitpid(pid, os.WNOHANG)
    if ended:
        _show(output, so_far, 0.1)
        code = os.waitstatus_to_exitcode(status)
        sys.exit(128 - code if code < 0 else code)


def _open_log(path: Path, so_far: IO[bytes], secret_filter: SecretFilter) -> int | None:
    try:
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666)
        so_far.seek(0)
        with open(log, "ab", closefd=False) as file:
            while data := so_far.read(_CHUNK):
                file.write(secret_filter.feed(data))
    except OSError as error:
        with suppress(OSError):
            say([f"Warning: the run's own output is not kept: {path}: {error.strerror}."])
        return None
    return log


def _write(descriptor: int | None, data: bytes) -> None:
    """A terminal that has gone, or a full disk, must not hold up the run."""
    with suppress(OSError):
        while data and descriptor is not None:
            data = data[os.write(descriptor, data) :]
