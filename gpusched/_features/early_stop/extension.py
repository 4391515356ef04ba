"""In a trial's process: listens around the objective, and ends it when the pruner says so."""

import fcntl
import io
import os
import re
import select
import signal
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import optuna
import psutil

from gpusched._features.early_stop import stored
from gpusched._features.early_stop.follower import Follower
from gpusched._features.early_stop.unwinding import STOP_SIGNAL
from gpusched._metrics import progress
from gpusched._metrics.scanning import LONGEST_LINE, Lines
from gpusched._model.assignment import FOLLOWER, SUSPENDABLE, Assignment, assignment
from gpusched._model.errors import one_line
from gpusched._worker import logged, patches, process_tree, remote
from gpusched._worker.client import remark

_LOOK_EVERY = 0.02
_WAIT_FOR_MAIN_THREAD = _WAIT_FOR_LOG = 1.0


class StoppedEarly(BaseException):
    """Not TrialPruned, which `logging` and a script's `except Exception` would swallow."""


@dataclass(frozen=True)
class EarlyStopping:
    """The extension of a run with `--early-stop`."""

    name: str | None  # None to go by `trial.report`
    is_command: bool

    @contextmanager
    def around(self, trial: optuna.Trial) -> Iterator[None]:
        patches.enable("metrics")  # Every rank does, since reading a metric may involve them all.
        given = assignment()
        if not (given and given.address) or os.environ.get(FOLLOWER):
            yield
            return
        follower = Follower(trial, given, self.name, self.is_command)
        listener = _Command(follower) if self.is_command else _Objective(follower, trial, given)
        is_pruned = False
        try:
            with listener.listening():
                yield
        except (optuna.TrialPruned, StoppedEarly):
            if not (is_pruned := bool(_verdict_on(trial))):  # the script has its own reason
                _report_curve(trial, follower)
                raise
        except BaseException as error:
            if not listener.has_raised:
                raise
            print(f"gpusched: while the trial was stopping: {one_line(error)}", file=sys.stderr)
        _report_curve(trial, follower)
        if is_pruned or listener.has_raised:  # whatever it has returned since is no result
            print(f"\ngpusched: {(reason := _verdict_on(trial))}.", file=sys.stderr, flush=True)
            raise optuna.TrialPruned(reason)
        if complaint := follower.complaint():
            remark(complaint, topic="early stop without curve")


def _verdict_on(trial: optuna.Trial) -> str:
    return str(remote.stored_trial(trial).system_attrs.get(stored.VERDICT) or "")


def _report_curve(trial: optuna.Trial, follower: Follower) -> None:
    """Only now is it known that the script reports nothing itself."""
    os.environ.pop(SUSPENDABLE, None)
    for step, value in follower.curve_to_report().items():
        trial.report(value, step)


@contextmanager
def _receiving(listener: Callable[[logged.Value], None]) -> Iterator[None]:
    logged.listeners[os.getpid()] = listener
    try:
        yield
    finally:
        logged.listeners.pop(os.getpid(), None)


class _Command:
    """The command's `Progress` gives its output and its values to the follower's stream."""

    has_raised = False

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self.stream = follower.stream

    @contextmanager
    def listening(self) -> Iterator[None]:
        patches.enable_in_children("unwinding")
        progress.stoppers.append(self)
        yield

    def values_since_verdict(self) -> int | None:
        return self._follower.values_since_verdict if self._follower.has_verdict else None

    def terminate(self) -> None:
        processes = process_tree.descendants()
        for process in processes:  # parents first, so that a shell starts no further command
            process_tree.send([process], STOP_SIGNAL if _can_unwind(process) else signal.SIGTERM)
        process_tree.send(processes, signal.SIGCONT)


def _can_unwind(process: psutil.Process) -> bool:
    """Go and Java catch every signal, and ignore this one."""
    with suppress(OSError, psutil.Error):
        caught = re.search(rb"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_bytes())
        if caught and "python" in os.path.basename(process.exe()):
            return bool(int(caught[1], 16) >> (STOP_SIGNAL - 1) & 1)
    return False


class _Objective:
    """What the main thread prints or logs raises right there. Anything else sends it a signal."""

    def __init__(self, follower: Follower, trial: optuna.Trial, given: Assignment) -> None:
        self.has_raised = False
        self._follower, self._trial, self._given = follower, trial, given
        self._pid, self._over = os.getpid(), threading.Event()
        self._asked = False
        self._raised_at: tuple[bool, int] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            signal.signal(STOP_SIGNAL, lambda _, frame: self._raise_if_due(frame))
            self._note_asking()
            cleanup.enter_context(_receiving(self._on_value))
            streams = {sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__}
            for stream in streams:  # a handler of `logging` may hold any of them
                if isinstance(stream, io.TextIOWrapper):
                    self._listen_to(stream)
            reading, writing = os.pipe()  # `writing` stays open: no file may take its number
            cleanup.callback(os.close, reading)
            os.environ[logged.PIPE] = f"/proc/{self._pid}/fd/{writing}"
            log = cleanup.enter_context(Path(self._given.dir, "output.log").open("ab+", 0))
            thread = threading.Thread(target=self._follow_others, args=(reading, log), daemon=True)
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(os.write, writing, b"\n")
            cleanup.callback(self._over.set)
            yield

    def _note_asking(self) -> None:
        trial = self._trial
        assert isinstance(trial, remote.Trial)
        ask = trial.ask_pruner

        def ask_pruner() -> bool:
            if not self._asked:
                self._asked, study = True, remote.study_id(trial.study)
                trial.storage.set_study_system_attr(study, stored.SCRIPT_ASKS, True)
            return ask()

        trial.ask_pruner = ask_pruner

    def _script_asks(self) -> bool:
        study = remote.study_id(self._trial.study)
        return self._asked or stored.SCRIPT_ASKS in self._trial.storage.get_study_system_attrs(
            study
        )

    def _listen_to(self, stream: io.TextIOWrapper) -> None:
        write = stream.write

        def write_and_follow(text: str) -> int:
            written = write(text)
            if os.getpid() == self._pid and not self._over.is_set():
                before = self._progress()
                self._follower.stream.put_output(text.encode(errors="replace"), in_process=True)
                self._stop_after(before)
            return written

        stream.write = write_and_follow  # type: ignore[method-assign]

    def _on_value(self, value: logged.Value) -> None:
        before = self._progress()
        self._follower.stream.put(value)
        if before == (False, 0) and self._follower.has_verdict and value.source == logged.REPORT:
            with suppress(Exception):
                if self._script_asks():  # so it has its own way to stop, and one step to take it
                    return
        self._stop_after(before)

    def _progress(self) -> tuple[bool, int]:
        return self._follower.has_verdict, self._follower.values_since_verdict

    def _stop_after(self, before: tuple[bool, int]) -> None:
        """At the verdict; and at each later value, in case the exception was swallowed."""
        if self._progress() == before:
            return
        if threading.current_thread() is threading.main_thread():
            self._raise_if_due(sys._getframe())
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, STOP_SIGNAL)

    def _raise_if_due(self, frame: FrameType | None) -> None:
        """Once for each value: a signal for the same one would break into the clean-up."""
        is_due = os.getpid() == self._pid and self._raised_at != self._progress()
        if is_due and _is_in_objective(frame) and not _is_unwinding():
            self.has_raised, self._raised_at = True, self._progress()
            raise StoppedEarly

    def _follow_others(self, pipe: int, log: io.FileIO) -> None:
        """Children and native code. Their output is read from the log: a pipe could fill up."""
        lines, poll = Lines(), select.poll()
        poll.register(pipe, select.POLLIN)
        while True:
            if (is_last := self._over.is_set()) and self._follower.may_need_log:
                _wait_for_log()
            if poll.poll(0 if is_last else _LOOK_EVERY * 1000):
                for line in filter(None, lines.feed(os.read(pipe, 2**16)).splitlines()):
                    with suppress(ValueError):
                        self._on_value(logged.parse(line.removeprefix(logged.WORD)))
            before = self._progress()
            self._follower.stream.put_output(log.read(LONGEST_LINE))
            self._stop_after(before)
            if is_last:
                return
            if before != self._progress() and not self._over.wait(_WAIT_FOR_MAIN_THREAD):
                self._end_children()

    def _end_children(self) -> None:
        if not self.has_raised:  # it waits in C, as in os.system
            process_tree.terminate_descendants()


def _wait_for_log() -> None:
    """The supervisor copies the trial's output from a pipe to the log."""
    deadline = time.monotonic() + _WAIT_FOR_LOG
    with suppress(OSError):
        while any(fcntl.ioctl(1, termios.FIONREAD, bytes(4))) and time.monotonic() < deadline:
            time.sleep(_LOOK_EVERY)
    time.sleep(_LOOK_EVERY)


def _is_in_objective(frame: FrameType | None) -> bool:
    """Not in the extensions around it, where the exception would escape."""
    while frame and frame.f_back and frame.f_back.f_code.co_name != "call_objective":
        frame = frame.f_back
    outermost = frame.f_code.co_name if frame and frame.f_back else None
    return outermost not in (None, "enter_context", "__exit__")


def _is_unwinding() -> bool:
    error = sys.exc_info()[1]
    while error and not isinstance(error, StoppedEarly):
        error = error.__context__
    return error is not None
