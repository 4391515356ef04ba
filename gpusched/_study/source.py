"""Does for the scheduler what `Study.optimize` does for itself. All of it runs in one thread."""

import copy
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import optuna
from msgspec import Struct
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.errors import RunFailed, StorageFailed, one_line
from gpusched._model.events import ObjectivesNamed, StudyStopped
from gpusched._model.messages import Call, Reply, Report
from gpusched._model.outcome import Outcome, Supply, failure
from gpusched._model.settings import Settings
from gpusched._record.recorder import Recorder
from gpusched._record.trial_summary import UNFINISHED_CAUSES
from gpusched._study import compat
from gpusched._study.nodes.coordination import admit_to_sqlite
from gpusched._study.nodes.lease import Heartbeat, Lease
from gpusched._study.planning import Budget
from gpusched._study.recovery import recover
from gpusched._study.reports import Reports
from gpusched._study.requests import Requests
from gpusched._study.sampling.exhaustive import (
    abandoned_grid_points,
    is_brute_force,
    is_exhaustive,
    with_full_branches_closed,
    with_points,
    with_points_kept,
)
from gpusched._study.starter import Starter, StoredStarter, reseed_apart
from gpusched._study.storage.mirror import Mirror
from gpusched._study.storage.proxy import (
    RetryingStorage,
    StorageProxy,
    is_in_memory,
    is_private,
    is_sqlite,
    storage_url,
)
from gpusched._study.system_attrs import was_cut_short
from gpusched._study.trial_store import TrialStore

Callback = Callable[[optuna.Study, FrozenTrial], None]


class Callbacks(Struct, frozen=True):
    """The arguments of `optimize` that act between trials."""

    callbacks: list[Callback] = []
    show_progress_bar: bool = False


class StudySource:
    def __init__(
        self, study: optuna.Study, settings: Settings, callbacks: Callbacks, recorder: Recorder
    ) -> None:
        self._study, self._settings, self._recorder = study, settings, recorder
        self._callbacks = callbacks
        self._store = TrialStore(study, recorder)
        self._reports = Reports(study, recorder)
        self._requests = Requests(study, recorder, self._reports)
        self.storage_calls = self._requests.storage_calls
        """By a storage's method, what answers trials in its place, given their numbers too."""
        self._retrying = RetryingStorage(compat.storage_of(study), recorder)
        self._mirror: Mirror | None = None
        self.lease: Lease | None = None  # only in a study that other processes can reach
        self._running: dict[int, optuna.Trial] = {}
        self._attached: dict[int, set[str]] = {}
        self._heartbeat = Heartbeat(study, self._running)
        self._starter = Starter(self._store, self._running, self._heartbeat)
        self._last_served: int | None = None
        self._cleanup = ExitStack()
        self._began = time.monotonic()
        self._stopped = False
        self.in_users_code = False
        self.size = 0
        self.sampler_view: Callable[[list[FrozenTrial]], list[FrozenTrial]] | None = None
        """Gives the trials as the sampler is to see them, unless the search is exhaustive."""
        self.on_lost: Callable[[int], None] = lambda number: None
        """Called in any thread with a running trial that another node has taken over."""
        recorder.secrets.add_url(storage_url(compat.storage_of(study)) or "")

    def begin(self, resumed: bool) -> None:
        study, real = self._study, compat.storage_of(self._study)
        added = self._store.added
        self._cleanup.callback(added.close)
        if is_in_memory(real):
            self._mirror = self._reports.mirror = Mirror(study, self._recorder, added.look_at)
            self._cleanup.callback(self._mirror.close)
        self._heartbeat.start()
        self._cleanup.callback(self._heartbeat.close)
        self._storage = StorageProxy(real, added.watching(self._mirror or self._retrying))
        compat.set_storage(study, self._storage)
        self._cleanup.callback(compat.set_storage, study, real)
        self._cleanup.callback(real.remove_session)
        compat.allow_stop(study, True)
        compat.set_stopped(study, False)
        self._cleanup.callback(compat.allow_stop, study, False)
        if not is_private(real):
            self._acquire_lease()
        settings = self._settings
        if resumed and settings.seed is not None:  # as when the run began
            compat.seed_sampler(study.sampler, settings.seed)
        self._store.draw_by_number()
        if resumed:
            with self._sampling(), self.lease.exclusive() if self.lease else nullcontext():
                self._starter.redo = recover(self._store, self._reports, settings.rerun_failed)
            compat.set_stopped(study, False)
            # A seeded sampler would otherwise suggest its first points again.
            reseed_apart(study.sampler, len(self._store.all_trials()))
        trials = self._starter.read_trials()
        self.size = len(trials)
        if not (resumed or self.lease):
            self._starter.redo = abandoned_grid_points(study, trials)
        self._requests.space_check.begin(trials)
        if names := study.metric_names:
            self._recorder.write(ObjectivesNamed(tuple(map(str, names))))
        for trial in trials:
            if self._mirror or trial.state == TrialState.WAITING:
                added.note(trial)
        shown = self._callbacks.show_progress_bar
        self._bar = compat.progress_bar(shown, settings.n_trials, settings.timeout)
        self._cleanup.callback(self._bar.close)

    def _acquire_lease(self) -> None:
        store, has_total = self._store, self._settings.total_trials is not None
        lease = self.lease = Lease(self._study, self._retrying, store.node, self._settings.lease)
        lease.on_revoked = self._look_for_lost_trials
        self._cleanup.callback(lease.release)
        lease.acquire()
        if is_sqlite(self._storage.real):
            admit_to_sqlite(lease, self._recorder, has_total)
        if has_total:
            self._heartbeat.leave_leased_trials_alone()
        self._starter = StoredStarter(store, self._running, self._heartbeat, lease)

    def _look_for_lost_trials(self) -> None:
        for number, trial in [*self._running.items()]:
            with suppress(Exception):  # the result is refused in any case
                if self._storage.real.get_trial(compat.trial_id(trial)).state.is_finished():
                    self.on_lost(number)

    def predecessors(self, number: int) -> list[FrozenTrial]:
        """Returns the trials whose place this one takes, the latest first, in any thread."""
        return self._starter.predecessors.get(number, [])

    def end(self) -> None:
        if self._mirror:
            self.size = len(trials := self._store.all_trials())
            for trial in trials:  # those from `ask` have drawn their parameters since
                self._store.added.note(trial)
        self._cleanup.close()

    def may_have_work(self, budget_left: bool) -> bool:
        """Whether `ask` could give a trial. It needs no storage, so any thread may call it."""
        return not self._stopped and (self._may_be_new(budget_left) or bool(self._starter.redo))

    def _may_be_new(self, budget_left: bool) -> bool:
        return budget_left and not self._recorder.summary.calls[-1].stopped

    @property
    def replacements_left(self) -> int:
        return len(self._starter.redo)

    def sync(self) -> None:
        """Syncs the mirror. Any thread may call it."""
        if self._mirror:
            self._mirror.sync()

    def give_up(self) -> None:
        """From any thread: stop waiting for a storage that does not answer."""
        self._retrying.give_up()

    def ask(self, budget_left: bool) -> int | Supply:
        """A new trial's number, or why there is none. Replacements come first and are free."""
        if not self.may_have_work(budget_left):
            return Supply.SPENT
        course = self._recorder.summary.calls[-1].steering  # a steered budget replaces the total
        total = None if course and course.n_trials is not None else self._settings.total_trials
        budget = Budget(self._may_be_new(budget_left), total, self._settings.n_trials is None)
        with self._sampling():
            trial = self._starter.start_next(budget)
        if isinstance(trial, Supply):
            return trial
        self._running[trial.number] = trial
        self._last_served, self.size = trial.number, max(self.size, trial.number + 1)
        self._heartbeat.record(trial)
        return trial.number

    def answer(self, number: int, call: Call) -> Reply:
        if number != self._last_served:
            compat.forget_cached_trials(self._study)
            self._last_served = number
        self._reports.hear_from(self._running[number])
        with self._users_code(), ExitStack() as around:
            if call.method == "suggest":
                around.enter_context(self._sampling(number))
                around.enter_context(self._starter.drawing())
            reply = self._requests.answer(self._running[number], call)
        if self.lease and not reply.ok:  # not the trial's fault, if it was taken from this run
            self._look_for_lost_trials()
        return reply

    def store_reports(self, number: int, reports: deque[Report]) -> None:
        self._reports.store(self._running[number], reports)

    def attach(self, number: int, attrs: dict[str, str]) -> None:
        """Sets system attributes on a running trial, and ignores a storage that refuses."""
        if trial := self._running.get(number):
            for key in attrs.keys() - self._attached.get(number, set()):
                with suppress(Exception):
                    self._storage.set_trial_system_attr(compat.trial_id(trial), key, attrs[key])
                    self._attached.setdefault(number, set()).add(key)

    def tell(self, number: int, outcome: Outcome) -> None:
        trial, frozen = self._running[number], None
        refusal = self._requests.space_check.refused.pop(number, None)
        if outcome.cause is None or outcome.caught:  # the user's code has dealt with it
            refusal = None
        if refusal:  # no fault of its parameters: it runs again once the code is mended
            outcome = failure("interrupted", refusal)
        # Plain Optuna would have ended here, so callbacks are not written for such a trial.
        unexpected = outcome.cause is not None and not outcome.caught
        with self._forgiving(unexpected):
            try:
                with self._users_code(), self._sampling():
                    outcome = self._reports.close(trial, outcome)
                    frozen = self._store.close(trial, outcome)
            finally:
                del self._running[number]
                self._attached.pop(number, None)
                self._starter.wake()
        if refusal:
            raise RunFailed(refusal)
        if frozen is None or outcome.cause in UNFINISHED_CAUSES or was_cut_short(frozen):
            return
        for callback in self._callbacks.callbacks:
            with self._forgiving(unexpected), self._users_code():
                callback(self._study, copy.deepcopy(frozen))
        self._bar.update(time.monotonic() - self._began, self._study)

    @contextmanager
    def _sampling(self, asking: int = -1) -> Iterator[None]:
        """Shows the sampler its view of the trials, and ignores a grid sampler's early stop."""
        if not is_exhaustive(self._study):
            self._storage.view = self.sampler_view if asking >= 0 else None
            try:
                yield
            finally:
                self._storage.view = None
            return
        stopped = compat.is_stopped(self._study)
        if is_brute_force(self._study):
            points = with_points_kept if self.lease else with_points
            self._storage.view = lambda trials: with_full_branches_closed(points(trials), asking)
        try:
            yield
        finally:
            self._storage.view = None
            compat.set_stopped(self._study, stopped)

    @contextmanager
    def _users_code(self) -> Iterator[None]:
        self.in_users_code = True
        try:
            yield
        finally:
            self.in_users_code = False
            if compat.is_stopped(self._study) and not self._stopped:
                self._stopped = True
                self._recorder.write(StudyStopped())

    @contextmanager
    def _forgiving(self, forgive: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not forgive or isinstance(error, StorageFailed):
                raise
            self._recorder.warn(
                f"A callback raised on a failed trial, and the study goes on: {one_line(error)}"
            )
