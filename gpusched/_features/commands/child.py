"""Runs a command as the child of a trial's process, and passes its output on as it comes."""

import faulthandler
import math
import os
import re
import shlex
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Protocol

import psutil

from gpusched._features.commands.companions import (
    IDLE_CPU_TIME,
    IDLE_WAIT,
    cpu_time_of_tree,
    is_companion,
    is_known_companion,
)
from gpusched._features.commands.crashes.python_exit import is_in_background
from gpusched._model.assignment import assignment
from gpusched._model.outcome import STOP_SIGNALS
from gpusched._model.text import known_secrets, shorten
from gpusched._record.saved_files import freeze_between_saves
from gpusched._worker import logged, process_tree
from gpusched._worker.client import Suspended, remark, watch_signals
from gpusched._worker.context import REPORT_PIPE
from gpusched._worker.process_tree import DUMP_SIGNAL

_NO_FAILURES = {0, *(status for number in STOP_SIGNALS for status in (-number, 128 + number))}
_SETSID = re.compile(r"\bsetsid\b")
_AMPERSAND = re.compile(r"(?<![&<>|])&(?![&>\w])")
_PART_OF_PYTHON = re.compile(r"multiprocessing|loky|torch_shm_manager|compile_worker")
REPORT_DESCRIPTOR = 3  # sh can redirect to one digit only

_LAST_OUTPUT_WAIT = 0.5  # a `tee` may still be writing when the command has ended
_KILL_WAIT = 1.0
_START_WAIT = 2.0
_START_CPU_TIME = 0.1  # far more than a shell, `nohup` or `env` needs to start a program


class Background:
    """What a command leaves running: its work, which is waited for, or what is ended with it.

    As a subreaper, this process inherits the command's orphans.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        self._detaches = any(map(_SETSID.search, arguments))
        # An orphan may end before it is looked at. It counts as work only if the command asked
        # for one, since any program may start a daemon.
        self._has_orphans = self._detaches or any(map(_AMPERSAND.search, arguments))
        self._work: set[int] = set()
        self._spared: set[int] = set()
        self._cpu_times: dict[int, float] = {}
        self._failed = 0
        self.is_writing = False  # output came after the command's own end

    def note_ended(self, statuses: Mapping[int, int]) -> None:
        for pid, status in statuses.items():
            is_work = pid in self._work or (self._has_orphans and pid not in self._spared)
            if is_work and status not in _NO_FAILURES:
                self._failed = self._failed or status
            self._work.discard(pid)

    def is_working(self) -> bool:
        if not self._work:
            for pid, arguments in _left_running().items():
                if is_companion(arguments):
                    self._spared.add(pid)
                elif self._detaches or self.is_writing or _was_put_in_background(pid):
                    self._work.add(pid)
                    remark(
                        f"The command has ended, but its trial waits for {_shown(arguments)}. "
                        "If that never ends by itself, have the command kill it.",
                        warning=False,
                        topic="background",
                    )
                else:
                    self._spared.add(pid)
        return bool(self._work)

    def is_busy(self) -> bool:
        """Whether a process that may be work has been computing since the last call."""
        before, left = self._cpu_times, _left_running().items()
        self._cpu_times = {p: cpu_time_of_tree(p) for p, its in left if not is_known_companion(its)}
        times = self._cpu_times.items()
        return any(used - before.get(pid, -math.inf) > IDLE_CPU_TIME for pid, used in times)

    def outcome(self, any_left: bool) -> int:
        """The exit status of the work in the background."""
        for arguments in _left_running().values() if any_left else ():
            if not is_companion(arguments):
                remark(
                    f"The command left {_shown(arguments)} running. It is idle, and is ended. If "
                    "that is part of the work, have the command wait for it.",
                    topic="left running",
                )
        return self._failed


def _left_running() -> dict[int, list[str]]:
    found, deadline = {}, time.monotonic() + _START_WAIT
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            arguments = _arguments_once_started(child, deadline)
            if not _PART_OF_PYTHON.search(" ".join(arguments[:3])):
                found[child.pid] = arguments
    return found


def _arguments_once_started(child: psutil.Process, deadline: float) -> list[str]:
    """Between fork and exec, a process still has the arguments of its launcher."""
    arguments = child.cmdline() or [child.name()]
    with suppress(psutil.Error):  # if it ends meanwhile, its exit status must still count
        while (
            child.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
            and sum(child.cpu_times()[:2]) < _START_CPU_TIME
            and time.monotonic() < deadline
        ):
            time.sleep(0.005)
        arguments = child.cmdline() or arguments
    return arguments


def _was_put_in_background(pid: int) -> bool:
    with suppress(OSError):
        return is_in_background(pid)
    return False


def _shown(arguments: list[str]) -> str:
    return f"`{shorten(shlex.join(known_secrets().hide(arguments)), 120)}`"


class Watcher(Protocol):
    def on_output(self, data: bytes) -> None: ...

    def on_report(self, data: bytes) -> None: ...

    def next_look(self) -> float:
        """When `wants_end` is to be asked even if nothing happens, on the monotonic clock."""

    def wants_end(self) -> bool: ...

    def terminate(self) -> None:
        """Ask every process of the command to end."""


class CannotStart(Exception):
    """The command never ran."""


class Child:
    def __init__(self, watcher: Watcher, grace: float, kept: bool) -> None:
        """`kept`: under a supervisor, which signals the whole tree. A replay is not."""
        self._watcher, self._grace, self._kept = watcher, grace, kept
        self._status: int | None = None
        self._stopped_by: int | None = None
        self._is_watched = True
        self._reads = 0

    def run(self, arguments: Sequence[str], environment: Mapping[str, str]) -> int | None:
        """The exit code, negative for a signal; None if the watcher had the command ended."""
        with ExitStack() as cleanup:
            cleanup.callback(watch_signals)  # `Children` takes Python's signal pipe meanwhile.
            self._children = cleanup.enter_context(closing(process_tree.Children()))
            process_tree.adopt_orphans()
            if self._kept:
                faulthandler.unregister(DUMP_SIGNAL)  # this process's stack would explain nothing
                for number in STOP_SIGNALS:
                    cleanup.callback(signal.signal, number, signal.signal(number, self._note))
            self._background = Background(arguments)
            self._start(arguments, environment, cleanup)
            try:
                status = self._follow()
            except BaseException as error:
                if isinstance(error, Suspended) and (given := assignment()):
                    freeze_between_saves(Path(given.checkpoint_dir))
                self._end_tree(watched=isinstance(error, Suspended))
                raise
            if status is None or (self._children.any_left and not self._kept):
                self._end_tree()
            elif self._children.any_left and not self._stopped_by:  # It has judged them idle.
                process_tree.terminate_descendants()
        if self._stopped_by:  # no result, whatever the command made of the signal
            process_tree.die_of(self._stopped_by)
        return status

    def _note(self, number: int, frame: object) -> None:
        self._stopped_by = number

    def _start(self, arguments: Sequence[str], given: Mapping[str, str], keep: ExitStack) -> None:
        (self._output, output), (self._reports, reports) = os.pipe(), os.pipe()
        self._children.readers = {self._reports: self._on_report, self._output: self._on_output}
        for descriptor in (self._output, self._reports, reports):
            keep.callback(os.close, descriptor)
        pipe = f"/proc/{os.getpid()}/fd/{reports}"  # launchers pass no descriptors on
        own = {
            "GPUSCHED_REPORT_FD": str(REPORT_DESCRIPTOR),
            REPORT_PIPE: pipe,
            logged.PIPE: pipe,
        }
        moves = [(output, 1), (output, 2), (reports, REPORT_DESCRIPTOR)]
        try:
            self._pid = os.posix_spawnp(
                arguments[0],
                list(arguments),
                {**given, **own},
                file_actions=[(os.POSIX_SPAWN_DUP2, *move) for move in moves],
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT, DUMP_SIGNAL),
            )
        except (OSError, ValueError) as error:
            raise CannotStart(getattr(error, "strerror", None) or error) from None
        finally:
            os.close(output)

    def _follow(self) -> int | None:
        if not self._serve_while(lambda: self._status is None):
            return None
        if not self._serve_while(self._has_work_left):
            return None
        self._serve(0)  # what is left in the pipes fits one read each
        deadline, read = time.monotonic() + _LAST_OUTPUT_WAIT, self._reads
        while self._output in self._children.readers and time.monotonic() < deadline:
            self._serve(deadline)
        self._serve(0)
        self._background.is_writing = self._reads > read
        if not (self._serve_while(self._has_work_left) and self._serve_while_busy()):
            return None
        self._serve(0)
        if self._status == 0 and not self._stopped_by:
            self._status = self._background.outcome(self._children.any_left)
        if self._kept and any(self._status in (-n, 128 + n) for n in STOP_SIGNALS):
            time.sleep(0.2)  # a signal to the whole job can reach the command before us
        return None if self._stopped_by else self._status

    def _has_work_left(self) -> bool:
        return self._has_leftovers() and self._background.is_working()

    def _has_leftovers(self) -> bool:
        return self._status == 0 and self._children.any_left

    def _serve_while_busy(self) -> bool:
        """What a program has left running without a shell's `&` is ended only once it is idle."""
        until = 0.0

        def is_due_later() -> bool:
            return self._children.any_left and time.monotonic() < until

        while self._has_leftovers() and not self._stopped_by and self._background.is_busy():
            until = time.monotonic() + IDLE_WAIT
            if not self._serve_while(is_due_later, until):
                return False
        return True

    def _serve_while(self, holds: Callable[[], bool], look_at: float = math.inf) -> bool:
        """False if the watcher wants the command ended."""
        while not self._stopped_by and holds():
            if self._watcher.wants_end():
                return False
            self._serve(min(self._watcher.next_look(), look_at))
        return True

    def _end_tree(self, watched: bool = False) -> None:
        """Waits for every descendant: a shell dies at once, and its child needs the grace."""
        self._is_watched, children = watched, self._children
        if not self._stopped_by:  # or the sender has seen to it; a second TERM could do harm
            self._watcher.terminate()
        children.kill_after(self._grace)
        while children.any_left and time.monotonic() < children.kill_at + _KILL_WAIT:
            self._serve(children.kill_at + _KILL_WAIT)
        self._serve(0)

    def _serve(self, until: float) -> None:
        self._children.serve(min(until - time.monotonic(), 60))
        ended = self._children.take_exit_codes()
        self._status = ended.pop(self._pid, self._status)
        self._background.note_ended(ended)

    def _on_report(self, data: bytes) -> None:
        self._reads += 1
        if self._is_watched:
            self._watcher.on_report(data)

    def _on_output(self, data: bytes) -> None:
        self._reads += 1
        left = memoryview(data)
        while left:
            left = left[os.write(1, left) :]
        if self._is_watched:
            self._watcher.on_output(data)
