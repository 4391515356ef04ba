"""One `optimize` call from start to end: opens what it needs, runs it, closes all."""

import dataclasses
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing

import anyio

from gpusched._api import budget
from gpusched._api.before_search import leaving_script
from gpusched._api.history import CallPosition, locate_call, refuse_overflow
from gpusched._api.search import Search
from gpusched._api.session import PendingStop, Session
from gpusched._devices.allocation import current_allocation
from gpusched._devices.discovery import Devices, discover
from gpusched._devices.probe import Probe
from gpusched._engine.ending import Ending, failed_because
from gpusched._engine.environment import Environments
from gpusched._engine.isolation import Isolation
from gpusched._engine.mailbox import Mailbox, SerialThread
from gpusched._engine.pool import Pool
from gpusched._engine.protocols import Hook
from gpusched._engine.scheduler import Scheduler
from gpusched._model import events as ev
from gpusched._model import features
from gpusched._model.errors import GpuschedError, RunFailed, SetupError, one_line
from gpusched._model.outcome import STOP_SIGNALS
from gpusched._model.settings import MAX_SLOTS, Settings
from gpusched._process.launcher import Launcher
from gpusched._process.origin import Origin
from gpusched._process.pipe import make_room_for
from gpusched._record.recorder import Recorder
from gpusched._record.trial_summary import UNFINISHED_CAUSES
from gpusched._study import compat, system_attrs
from gpusched._study.factory import directions_of
from gpusched._study.nodes.takeover import Takeover
from gpusched._study.parts import Parts
from gpusched._study.sampling.exhaustive import grid_size
from gpusched._study.source import StudySource
from gpusched._study.storage.proxy import StorageProxy, is_in_memory, storage_label
from gpusched._study.study_best import BestWatcher
from gpusched._views.live import open_views
from gpusched._worker.frameworks import cpu_only_builds, cpu_only_warning
from gpusched._worker.seeds import run_seeds


class Execution:
    """Forks the origin in the caller's thread when it is made. `run` may be in any thread."""

    def __init__(self, search: Search, session: Session) -> None:
        if session.pending_stop:
            session.pending_stop.enforce(search.settings.resume)
            session.pending_stop = None
        self.ending = Ending()
        self.ended_by_program = False
        self.source: StudySource | None = None
        self._search, self._session = search, session
        self.study, self._settings = search.work.study, search.settings
        self._scheduler: Scheduler | None = None
        if type(compat.storage_of(self.study)) is StorageProxy:  # type: ignore[comparison-overlap]
            raise SetupError(
                "This study is being optimised already. Wait for that run to end, or stop it with "
                "its handle's stop() or with `gpusched control stop`."
            )
        with session.noting_refusal(), leaving_script(search), ExitStack() as self._resources:
            self._open()
            self._resources = self._resources.pop_all()

    def _open(self) -> None:
        keep = self._resources
        self.allocation = current_allocation()  # only now is CUDA_VISIBLE_DEVICES the job's own
        self._state = self._session.state_of(self.study, self._settings)
        self.folder = self._state.folder
        keep.callback(self.folder.remove_if_unused)
        keep.enter_context(self.folder.claim())
        self._summary = self.folder.summary()
        self._trials_before = len(self._summary.trials)
        if self._state.next_call and not self._summary.calls:
            self._session.warn(
                f"The run folder {self.folder.path} was moved or removed since the last optimize "
                "call. The run goes on in a new one there, which lacks the earlier trials' logs."
            )
        self.position = locate_call(
            self.study, self._state, self._summary, self._settings, self._session.is_command
        )
        if self.position.earlier:
            call, is_done = self.position.call, self.position.is_done
            features.call_all("plugin", "restore_call", self._search, self.folder, call, is_done)
        if self.position.is_done:
            self._state.next_call = self.position.call + 1
            return
        if self._session.file_backup:
            self._session.file_backup.stop()
        self._settings = self._search.settings = self._with_recorded_budget(self.position)
        earlier = self.position.earlier
        self._seeds = earlier.started.seeds if earlier else run_seeds(self._settings.seed)
        prepared = (p(self._search, self.folder) for p in features.provided("plugin", "prepare"))
        self._hook_makers = [*filter(None, map(keep.enter_context, filter(None, prepared)))]
        self._origin = keep.enter_context(
            closing(Origin(self._search.work, self._settings.start_method))
        )
        self._hook_makers += features.call_all("plugin", "connect", self._settings)
        self.mailbox = keep.enter_context(closing(Mailbox()))
        self.study_thread = SerialThread(self.mailbox)
        self._nvml_thread = keep.enter_context(closing(SerialThread(self.mailbox)))
        self._disk_thread = keep.enter_context(closing(SerialThread(self.mailbox)))
        self._probe = keep.enter_context(closing(Probe()))

    def _with_recorded_budget(self, position: CallPosition) -> Settings:
        settings = self._settings
        if position.earlier and position.is_past:
            spent = position.earlier.new_trials
            return dataclasses.replace(settings, n_trials=spent, total_trials=None, timeout=None)
        if position.earlier is None:
            return settings
        kept, more = self._session.kept_budget(settings), self._session.more
        limits = {
            name: recorded if name in kept else getattr(settings, name)
            for name, recorded in budget.recorded_budget(position.earlier).items()
        }
        # Each of several nodes must come to the same total, whatever the others have run since.
        size = self._counted_trials() if more and not self.folder.is_shared else 0
        return dataclasses.replace(settings, **budget.raised(limits, more, position.earlier, size))

    def _counted_trials(self) -> int:
        return system_attrs.counted_trials(self.study.get_trials(deepcopy=False))

    def close(self) -> None:
        self._resources.close()

    def interrupt(self, number: int | None = None) -> None:
        """Ends the trials as Ctrl-C does. Any thread may call it."""
        self.ended_by_program = True
        self.mailbox.post(lambda: self._interrupt(number))

    def _on_signal(self, number: int) -> None:
        is_echo = number == self.ending.signal == signal.SIGTERM and self.allocation.repeats_term
        if number in STOP_SIGNALS and not is_echo:
            self._interrupt(number)

    def _interrupt(self, number: int | None) -> None:
        if self._scheduler:
            self._scheduler.interrupt(number)
        else:
            self.ending.interrupted, self.ending.signal = True, number
            self._probe.abort()

    async def run(self, on_start: Callable[[], None] = lambda: None) -> None:
        """Runs the trials, and puts any error in `ending`. Another thread serves `study_thread`."""
        self._nvml_thread.serve_in_thread("nvml")
        self._disk_thread.serve_in_thread("disk")
        async with anyio.create_task_group() as post:
            post.start_soon(self.mailbox.deliver, self._on_signal)
            try:
                with self._session.noting_refusal():
                    await self.study_thread.call(self._origin.start)
                    devices = await self._nvml_thread.call(
                        discover, self._settings, self._probe, self.allocation
                    )
                    self._resources.enter_context(closing(devices))
                    most = self._settings.n_trials or self._settings.total_trials or MAX_SLOTS
                    make_room_for(min(devices.policy.slots, most))
                if not self.ending.interrupted:
                    await self._run_on(devices, on_start)
            except Exception as error:
                self.ending.error = self.ending.error or error
            post.cancel_scope.cancel()

    async def _run_on(self, devices: Devices, on_start: Callable[[], None]) -> None:
        settings, recorder = self._settings, self._open_record(devices)
        source = self.source = StudySource(self.study, settings, self._search.hooks, recorder)
        pool = Pool(devices, settings, self._probe, self._nvml_thread, recorder)
        threads = self.study_thread, self._disk_thread
        isolation = Isolation(recorder, pool.changed)
        environments = Environments(devices, recorder)
        launcher = Launcher(self._origin, environments.threads, recorder.write)
        scheduler = self._scheduler = Scheduler(
            settings, recorder, pool, launcher, source, *threads, isolation, environments
        )
        parts = Parts(settings, recorder, pool, self.study, source, *threads, isolation, scheduler)
        scheduler.hooks += self._hooks(parts)
        scheduler.failures_in_a_row = self._state.failures_in_a_row
        self.ending, spent = scheduler.ending, ""
        on_start()
        try:
            await self.study_thread.call(self._begin_study, self.source)
            await self._disk_thread.call(
                self._session.provenance.record,
                recorder,
                self._session.invocation() is not None,
                self._origin.method == "fork",
            )
            self._session.on_started(self.folder)
            await scheduler.run()
            if not (self.ending.error or self.ending.interrupted):
                spent = await self.study_thread.call(self._why_none_started)
            if self._search.kind == "search" and not self.ending.interrupted:
                await self.study_thread.call(refuse_overflow, self.study, self._summary)
        except OSError as error:
            scheduler.disk_failed(error)
        except Exception as error:
            scheduler.fail(error)
        finally:
            launcher.close()
            await scheduler.sync()
            for hook in scheduler.hooks:
                await hook.after_run()
            await self.study_thread.call(source.end)
            self._record_end(recorder, scheduler, self.source.size, spent)

    def _hooks(self, parts: Parts) -> list[Hook]:
        hooks = [make(parts) for make in self._hook_makers]
        hooks.append(BestWatcher(self.study, parts.recorder, self.study_thread))
        if not is_in_memory(compat.storage_of(self.study)):
            hooks.append(Takeover(parts.recorder, parts.source.predecessors, parts.open_packed))
        return hooks + features.call_all("plugin", "make_hook", parts)

    def _why_none_started(self) -> str:
        """Explains that the budget was spent from the beginning, or returns nothing."""
        run = self._summary
        if len(run.trials) > self._trials_before or self.position.is_past or run.is_queue:
            return ""
        has_command = self._session.invocation() is not None
        return budget.why_none_started(run.calls[-1], self._counted_trials(), has_command)

    def _begin_study(self, source: StudySource) -> None:
        self._session.serving.add(threading.get_ident())
        self._resources.callback(self._session.serving.discard, threading.get_ident())
        if self._settings.seed is not None and self.position == CallPosition(0):
            compat.seed_sampler(self.study.sampler, self._settings.seed)
        source.begin(resumed=self.position.earlier is not None)

    def _open_record(self, devices: Devices) -> Recorder:
        try:
            recorder = self._resources.enter_context(closing(Recorder(self.folder, self._summary)))
            if self._summary.header is None:
                name, invocation = (
                    self._session.name(self.study.study_name),
                    self._session.invocation(),
                )
                recorder.write(
                    ev.Header(ev.FORMAT, secrets.token_hex(8), name, invocation, self._state.index)
                )
            self._resources.enter_context(open_views(recorder, self._settings))
            recorder.write(self._start_event(devices))
            self._resources.enter_context(self._session.recording(recorder))
            for notice in [*devices.notices, *self._origin.notices, *self._search.notices]:
                recorder.write(notice)
            for build in cpu_only_builds() if devices.chosen else ():
                recorder.warn(cpu_only_warning(build))
        except OSError as error:
            raise SetupError(
                f"The run folder {self.folder.path} cannot be written: {error.strerror}."
            ) from None
        self._state.next_call, self._state.restored = self.position.call, True
        return recorder

    def _start_event(self, devices: Devices) -> ev.RunStarted:
        settings, slots = self._settings, devices.policy.slots
        limits = [
            (slots, None),
            (devices.policy.aim, "--per-gpu auto, to begin with"),
            (settings.n_trials, "--trials"),
            (settings.total_trials, "--total-trials"),
            (grid_size(self.study), "the size of the grid"),
        ]
        at_once, limited_by = min(
            ((n, why) for n, why in limits if n is not None), key=lambda x: x[0]
        )
        is_queue = self._search.kind == "queue"
        return ev.RunStarted(
            self.position.call,
            self.study.study_name,
            directions_of(self.study),
            storage_label(compat.storage_of(self.study)),
            tuple(devices.chosen),
            slots,
            self._origin.method,
            self._seeds,
            socket.gethostname(),
            os.getpid(),
            settings.n_trials,
            settings.total_trials,
            settings.timeout,
            at_once,
            limited_by,
            resumed=self.position.earlier is not None,
            sampler=None if is_queue else type(self.study.sampler).__name__,
            pruner=None if is_queue else type(self.study.pruner).__name__,
            jobs=self._search.jobs,
            program_state=self._search.program_state,
            kind=self._search.kind,
        )

    def _record_end(
        self, recorder: Recorder, scheduler: Scheduler, study_size: int, note: str
    ) -> None:
        ending, session = self.ending, self._session
        own = [t for t in self._summary.trials.values() if t.call == self.position.call]
        own = [trial for trial in own if trial.cause not in UNFINISHED_CAUSES]
        good = sum(trial.state != "FAIL" for trial in own)
        session.tried, session.succeeded = session.tried + len(own), session.succeeded + good
        session.trials += own
        drained = scheduler.course.draining
        is_ordered = drained or (ending.interrupted and not ending.signal)
        if is_ordered and not self.ended_by_program:
            session.pending_stop = PendingStop(session.invocation(), self._settings.resume)
        if ending.interrupted:
            session.interrupted_by = ending.signal
        if recorder.missing:
            message, now = _fate_of_folder(recorder)
            session.shown = ending.error = RunFailed(message)
            recorder.write(ev.RunEnded("failed", study_size, message, folder_now=now))
        elif ending.interrupted:
            recorder.write(ev.RunEnded("interrupted", study_size, signal=ending.signal))
        elif error := ending.error:
            message = str(error) if isinstance(error, GpuschedError) else one_line(error)
            recorder.write(ev.RunEnded("failed", study_size, recorder.secrets.hide(message)))
            if not recorder.has_failed:
                session.shown = error
        else:
            self._state.next_call = self.position.call + (not drained)
            recorder.write(ev.RunEnded("interrupted" if drained else "finished", study_size, note))
            if session.raises_if_all_fail and (last := scheduler.last_failure):
                if not good and not last.caught:
                    every = f"All {len(own)} trials failed. The last:"
                    start = every if own[1:] else "The only trial failed:"
                    ending.error = failed_because(start, last)
                elif most := session.most_failed([*self._summary.trials.values()]):
                    ending.error = failed_because(f"{most} The last:", last)
        goes_on = not (ending.error or ending.interrupted)
        self._state.failures_in_a_row = scheduler.failures_in_a_row if goes_on else 0


def _fate_of_folder(recorder: Recorder) -> tuple[str, str | None]:
    """Returns the message for a run folder that has gone, and `RunEnded.folder_now`."""
    folder, storage = recorder.folder, recorder.summary.calls[-1].started.storage
    if recorder.missing == folder.journal:
        return f"The run stopped, since {folder.journal} was moved or removed.", None
    if place := recorder.moved_to():
        return f"The run stopped, since its folder {folder.path} was moved to {place}.", str(place)
    left = f"the study is in {storage}" if storage else "its results are only those printed here"
    return f"The run stopped, since its folder {folder.path} was removed: {left}.", ""
