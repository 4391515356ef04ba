"""One attempt, from its launch until its whole process tree is dead."""

import math
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from gpusched._engine.conversation import Conversation
from gpusched._engine.diagnosis import Halt, conclude
from gpusched._engine.environment import Environments
from gpusched._engine.exiting import wait_while_working
from gpusched._engine.mailbox import SerialThread
from gpusched._engine.pool import Pool
from gpusched._engine.source import TrialSource
from gpusched._model.errors import one_line
from gpusched._model.events import AttemptStarted, ResultReceived
from gpusched._model.messages import Ended, Launch, Result
from gpusched._model.outcome import STOP_SIGNALS, SUSPENDED, Cause, Outcome
from gpusched._model.settings import Settings
from gpusched._model.units import show_duration
from gpusched._placement.policy import Grant
from gpusched._process.launcher import Launcher, Process
from gpusched._process.pipe import Listener
from gpusched._record import checkpoints
from gpusched._record.recorder import Recorder
from gpusched._worker.frameworks import cpu_only_warning

_CATCH_UP_SECONDS = 0.2
_SIGNAL_LAG = 1.0  # how much later than a trial the scheduler may get the same signal


class Attempt:
    """Runs one process tree for a trial. A failed or suspended trial may get a further attempt."""

    def __init__(
        self,
        settings: Settings,
        recorder: Recorder,
        pool: Pool,
        launcher: Launcher,
        source: TrialSource,
        study_thread: SerialThread,
        disk_thread: SerialThread,
        environments: Environments,
        prepare: Callable[["Attempt"], Awaitable[None]],
        on_result: Callable[["Attempt"], None],
        number: int,
        index: int,
        grant: Grant,
    ) -> None:
        self.number, self.index, self.grant = number, index, grant
        self.provisional = False  # a hook sets it, and its result counts only once it is accepted
        self.records: set[str] = set()  # the records that it has set, known once it has ended
        self.lost_records: set[str] = set()  # of those, the ones that an earlier trial has beaten
        self.variables: dict[str, str] = {}  # what hooks add to its environment
        self.watchers: list[Callable[[], Any]] = []  # tasks that run while its tree lives
        self.process: Process | None = None
        self.ended = Ended(None)
        self._settings, self._recorder, self._pool = settings, recorder, pool
        self._launcher, self._environments = launcher, environments
        self._disk_thread, self._prepare, self._on_result = disk_thread, prepare, on_result
        self.conversation = Conversation(
            number,
            index,
            recorder,
            source,
            study_thread,
            self._take_result,
            partial(self.halt, "bad-value"),
        )
        self._launching = anyio.CancelScope()
        self._halt: Halt | None = None
        self._result: Result | None = None
        self._returned, self._halted = anyio.Event(), anyio.Event()

    @property
    def read_results(self) -> bool:
        """Whether it has asked the study about other trials."""
        return self.conversation.read_results

    async def run(self) -> Outcome:
        recorder = self._recorder
        recorder.write(AttemptStarted(self.number, self.index, self.grant.slot, self.grant.gpus))
        try:
            await self._run_process()
        except OSError as error:  # out of descriptors, most likely
            self.ended = Ended(None, start_error=one_line(error))
        if self._result and self._result.signalled:
            await self._allow_for_signal_to_all(_SIGNAL_LAG)
        if self._result is None or self._result.outcome.cause:
            await self._look_for_outside_cause()
            checkpoint = recorder.folder.checkpoint(self.number)
            await self._disk_thread.call(checkpoints.drop_partial, checkpoint)
        limit, on_gpu = self._settings.trial_timeout, bool(self.grant.gpus)
        return self._without_secrets(conclude(self._result, self.ended, self._halt, limit, on_gpu))

    def halt(self, cause: Cause, message: str, *, at_once: bool = False) -> None:
        """Sends TERM, and KILL after the grace. The first cause counts, unless it suspends."""
        if self._halt is None:
            self._halt = Halt(cause, message, time.monotonic())
        elif self._halt.cause == SUSPENDED:
            self._halt = Halt(cause, message, self._halt.at)
        self._halted.set()
        self._launching.cancel()
        if self.process:
            self.process.stop(0 if at_once else self._settings.grace, cause == "stalled")

    def suspend(self, reason: str) -> bool:
        """Marks it as suspended, unless it is ending anyway. The caller must end the process."""
        if self._halt or self._result or not self.process or self.process.ended:
            return False
        self._halt = Halt(SUSPENDED, reason, time.monotonic())
        return True

    async def _allow_for_signal_to_all(self, seconds: float) -> None:
        """Drops a result that was only the trial's answer to a signal sent to the whole job."""
        with anyio.move_on_after(seconds):
            await self._halted.wait()
        halt, result = self._halt, self._result
        is_answer = halt and result and (result.signalled or halt.at - result.at < _SIGNAL_LAG)
        if is_answer and halt and halt.cause == "interrupted":
            self._result = None

    def _take_result(self, result: Result) -> None:
        assert self.process
        if self._result and result.outcome.state == "FAIL":  # it follows from another rank's end
            return
        self._result = result
        self._returned.set()
        self._launcher.learn(result.late_imports)
        for build in result.cpu_only:
            self._recorder.warn(cpu_only_warning(build))
        self._on_result(self)
        in_time = result.at < min(self.process.deadline, self._halt.at if self._halt else math.inf)
        if in_time and result.outcome.cause is None and not (result.signalled or self.provisional):
            outcome = self._without_secrets(result.outcome)
            self._recorder.write(ResultReceived(self.number, outcome))

    async def _run_process(self) -> None:
        with ExitStack() as cleanup:
            with self._launching:
                await self._prepare(self)
                self._prepare_folder()
                listener = cleanup.enter_context(closing(Listener()))
                variables = self._environments.for_attempt(
                    self.number, self.index, self.grant, listener.address, self._settings
                )
                environment = cleanup.enter_context(variables) | self.variables
                order = self._order(environment, listener.address)
                self.process = await self._launcher.launch(order)
            if process := self.process:
                cleanup.callback(self._launcher.release, process)
                if process.pid:
                    self._pool.started(self.grant, self.number, process.pid)
                if self._halt:
                    process.stop(0)
                await self._attend(process, listener)

    def _prepare_folder(self) -> None:
        recorder = self._recorder
        try:
            origin = recorder.summary.origin_of(self.number)
            checkpoints.prepare(recorder.folder, self.number, origin)
        except OSError as error:
            recorder.on_error(error)

    def _order(self, variables: dict[str, str], address: str) -> Launch:
        settings = self._settings
        return Launch(
            variables,
            address,
            self._environments.threads * (1 if settings.ddp else len(self.grant.gpus) or 1),
            os.fsencode(self._recorder.folder.output(self.number)),
            settings.log_limit,
            settings.grace,
            self._time_allowed(),
            announce_output=settings.stall_timeout is not None,
            secrets=self._recorder.secrets.placeholders,
        )

    def _time_allowed(self) -> float | None:
        """Returns what is left of the time limit, which goes on across suspensions."""
        if (limit := self._settings.trial_timeout) is None:
            return None
        stretch = self._recorder.summary.trials[self.number].resize_chain
        return max(0.001, limit - sum(attempt.seconds for attempt in stretch))

    async def _attend(self, process: Process, listener: Listener) -> None:
        async with self.conversation.held_at(listener), anyio.create_task_group() as watchers:
            watchers.start_soon(self._watch_silence, process)
            for watcher in self.watchers if process.pid else ():
                watchers.start_soon(watcher)
            self.ended = await process.wait(self.conversation.heard)
            watchers.cancel_scope.cancel()

    async def _watch_silence(self, process: Process) -> None:
        limit, silence = self._settings.stall_timeout, self.conversation.silence
        self.conversation.heard()
        while limit and not self._returned.is_set():
            if silence() >= limit:
                # The scheduler may have stood still, as after Ctrl-Z, and have output yet to read.
                await anyio.sleep(_CATCH_UP_SECONDS)
            if silence() >= limit and not self._returned.is_set():
                self.halt("stalled", f"stalled: no report or output for {show_duration(limit)}")
                return
            with anyio.move_on_after(limit - silence()):
                await self._returned.wait()
        await self._returned.wait()
        assert process.pid
        output = self._recorder.folder.output(self.number)
        await wait_while_working(process.pid, output, self._settings.grace, self._recorder)
        process.stop(min(self._settings.grace, 1.0))

    async def _look_for_outside_cause(self) -> None:
        """Checks whether a lost GPU or a signal to the whole job caused the failure."""
        if self.ended.timed_out_at:
            return
        if self._pool.devices.allocation.repeats_term:  # Slurm sends TERM to every process
            await self._allow_for_signal_to_all(_CATCH_UP_SECONDS)
        if self._halt:
            return
        if self._result is None and -(self.ended.status or 0) in STOP_SIGNALS:
            await anyio.sleep(_CATCH_UP_SECONDS)
        await self._pool.check_now()
        if (
            self._halt
            and self._result
            and (self._halt.cause == "gpu-lost" or self._result.signalled)
        ):
            self._result = None

    def _without_secrets(self, outcome: Outcome) -> Outcome:
        hide = self._recorder.secrets.hide
        return replace(outcome, message=hide(outcome.message), details=hide(outcome.details))
