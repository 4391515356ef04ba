"""The scheduler's end of one attempt's pipe."""

import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio

from gpusched._engine.mailbox import Notifier, SerialThread
from gpusched._engine.source import TrialSource
from gpusched._model.errors import one_line
from gpusched._model.events import Logged, Reported
from gpusched._model.messages import (
    Call,
    Log,
    Message,
    Pause,
    PipeError,
    Remark,
    Reply,
    Report,
    Result,
)
from gpusched._process.pipe import Listener, Pipe
from gpusched._record.recorder import Recorder

MESSAGES_PER_SECOND = 2000
BURST = 10_000
MOST_METRICS = 1000
_MOST_UNSTORED = 1000
_ABOUT_RESULTS = (b"get_all_trials", b"get_best_trial")  # a call's pickle holds the method's name


class Conversation:
    """Reads one message at a time, so a trial that floods its pipe waits for itself alone."""

    def __init__(
        self,
        number: int,
        attempt: int,
        recorder: Recorder,
        source: TrialSource,
        study_thread: SerialThread,
        on_result: Callable[[Result], None],
        on_garbage: Callable[[str], None],
    ) -> None:
        self.read_results = False
        # A feature that suspends trials sets these two.
        self.keeps_report: Callable[[Reported], bool] = lambda report: True
        self.must_leave: Callable[[bool], Awaitable[bool]] | None = None
        self._number, self._attempt = number, attempt
        self._on_result, self._on_garbage = on_result, on_garbage
        self._recorder, self._source, self._study_thread = recorder, source, study_thread
        self._pipes: set[Pipe] = set()
        self._unanswered: set[Pipe] = set()
        self._unstored: deque[Report] = deque()
        self._storing = False
        self._stored = Notifier()
        self._being_served = 0
        self._paced_until = -math.inf
        self._over = False
        self._last_heard = time.monotonic()

    def heard(self) -> None:
        self._last_heard = time.monotonic()

    def silence(self) -> float:
        """Returns for how long the trial has been silent. A wait for the study does not count."""
        served = self._being_served or self._unanswered
        return 0.0 if served else time.monotonic() - self._last_heard

    @asynccontextmanager
    async def held_at(self, listener: Listener) -> AsyncIterator[None]:
        """Serves the attempt's connections during the block, and then reads what is left."""
        listening = anyio.CancelScope()
        async with anyio.create_task_group() as self._tasks:
            self._tasks.start_soon(self._listen, listener, listening)
            yield
            listening.cancel()
            self._over = True
            self._accept(listener)
            for pipe in self._pipes:
                pipe.stop_reading()

    async def _listen(self, listener: Listener, scope: anyio.CancelScope) -> None:
        with scope:
            await listener.wait()
            while not self._over and self._accept(listener):
                await listener.wait()

    def _accept(self, listener: Listener) -> bool:
        try:
            for pipe in listener.accept_all():
                self._pipes.add(pipe)
                self._tasks.start_soon(self._serve, pipe)
        except OSError as error:
            self._on_garbage(
                f"the scheduler cannot take another connection from the trial ({error.strerror}); "
                "raise ulimit -n, or use the trial from fewer threads"
            )
            return False
        return True

    async def _serve(self, pipe: Pipe) -> None:
        try:
            while message := await pipe.receive():
                self._being_served += 1
                try:
                    await self._pace()
                    await self._handle(message, pipe)
                finally:
                    self._being_served -= 1
                    self.heard()
        except PipeError as error:
            self._on_garbage(str(error))
        finally:
            await self._until_answered(pipe)
            self._pipes.remove(pipe)
            pipe.close()

    async def _pace(self) -> None:
        now = time.monotonic()
        earliest = now - BURST / MESSAGES_PER_SECOND
        self._paced_until = max(self._paced_until, earliest) + 1 / MESSAGES_PER_SECOND
        if self._paced_until > now + 0.01 and not self._over:
            await anyio.sleep(self._paced_until - now)

    async def _handle(self, message: Message, pipe: Pipe) -> None:
        who = self._number, self._attempt
        match message:
            case Report(step, value):
                report = Reported(*who, step, value)
                if not self.keeps_report(report):
                    return
                self._recorder.write(report)
                self._unstored.append(message)
                if not self._storing:
                    self._storing = True
                    self._tasks.start_soon(self._store)
                await self._until_unstored(_MOST_UNSTORED)
            case Log(step, metrics):
                self._recorder.write(Logged(*who, step, self._within_limits(metrics)))
            case Remark(text, warning, topic):
                self._recorder.say(text, warning, topic)
            case Pause(after_report):
                leaves = self.must_leave and not self._over and await self.must_leave(after_report)
                with suppress(OSError, anyio.ClosedResourceError):
                    await pipe.send(Reply(not leaves, b""))
            case Result():
                self._on_result(message)
            case Call(method, arguments):
                asks = method == "storage" and any(name in arguments for name in _ABOUT_RESULTS)
                self.read_results |= asks
                await self._until_unstored(0)  # the pruner must see the latest report
                await self._until_answered(pipe)
                self._unanswered.add(pipe)
                self._study_thread.post(partial(self._answer, message, pipe))
            case _:
                raise PipeError(f"the pipe holds a {type(message).__name__}, which no trial sends")

    def _answer(self, call: Call, pipe: Pipe) -> None:
        """Answers from the study's thread directly, since a trip through the loop costs more."""
        try:
            if self._over and call.method in ("suggest", "should_prune"):  # nobody is waiting
                return
            reply = self._source.answer(self._number, call)
            with suppress(OSError):
                if rest := pipe.send_now(reply):
                    self._study_thread.mailbox.post(partial(self._finish_reply, pipe, rest))
        except BaseException as error:  # the sampler exited, or a second Ctrl-C broke into it
            self._study_thread.mailbox.post(partial(self._on_garbage, one_line(error)))
        finally:
            self.heard()
            self._unanswered.discard(pipe)

    def _finish_reply(self, pipe: Pipe, rest: memoryview) -> None:
        async def write() -> None:
            with suppress(OSError, anyio.ClosedResourceError):
                await pipe.write(rest)

        if pipe in self._pipes:
            self._tasks.start_soon(write)

    async def _until_answered(self, pipe: Pipe) -> None:
        if pipe in self._unanswered:
            await self._study_thread.call(lambda: None)

    def _within_limits(self, metrics: dict[str, float]) -> dict[str, float]:
        """Leaves out metrics beyond the limits, since their names are held in memory."""
        names = set(self._recorder.summary.trials[self._number].metrics or ())
        kept = {}
        for name, value in metrics.items():
            if len(name) <= 200 and (name in names or len(names) < MOST_METRICS):
                names.add(name)
                kept[name] = value
        if len(kept) < len(metrics):
            self._recorder.warn(
                f"Some metrics were left out: a trial may log {MOST_METRICS} names, "
                "of up to 200 characters each."
            )
        return kept

    async def _store(self) -> None:
        """Stores reports in a task of its own, so that a locked database holds up no result."""
        while self._unstored:
            await self._study_thread.call(self._source.store_reports, self._number, self._unstored)
            self._stored.notify()
        self._storing = False

    async def _until_unstored(self, most: int) -> None:
        while len(self._unstored) > most:
            await self._stored.next_notice().wait()
