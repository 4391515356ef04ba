"""Chooses the start method, and starts the process that all others are forked from."""

import os
import socket
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpusched._model.errors import SetupError
from gpusched._model.events import Notice
from gpusched._model.interpreter import in_notebook, python_command
from gpusched._model.settings import StartMethod
from gpusched._worker import remote
from gpusched._worker.frameworks import foreseeable_imports
from gpusched._worker.objective import Work
from gpusched._worker.seeds import generators_of, note_generators
from gpusched._worker.start import forking
from gpusched._worker.start.forking import InheritedState
from gpusched._worker.start.template import Template
from gpusched._worker.trial import run_trial, unbuffer_native_output

if TYPE_CHECKING:
    from gpusched._process.payload import NamedSteps, Packed


def _described(thread: str | None) -> str | None:
    """A thread's name, or its owner where the name would tell the user nothing."""
    if thread and thread == Path("/proc/self/comm").read_text(errors="replace").strip():
        return "a library's, as after the first operation of TensorFlow or JAX"  # it has no name
    return "that of a run in the background" if str(thread).startswith("gpusched-") else thread


class Origin:
    """The first process that trials descend from. Make it before gpusched starts any thread."""

    def __init__(self, work: Work, method: StartMethod) -> None:
        self.notices: list[Notice] = []
        self.libraries: list[str] = []  # for the first template to load
        self._work = work
        self._packed: Packed | None = None
        self._snapshot: int | None = None
        self._interpreters: list[subprocess.Popen[bytes]] = []
        self._environment, self._cwd = dict(os.environ), os.getcwd()
        self._settings: NamedSteps | None = None
        self.connection: socket.socket | None = None
        obstacle = self._obstacle_to_fork(method)
        if obstacle is None:
            self.method = "fork"
            self.connection = self._take_snapshot()
            self.libraries = foreseeable_imports(work.snapshot.words)
            return
        self.method = "spawn" if method == "spawn" else "forkserver"
        self._obstacle = obstacle
        from gpusched._process.payload import read_settings

        self._settings = read_settings()  # Some of them belong to the caller's thread.
        if method == "auto" and not in_notebook():  # a kernel is never forked, so say nothing there
            self.notices.insert(0, Notice(f"Trials start by forkserver, not fork: {obstacle}."))

    def start(self) -> None:
        """Starts a new interpreter if there is no snapshot. Pickling the objective may be slow."""
        self.connection = self.connection or self.start_interpreter(self._obstacle)

    def _obstacle_to_fork(self, method: StartMethod) -> str | None:
        if method in ("forkserver", "spawn"):
            return f"the start method is {method}"
        if forking.cuda_has_started():
            if method == "fork":
                raise SetupError(
                    "The start method cannot be fork: CUDA has been started in this process, so "
                    "forked trials could not use their GPUs. Use auto or forkserver."
                )
            return "CUDA has been started in this process"
        thread = _described(forking.fork_unsafe_thread())
        if thread and method == "auto":
            return f"this process runs another thread ({thread}), which a fork would lose"
        if thread:
            text = f"Forking although another thread ({thread}) is running: trials may hang."
            self.notices.append(Notice(text, warning=True))
        return None

    def _take_snapshot(self) -> socket.socket:
        remote.warm_up(self._work.study)
        inherited, generators = InheritedState(), generators_of(self._work.snapshot)
        ours, theirs = socket.socketpair()
        with theirs:
            self._snapshot = forking.fork()
            if self._snapshot == 0:
                try:
                    ours.close()
                    note_generators(generators)
                    unbuffer_native_output()
                    attempt = partial(run_trial, lambda: self._work)
                    Template(theirs, inherited, attempt, self._work.between_trials).serve()
                finally:
                    os._exit(1)
        return ours

    def start_interpreter(self, why_no_fork: str) -> socket.socket:
        """Starts the origin as a new interpreter. It also replaces a snapshot that was killed."""
        if self._packed is None:
            from gpusched._process.payload import pack  # a run that forks needs none of it

            self._packed = pack(self._work, why_no_fork, self._settings)
            self.libraries = self._packed.libraries
        ours, theirs = socket.socketpair()
        descriptors = theirs.fileno(), self._packed.descriptor
        arguments = self.method, *map(str, descriptors)
        with theirs:
            process = subprocess.Popen(
                python_command("gpusched._worker.start.payload", *arguments),
                pass_fds=descriptors,
                env=self._environment | {"PYTHONUNBUFFERED": "1"},
                cwd=self._cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._interpreters.append(process)
        return ours

    def close(self) -> None:
        """Closes the origin's pipe, and waits until it and its children have exited."""
        if self.connection:
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)
            self.connection.close()
        if self._snapshot:
            with suppress(ChildProcessError):
                os.waitpid(self._snapshot, 0)
        for process in self._interpreters:
            process.wait()
        if self._packed:
            os.close(self._packed.descriptor)
