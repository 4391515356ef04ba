"""Elastic width in a run: puts its policy in the pool, and a resizer beside each attempt."""

import time
from functools import partial

import anyio

from gpusched._engine.attempt import Attempt
from gpusched._engine.mailbox import Notifier, SerialThread
from gpusched._engine.pool import Pool
from gpusched._engine.protocols import Hook
from gpusched._features.elastic.policy import ElasticPlacement, Move
from gpusched._features.elastic.saves import SavePoints
from gpusched._model.assignment import SUSPENDABLE
from gpusched._model.events import Notice, Reported
from gpusched._model.settings import Settings
from gpusched._model.units import counted, show_duration
from gpusched._record.recorder import Recorder
from gpusched._record.saved_files import QUIET_SECONDS, Files, being_written, saved_files


class Elastic(Hook):
    def __init__(
        self, settings: Settings, recorder: Recorder, pool: Pool, disk_thread: SerialThread
    ) -> None:
        self._grace, self._recorder = settings.grace, recorder
        self._pool, self._disk_thread = pool, disk_thread
        self._policy = ElasticPlacement(pool.devices.chosen, settings, pool.devices.distances)
        pool.use_policy(self._policy)

    def on_demand(self, to_come: int | None) -> None:
        """Trials are widened only onto GPUs that no new trial is going to need."""
        self._policy.to_come = to_come

    async def before_attempt(self, attempt: Attempt) -> None:
        resizer = Resizer(attempt, self._policy, self._pool, self._recorder, self._disk_thread)
        attempt.variables[SUSPENDABLE] = "1"
        attempt.conversation.keeps_report = resizer.take_report
        attempt.conversation.must_leave = resizer.must_leave
        attempt.watchers.append(partial(resizer.watch, self._grace))


_LOOK_EVERY = 0.03
_SETTLE_LIMIT = 10.0
_MOST_UNSETTLED = 3
_UNWIND_SECONDS = 2.0
_LAST_SAVE_LIMIT = 120.0


class Resizer:
    """Ends an attempt just after it has saved, when its trial is due on other GPUs."""

    def __init__(
        self,
        attempt: Attempt,
        elastic: ElasticPlacement,
        pool: Pool,
        recorder: Recorder,
        disk_thread: SerialThread,
    ) -> None:
        self._attempt, self._number, self._elastic = attempt, attempt.number, elastic
        self._pool, self._recorder, self._disk_thread = pool, recorder, disk_thread
        self._folder = recorder.folder.checkpoint(recorder.summary.origin_of(attempt.number))
        self._points = SavePoints(saved_files(self._folder))
        self._turn, self._called = anyio.Lock(fast_acquire=True), Notifier()
        self._pid = self._unsettled = 0
        self._leaving = False
        self._open_file: str | None = None

    def take_report(self, report: Reported) -> bool:
        """Returns whether to keep the report: not if an earlier attempt has reported its step."""
        recorder, elastic = self._recorder, self._elastic
        elastic.note_facts(self._number, recorder.summary.trials[self._number].params.items())
        if (lost := elastic.step_lost_before(self._number, report.step)) is not None:
            recorder.warn(
                f"Trial {self._number} has no report for step {lost}: it was resized after it had "
                "saved that step. Save just before reporting. From now on, trials are resized only "
                "at a report."
            )
            elastic.stops_between_calls = False
        if not elastic.is_repeat(self._number, report.step):
            return True
        report.time = time.time()
        elastic.observe(report)
        if elastic.starts_over is not None:
            recorder.warn(
                f"Trial {elastic.starts_over} started over when it was resized, so no further "
                "trial is resized. Load the checkpoint in checkpoint_dir, and go on from its step."
            )
        return False

    async def must_leave(self, after_report: bool) -> bool:
        """Whether the attempt should end now. The trial waits for this answer."""
        async with self._turn:
            if not self._leaving:
                points, now, files = self._points, time.time(), self._look()
                if points.at_report(files, now) if after_report else points.at_further_call(files):
                    await self._consider()
                if after_report:
                    if points.saved_lately:
                        self._elastic.note_save(self._number)
                    self._explain_idle_gpus()
        self._called.notify()
        return self._leaving

    async def watch(self, grace: float) -> None:
        """Stops the trial after a save that no call follows, or if it does not leave when told."""
        process = self._attempt.process
        assert process and process.pid
        self._pid = process.pid
        while not self._leaving:
            called = self._called.next_notice()
            while self._awaits_save() and not called.is_set() and self._move():
                await anyio.sleep(_LOOK_EVERY)
                async with self._turn:
                    if self._points.between_calls(self._look()):
                        await self._consider()
                        if self._leaving:
                            process.stop(grace)
                            return
                        break
            await called.wait()
        await anyio.sleep(_UNWIND_SECONDS)
        with anyio.move_on_after(_LAST_SAVE_LIMIT):  # a `finally` block or a rank may be saving
            await self._until_whole()
        process.stop(grace)

    def _awaits_save(self) -> bool:
        return self._points.expects_save and self._elastic.stops_between_calls

    def _move(self) -> Move | None:
        if self._leaving or self._unsettled >= _MOST_UNSETTLED:
            return None
        return self._elastic.move_for(self._number, self._pool.states())

    async def _consider(self) -> None:
        self._elastic.note_save(self._number)
        if not (self._move() and await self._settle()):
            return
        if (move := self._move()) and self._attempt.suspend(self._reason(move)):
            self._elastic.promise(move)
            self._leaving = True

    def _look(self) -> Files:
        """Lists the checkpoint here, as in the disk's thread the trial would wait for fsyncs."""
        return saved_files(self._folder)

    async def _until_whole(self) -> None:
        """Waits until nothing in the checkpoint changes, and nobody has it open."""
        files, disk = self._look(), self._disk_thread
        while True:
            await anyio.sleep(QUIET_SECONDS)
            self._open_file = await disk.call(being_written, self._folder, self._pid)
            before, files = files, self._look()
            if self._open_file is None and files == before:
                return

    async def _settle(self) -> bool:
        with anyio.move_on_after(_SETTLE_LIMIT):
            await self._until_whole()
            return True
        self._unsettled += 1
        if self._unsettled == _MOST_UNSETTLED:
            self._recorder.warn(
                f"Trial {self._number} is not resized: it keeps writing to "
                f"{self._open_file or 'its checkpoint'} after it has reported."
            )
        return False

    def _reason(self, move: Move) -> str:
        trial = self._recorder.summary.trials[self._number]
        had, gets = len(trial.attempts[-1].gpus), len(move.gpus)
        faster = move.left_after < move.left
        change = f"from {had} to {counted(gets, 'GPU')}"
        if had == gets:
            change = "to a GPU of its own" if faster else "to a shared GPU"
        times = [show_duration(max(1, round(left))) for left in (move.left_after, move.left)]
        why = "to end in about {} instead of {}".format(*times) if faster else "to make room"
        return f"{change} after step {trial.step}, {why}"

    def _explain_idle_gpus(self) -> None:
        if not self._elastic.has_idle_gpu(self._pool.states()):
            return
        if self._points.has_saved and self._elastic.lacks_total(self._number):
            text = "no finished trial shows how many steps it has left. --total-steps states it."
        elif self._points.saves_nothing:
            text = "it has saved nothing in gpusched.current().checkpoint_dir."
        else:
            return
        self._recorder.write(Notice(f"A GPU is idle, and a trial is not widened: {text}"))
