"""Hands out supervisors, from a template that learns what trials import."""

import os
import signal
import socket
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio
import anyio.lowlevel

from gpusched._model.errors import RunFailed, SetupError
from gpusched._model.events import Notice
from gpusched._model.messages import Ended, Fork, Launch, Preload, Preloaded, Started, Stop
from gpusched._process.pipe import Pipe

if TYPE_CHECKING:
    from gpusched._process.origin import Origin

_PRELOAD_LIMIT = 300.0
_MOST_TEMPLATES = 12
_MOST_RESTARTS = 3  # in a row, with no trial started in between


class Process:
    """One attempt's process tree."""

    def __init__(self, supervisor: Pipe, template: Pipe, first: Started | Ended) -> None:
        self.supervisor, self.template = supervisor, template
        self.pid = first.pid if isinstance(first, Started) else None
        self.deadline = first.deadline if isinstance(first, Started) else 0.0
        self.ended = first if isinstance(first, Ended) else None

    def stop(self, grace: float, dump_stacks: bool = False) -> None:
        if self.ended is None:
            with suppress(OSError):
                self.supervisor.send_now(Stop(grace, dump_stacks))

    async def wait(self, on_output: Callable[[], None]) -> Ended:
        while self.ended is None:
            message = await self.supervisor.receive()
            if isinstance(message, Ended):
                self.ended = message
            elif isinstance(message, Started):
                self.deadline = message.deadline
            elif message is not None:
                on_output()
            else:  # the supervisor was killed; its template kills what has left the group
                assert self.pid
                with suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
                self.ended = Ended(None)
        return self.ended


class Launcher:
    def __init__(self, origin: "Origin", threads: int, notify: Callable[[Notice], None]) -> None:
        self._origin, self._threads, self._notify = origin, threads, notify
        assert origin.connection
        self._templates = [Pipe(origin.connection)]  # the last is in use; the others are spares
        self._idle: list[Pipe] = []
        self._restarts = 0
        self._known: set[str] = set()
        self._unsafe: set[str] = set()
        self._wanted: list[str] = []
        self._missing: set[str] = set()  # wanted, or being loaded
        self._needed: deque[bool] = deque(maxlen=3)  # whether recent trials imported any of those
        self._asked, self._loaded = anyio.Event(), anyio.Event()
        self._changing = anyio.Lock(fast_acquire=True)
        self._want(origin.libraries)

    def learn(self, modules: Sequence[str]) -> None:
        """Notes the modules that a trial had to import, so that the next template loads them."""
        self._want(modules)
        self._needed.append(not self._missing.isdisjoint(modules))

    def _want(self, modules: Iterable[str]) -> None:
        if self._origin.method != "spawn" and len(self._templates) < _MOST_TEMPLATES:
            new = [name for name in modules if name not in self._known]
            self._known.update(new)
            self._missing.update(new)
            self._wanted += new

    async def keep_preloading(self) -> None:
        """Runs beside the launches, so that one trial's slow import holds up no other."""
        while True:
            await self._asked.wait()
            self._asked, wanted, self._wanted = anyio.Event(), self._wanted, []
            await self._preload(wanted)
            self._missing.difference_update(wanted)
            self._loaded.set()
            self._loaded = anyio.Event()

    async def launch(self, order: Launch) -> Process:
        """Starts an attempt's process. If this is cancelled, none has been started."""
        while True:
            while self._missing:
                self._asked.set()
                if not all(self._needed):
                    break
                await self._loaded.wait()  # at no cost: the trial would import the same modules
            async with self._changing:
                reused = len(self._idle) > 1  # one spare, whose next process is forked already
                supervisor = self._idle.pop(0) if reused else await self._fork()
                template = self._templates[-1]
            first = None
            with anyio.CancelScope(shield=True), suppress(OSError):
                await supervisor.send(order)
                first = await supervisor.receive()
            if isinstance(first, Started | Ended):
                self._restarts = 0
                return Process(supervisor, template, first)
            supervisor.close()
            await anyio.lowlevel.checkpoint()
            if not reused:
                async with self._changing:
                    self._replace(template)

    def release(self, process: Process) -> None:
        ended = process.ended
        healthy = ended and ended.status is not None and not ended.survivors
        if healthy and process.template is self._templates[-1]:
            self._idle.append(process.supervisor)
        else:
            process.supervisor.close()

    def close(self) -> None:
        for pipe in self._idle + self._templates:
            pipe.close()

    async def _fork(self) -> Pipe:
        """Has the newest template fork itself. A failure shows as a pipe that is closed."""
        ours, theirs = socket.socketpair()
        pipe = Pipe(ours)
        with theirs, anyio.CancelScope(shield=True), suppress(OSError):
            await self._templates[-1].send(Fork(), [theirs.fileno()])
        return pipe

    async def _preload(self, wanted: list[str]) -> None:
        """Imports modules in a copy of the template, and keeps the copy if it can still fork."""
        while modules := tuple(m for m in wanted if m.partition(".")[0] not in self._unsafe):
            candidate, answer = await self._fork(), None
            try:
                with anyio.move_on_after(_PRELOAD_LIMIT), suppress(OSError):
                    await candidate.send(Preload(modules, self._threads))
                    answer = await candidate.receive()
            finally:
                if answer != Preloaded(None):
                    candidate.close()
            if not isinstance(answer, Preloaded):
                return
            if answer.unsafe_package is None:
                async with self._changing:
                    self._templates.append(candidate)
                    while self._idle:
                        self._idle.pop().close()
                return
            self._unsafe.add(answer.unsafe_package)
            reason = "importing it starts CUDA or threads, or reads the trial's device"
            self._notify(Notice(f"Each trial imports {answer.unsafe_package} itself: {reason}."))

    def _replace(self, dead: Pipe) -> None:
        if dead is not self._templates[-1]:
            return
        if len(self._templates) == 1:
            self._restarts += 1
            if self._restarts > _MOST_RESTARTS:
                raise RunFailed("The process that trials are forked from keeps dying.")
            try:
                connection = self._origin.start_interpreter("the script's snapshot was killed")
            except SetupError as error:
                raise RunFailed(str(error)) from None
            self._templates.insert(0, Pipe(connection))
        self._templates.pop().close()
        self._known.clear()
        self._needed.clear()
        self._want(self._origin.libraries)
        self._notify(Notice("The template process died and has been replaced.", warning=True))
