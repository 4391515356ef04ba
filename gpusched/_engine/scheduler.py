"""Keeps the pool full of trials until the budget is spent or something stops the run."""

import time
from collections import deque
from contextlib import ExitStack
from functools import partial

import anyio
from anyio.abc import TaskGroup

from gpusched._engine import retry
from gpusched._engine.attempt import Attempt
from gpusched._engine.attempt_record import AttemptRecord
from gpusched._engine.ending import Ending, failed_because
from gpusched._engine.environment import Environments
from gpusched._engine.isolation import Isolation, Transaction
from gpusched._engine.mailbox import SerialThread
from gpusched._engine.pool import Pool
from gpusched._engine.protocols import Hook
from gpusched._engine.source import TrialSource
from gpusched._model.errors import RunFailed, StorageFailed, one_line
from gpusched._model.events import Notice, ResultReceived, Steered
from gpusched._model.outcome import Cause, Outcome, Supply, failure, signal_name
from gpusched._model.settings import Settings
from gpusched._model.units import show_duration
from gpusched._placement.policy import POLICY_EVENTS, Grant, Request
from gpusched._process.launcher import Launcher
from gpusched._record.recorder import Recorder

_ASK_AGAIN_SECONDS = 0.05
_SYNC_SECONDS = 1.0
_KILLED = failure("killed", "killed by the run's owner")


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        recorder: Recorder,
        pool: Pool,
        launcher: Launcher,
        source: TrialSource,
        study_thread: SerialThread,
        disk_thread: SerialThread,
        isolation: Isolation,
        environments: Environments,
    ) -> None:
        self.hooks: list[Hook] = []
        self.ending = Ending()
        self.course = Steered(settings.n_trials)
        self.last_failure: Outcome | None = None
        self.failures_in_a_row = 0
        self._settings, self._recorder, self._pool, self._source = settings, recorder, pool, source
        self._study_thread, self._disk_thread = study_thread, disk_thread
        self._launcher = launcher
        parts = settings, recorder, pool, launcher, source, study_thread, disk_thread, environments
        self._new_attempt = partial(Attempt, *parts, self._before_attempt, self._on_result)
        self._call = recorder.summary.calls[-1]
        self._began = time.monotonic() - self._call.elapsed
        self._isolation, self._open_trials = isolation, isolation.open_trials
        self._accepting = anyio.Lock(fast_acquire=True)
        self._killed: set[int] = set()
        self._source_had_none = False  # when it was last asked for a trial
        self._attempts: dict[int, Attempt] = {}
        self._waiting: deque[Request] = deque()  # further attempts, which go before new trials
        post = study_thread.mailbox.post
        pool.gpus.on_fault, pool.on_give_up = self._gpu_failed, self._no_place_left
        source.on_lost = lambda number: post(lambda: self._let_go(number))
        recorder.on_error = lambda error: post(lambda: self.disk_failed(error))

    async def run(self) -> None:
        self._recorder.subscribe(POLICY_EVENTS, self._pool.devices.policy.observe)
        async with anyio.create_task_group() as background:
            background.start_soon(self._pool.watch)
            background.start_soon(self._keep_synced)
            background.start_soon(self._launcher.keep_preloading)
            for hook in self.hooks:
                background.start_soon(hook.during_run)
            async with anyio.create_task_group() as trials:
                await self._dispatch(trials)
                self._tell_demand(spent=True)
            background.cancel_scope.cancel()
        self._pool.finish()

    async def sync(self) -> None:
        """Syncs the event log and the mirror, so that they survive a power cut."""
        try:
            await self._disk_thread.call(self._recorder.sync)
            await self._disk_thread.call(self._source.sync)
        except OSError as error:
            self.disk_failed(error)

    async def _keep_synced(self) -> None:
        while True:
            await anyio.sleep(_SYNC_SECONDS)
            await self.sync()

    # ---- ways to stop ----

    def interrupt(self, signal: int | None = None) -> None:
        """Ends all trials: with their grace the first time, and at once the second."""
        again, ending = self.ending.interrupted, self.ending
        ending.interrupted, ending.signal = True, ending.signal or signal
        if not again and self._attempts:
            grace = show_duration(self._settings.grace)
            hint = " Ctrl-C again kills them at once." if signal == 2 else ""
            self._recorder.write(
                Notice(f"Stopping: trials have {grace} to end.{hint}", stopping=True)
            )
        message = f"interrupted by {signal_name(signal)}" if signal else "interrupted"
        self._halt_all("interrupted", message, at_once=again)

    def disk_failed(self, error: OSError) -> None:
        reason = f"{error.strerror} ({error.filename})" if error.filename else str(error)
        self.fail(
            RunFailed(f"The run folder cannot be written: {reason}. Free some space, then resume.")
        )
        self._halt_all("interrupted", "interrupted: the run folder cannot be written")

    def fail(self, error: BaseException) -> None:
        """Start no more trials. Those that are running may finish: their results are good."""
        if self.ending.error is None:
            self.ending.error = error
            if self._attempts and isinstance(error, Exception):
                text = "The run is stopping; the trials that are running may finish."
                self._recorder.write(Notice(text, warning=True, stopping=True))
        self._pool.changed.notify()

    def _halt_all(self, cause: Cause, message: str, *, at_once: bool = False) -> None:
        self.ending.halt = self.ending.halt or failure(cause, message)
        self._source.give_up()
        for hook in self.hooks:
            hook.on_halt(at_once)
        for attempt in self._attempts.values():
            attempt.halt(cause, message, at_once=at_once)
        self._pool.changed.notify()

    def _gpu_failed(self, uuid: str, reason: str) -> None:
        self.move_trials_off(uuid, reason)
        if why := self._pool.gpus.why_none_is_left():
            self._no_place_left(RunFailed(why))

    def _no_place_left(self, error: RunFailed) -> None:
        self.ending.halt = self.ending.halt or failure("gpu-lost", str(error))
        self.ending.error = self.ending.error or error
        self._pool.changed.notify()

    def _let_go(self, number: int) -> None:
        if attempt := self._attempts.get(number):
            attempt.halt("interrupted", "another node has taken it over", at_once=True)

    # ---- steering ----

    def steer(self, course: Steered) -> None:
        self.course, self._source_had_none = course, False
        self._recorder.write(course)
        self._pool.changed.notify()

    def kill_trial(self, number: int) -> bool:
        """Ends a trial for good. Returns False if it neither runs nor waits for an attempt."""
        if attempt := self._attempts.get(number):
            attempt.halt("killed", _KILLED.message)
        elif number not in self._open_trials or self._recorder.summary.trials[number].outcome:
            return False
        self._killed.add(number)
        self._pool.changed.notify()
        return True

    def move_trials_off(self, uuid: str, reason: str) -> None:
        """Ends the attempts on a GPU. Their trials run again elsewhere, and lose no retry."""
        for attempt in self._attempts.values():
            if uuid in attempt.grant.gpus:
                attempt.halt("gpu-lost", reason)

    # ---- new trials ----

    async def _dispatch(self, trials: TaskGroup) -> None:
        while not (self.ending.error or self.ending.interrupted):
            changed = self._pool.changed.next_notice()
            has_work = self._source.may_have_work(self._budget_left())
            spent = self.course.draining or not has_work
            holding = spent or self.course.paused or not self._isolation.admits(None)
            holding = holding or any(hook.holds_back_trials() for hook in self.hooks)
            self._tell_demand(spent)
            grant = None if holding else self._pool.take(Request(), self._waiting)
            answer = await self._ask(grant) if grant else Supply.SPENT if spent else None
            if grant and isinstance(answer, int):
                self._open_trials.add(answer)
                trials.start_soon(self._trial, answer, grant)
            elif answer is Supply.SPENT and not self._open_trials:
                return
            elif answer is Supply.SPENT:  # until the last trial ends, the budget can be raised
                await (changed if spent else self._pool.changed.next_notice()).wait()
            elif answer in (Supply.LATER, Supply.STANDBY):
                await anyio.sleep(_ASK_AGAIN_SECONDS)
            else:
                await changed.wait()

    def _tell_demand(self, spent: bool) -> None:
        to_come = 0 if spent or self._source_had_none else self._trials_to_come()
        if self._isolation.more_to_come != (to_come != 0):
            self._isolation.more_to_come = to_come != 0
            self._isolation.notify()
        for hook in self.hooks:
            hook.on_demand(to_come)

    def _trials_to_come(self) -> int | None:
        """Returns the most trials that have yet to start, or None if only the source can tell."""
        started, n_trials = self._call.started, self.course.n_trials
        limits = [] if n_trials is None else [n_trials]
        if started.limited_by and n_trials == started.n_trials:  # a small grid or total
            limits.append(started.at_once)
        if self.course.paused or not limits:
            return None
        return max(0, min(limits) - self._call.new_trials) + self._source.replacements_left

    def _budget_left(self) -> bool:
        n_trials, timeout = self.course.n_trials, self._settings.timeout
        return (n_trials is None or self._call.new_trials < n_trials) and (
            timeout is None or time.monotonic() - self._began < timeout
        )

    async def _ask(self, grant: Grant) -> int | Supply:
        def ask() -> int | Supply:
            # This is checked in the study's thread, since the last `tell` may have stopped the run.
            if self.ending.error or self.ending.interrupted:
                return Supply.SPENT
            if self.course.draining or self.course.paused:
                return Supply.LATER
            return self._source.ask(self._budget_left())

        answer: int | Supply = Supply.SPENT
        try:
            answer = await self._study_thread.call(ask)
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            self.fail(error)
        self._source_had_none = not isinstance(answer, int)
        if not isinstance(answer, int):
            self._pool.give_back(grant)
        return answer

    # ---- one trial ----

    async def _trial(self, number: int, first: Grant) -> None:
        past: list[retry.PastAttempt] = []
        grant: Grant | None = first
        is_in_pool = self._recorder.summary.pool.issuperset(first.gpus)
        if not (is_in_pool and self._isolation.admits(number)):  # that changed during the `ask`
            self._pool.give_back(first)
            grant = await self._wait_for_place(Request(number))
        while grant:
            attempt = self._new_attempt(number, len(past), grant)
            # Nothing yields to the loop from here to the `tell`, so it comes before the next `ask`.
            outcome, request = await self._transact(attempt, past)
            if request is None:
                self._count_failure(outcome)
                break
            grant = await self._wait_for_place(request)
        else:
            outcome = _KILLED if number in self._killed else self.ending.halt or _KILLED
            self._recorder.write(ResultReceived(number, outcome))
        for hook in self.hooks:
            await hook.before_tell(number, outcome)
        await self._study_thread.call(self._tell, number, outcome)
        for hook in self.hooks:
            hook.after_tell(number)
        self._open_trials.remove(number)
        self._pool.changed.notify()

    async def _transact(
        self, attempt: Attempt, past: list[retry.PastAttempt]
    ) -> tuple[Outcome, Request | None]:
        """Runs, validates and records an attempt. Returns what the next one needs, if any."""
        number, grant = attempt.number, attempt.grant
        ending = AttemptRecord(attempt, self._recorder, self._pool)
        transaction = self._isolation.transactions[number] = Transaction(
            partial(attempt.halt, "conflict", at_once=True), lambda: ending.hold(outcome)
        )
        outcome = await self._attempt(attempt)
        transaction.is_running, usage = False, ending.take_usage()
        this = retry.PastAttempt(grant, outcome, usage)
        request = retry.next_request(number, [*past, this], self._settings)
        if request is None and outcome.cause != "interrupted":
            outcome = await self._commit(attempt, outcome, transaction)
        if transaction.conflict and outcome.cause not in ("interrupted", "killed"):
            outcome = failure("conflict", transaction.conflict)
            this = retry.PastAttempt(grant, outcome, usage)
            request = retry.next_request(number, [*past, this], self._settings) or Request(number)
        past.append(this)
        if request is None:
            outcome = retry.as_recorded(outcome, self._settings)
        try:
            for hook in self.hooks if outcome.cause == "conflict" else ():
                await hook.on_discard(attempt)
            if outcome.cause:
                await self._disk_thread.call(ending.clear_up, outcome)
        except OSError as error:
            self.disk_failed(error)
        del self._isolation.transactions[number]
        ending.close(outcome, final=request is None)
        self._isolation.notify()
        return outcome, request

    async def _commit(
        self, attempt: Attempt, outcome: Outcome, transaction: Transaction
    ) -> Outcome:
        """Has the hooks validate the attempt, and accept it unless it is discarded."""
        try:
            with transaction.validation:
                for hook in self.hooks:
                    if transaction.conflict is None:
                        await hook.validate(attempt, outcome)
            async with self._accepting:
                transaction.is_accepted = transaction.conflict is None
                for hook in self.hooks if transaction.is_accepted else ():
                    await hook.accept(attempt, outcome)
        except OSError as error:
            self.disk_failed(error)
            return failure("interrupted", one_line(error))
        except RunFailed as error:
            self.fail(error)
            self._halt_all("interrupted", "interrupted: the run cannot go on")
            return failure("interrupted", str(error))
        return outcome

    async def _attempt(self, attempt: Attempt) -> Outcome:
        self._attempts[attempt.number] = attempt
        if (halt := self.ending.halt) and halt.cause:
            attempt.halt(halt.cause, halt.message)
        try:
            outcome = await attempt.run()
        except Exception as error:  # no process can be started any more, or a fault of our own
            self.fail(error)
            outcome = failure("interrupted", str(error))
        finally:
            del self._attempts[attempt.number]
        ended = attempt.ended
        if ended.log_error:
            self.disk_failed(OSError(ended.log_error))
        return self._pool.judge(attempt.number, attempt.grant, outcome, ended)

    async def _before_attempt(self, attempt: Attempt) -> None:
        for hook in self.hooks:
            await hook.before_attempt(attempt)

    def _on_result(self, attempt: Attempt) -> None:
        for hook in self.hooks:
            hook.on_result(attempt)

    def _count_failure(self, outcome: Outcome) -> None:
        streak = self.failures_in_a_row = retry.failures_in_a_row(self.failures_in_a_row, outcome)
        if outcome.state == "FAIL" and outcome.cause != "interrupted":
            self.last_failure = outcome
        if 0 < self._settings.max_failures <= streak and outcome.state == "FAIL":
            failures = "1 failure" if streak == 1 else f"{streak} failures in a row"
            message = f"Stopped after {failures} (--max-failures):"
            error = failed_because(message, outcome)
            error._exception = outcome.exception if self._settings.max_failures == 1 else b""
            self.fail(error)

    async def _wait_for_place(self, request: Request) -> Grant | None:
        self._waiting.append(request)
        try:
            while self.ending.halt is None and request.number not in self._killed:
                changed = self._pool.changed.next_notice()
                admits = self._isolation.admits
                older = list(self._waiting)[: self._waiting.index(request)]
                older = [each for each in older if admits(each.number)]
                if admits(request.number) and (grant := self._pool.take(request, older)):
                    return grant
                await changed.wait()
            return None
        finally:
            self._waiting.remove(request)
            self._pool.changed.notify()

    def _tell(self, number: int, outcome: Outcome) -> None:
        """Tells the study, in its own thread, and notes any error before the next `ask`."""
        try:
            with ExitStack() as stack:
                for hook in self.hooks:
                    stack.enter_context(hook.around_tell(number, outcome))
                self._source.tell(number, outcome)
        except BaseException as error:
            if isinstance(error, StorageFailed):
                self._recorder.warn(
                    f"Trial {number} could not be stored ({error}). It is kept in the run "
                    "folder, and resume stores it."
                )
            self.ending.error = self.ending.error or error
