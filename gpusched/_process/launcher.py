"""Hands out keepers, from a template that learns what trials import."""

import os
import signal
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

import anyio

from gpusched._process.origin import Origin
from gpusched._process.pipe import Pipe
from gpusched._values.errors import RunFailed, SetupError
from gpusched._values.events import Notice
from gpusched._values.messages import Ended, Fork, Launch, Preload, Preloaded, Started, Stop

_PRELOAD_LIMIT = 300.0
_MOST_TEMPLATES = 12
_MOST_RESTARTS = 3  # in a row, with no trial started in between


class Process:
    """One attempt's process tree."""

    def __init__(self, keeper: Pipe, template: Pipe, first: Started | Ended) -> None:
        self.keeper, self.template = keeper, template
        self.pid = first.pid if isinstance(first, Started) else None
        self.deadline = first.deadline if isinstance(first, Started) else 0.0
        self.ended = first if isinstance(first, Ended) else None

    def stop(self, grace: float, dump_stacks: bool = False) -> None:
        if self.ended is None:
            with suppress(OSError):
                self.keeper.send_now(Stop(grace, dump_stacks))

    async def wait(self, on_output: Callable[[], None]) -> Ended:
        while self.ended is None:
            message = await self.keeper.receive()
            if isinstance(message, Ended):
                self.ended = message
            elif message is not None:
                on_output()
            else:  # the keeper was killed; its template sees to processes outside the group
                assert self.pid
                with suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
                self.ended = Ended(None)
        return self.ended


class Launcher:
    def __init__(self, origin: Origin, threads: int, notify: Callable[[Notice], None]) -> None:
        self._origin, self._threads, self._notify = origin, threads, notify
        self._templates = [Pipe(origin.connection)]  # the last is in use; the others are spares
        self._idle: list[Pipe] = []
        self._restarts = 0
        self._known: set[str] = set()
        self._unsafe: set[str] = set()
        self._wanted: list[str] = []
        self._changing = anyio.Lock(fast_acquire=True)
        self.learn(origin.libraries)

    def learn(self, modules: Iterable[str]) -> None:
        if self._origin.method != "spawn" and len(self._templates) < _MOST_TEMPLATES:
            new = [name for name in modules if name not in self._known]
            self._known.update(new)
            self._wanted += new

    async def launch(self, order: Launch) -> Process:
        while True:
            # Waiting for the template costs no time: the trial would import the same modules.
            async with self._changing:
                if self._wanted:
                    await self._preload()
                reused = len(self._idle) > 1  # one spare, whose next process is forked already
                keeper = self._idle.pop(0) if reused else await self._fork()
                template = self._templates[-1]
            first = None
            try:
                with suppress(OSError):
                    await keeper.send(order)
                    first = await keeper.receive()
            finally:
                if first is None:
                    keeper.close()
            if isinstance(first, Started | Ended):
                self._restarts = 0
                return Process(keeper, template, first)
            if not reused:
                async with self._changing:
                    self._replace(template)

    def release(self, process: Process) -> None:
        ended = process.ended
        healthy = ended and ended.status is not None and not ended.survivors
        if healthy and process.template is self._templates[-1]:
            self._idle.append(process.keeper)
        else:
            process.keeper.close()

    def close(self) -> None:
        for pipe in self._idle + self._templates:
            pipe.close()

    async def _fork(self) -> Pipe:
        """A failure shows as a pipe that is closed."""
        ours, theirs = socket.socketpair()
        pipe = Pipe(ours)
        with theirs, suppress(OSError):
            await self._templates[-1].send(Fork(), [theirs.fileno()])
        return pipe

    async def _preload(self) -> None:
        """On a copy of the template, which is dropped if an import makes it unfit to fork."""
        wanted, self._wanted = self._wanted, []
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
        self.learn(self._origin.libraries)
        self._notify(Notice("The template process died and has been replaced.", warning=True))
