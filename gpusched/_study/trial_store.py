"""Opens and closes trials in the storage, and says so in the event log."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.events import TrialAdded, TrialFinished, TrialQueued, TrialStarted
from gpusched._model.outcome import Outcome
from gpusched._model.text import Secrets, as_json, describe
from gpusched._record.recorder import Recorder
from gpusched._record.trial_summary import UNFINISHED_CAUSES
from gpusched._study import compat, system_attrs
from gpusched._study.enqueued import queued_params
from gpusched._study.sampling.exhaustive import is_brute_force
from gpusched._study.sampling.numbered_draws import Draws, NumberedTrial, numbered_draws
from gpusched._study.storage.proxy import Interceptor, is_in_memory
from gpusched._study.ties import break_tie_in_memory

# The system attributes that a replacement takes over.
_INHERITED = ("grid_id", "search_space", system_attrs.GRID_INDEX, system_attrs.SHOWN_NUMBER)
_LONGEST_ATTR = 2000  # the storage has the whole value


class TrialStore:
    def __init__(self, study: optuna.Study, recorder: Recorder) -> None:
        assert recorder.summary.header
        self.study, self.recorder = study, recorder
        self.added = AddedTrials(study, recorder)
        self.run_id = recorder.summary.header.run_id
        shared = not is_in_memory(compat.storage_of(study))
        seeds = recorder.summary.calls[-1].started.seeds
        owner = system_attrs.owner_mark(self.run_id, recorder.folder, seeds)
        self.node: str = owner["node"]
        self._owner = {system_attrs.OWNER: owner} if shared else {}
        self._draws: Draws | None = None

    def draw_by_number(self) -> None:
        """Makes a trial's parameters independent of timing, where several trials run at once."""
        if self.recorder.summary.calls[-1].started.slots > 1:
            self._draws = numbered_draws(self.study)

    def _current_draws(self) -> Draws | None:
        if self._draws and not self._draws.is_current:
            self.draw_by_number()
        return self._draws

    @property
    def storage(self) -> Any:
        """The run's proxy, once it has begun."""
        return compat.storage_of(self.study)

    def all_trials(self) -> list[FrozenTrial]:
        """Returns the trials by number, with those that are hidden from the sampler."""
        trials: list[FrozenTrial] = self.storage.every_trial(
            compat.study_id(self.study), deepcopy=False
        )
        return trials

    def open_new(self, may_be_queued: bool = True) -> optuna.Trial | None:
        """Does `study.ask`, but the trial bears its owner's mark from the moment that it exists.

        None means that its place in a grid depends on a trial that is still running.
        """
        with self.added.opening():
            trial_id = self._take_enqueued() if may_be_queued else None
        if trial_id is None:
            draws = self._current_draws()
            attrs = draws.reserve(self.all_trials) if draws else {}
            return None if attrs is None else self._start(self._create({}, attrs))
        for key, value in self._owner.items():
            self.storage.set_trial_system_attr(trial_id, key, value)
        return self._start(trial_id)

    def _take_enqueued(self) -> int | None:
        """Takes a waiting trial, claiming it first so that a kill cannot leave it without owner.

        The owner's mark cannot come first: a node that loses the race could overwrite the winner's.
        """
        study_id, states = compat.study_id(self.study), (TrialState.WAITING,)
        waiting = self.storage.get_all_trials(study_id, deepcopy=False, states=states)
        for trial_id in map(compat.trial_id, waiting):
            with self._unless_finished(trial_id):
                self._set_claim(trial_id, self._owner.get(system_attrs.OWNER))
                if self.storage.set_trial_state_values(trial_id, TrialState.RUNNING):
                    return trial_id
                self._set_claim(trial_id, None)
        return None

    def _set_claim(self, trial_id: int, mark: dict[str, Any] | None) -> None:
        if self._owner:
            self.storage.set_trial_system_attr(trial_id, system_attrs.CLAIM + self.node, mark)

    def open_replacement(self, old: FrozenTrial, first: FrozenTrial | None = None) -> optuna.Trial:
        """Opens a trial in an old one's place. If it were queued, another worker could take it.

        `first` is the trial with which the chain of replacements began.
        """
        attrs = {k: v for k, v in old.system_attrs.items() if k in _INHERITED}
        if fixed := old.system_attrs.get("fixed_params", {}) | old.params:
            attrs["fixed_params"] = fixed
        # Or another trial could draw the same point before this one has come to ask for it.
        drawn = old if self._owner and is_brute_force(self.study) else None
        trial_id = self._create(old.user_attrs, attrs | {system_attrs.REPLACES: old.number}, drawn)
        seeds = system_attrs.owner_of(first).get("seeds") if first else None
        return self._start(trial_id, old.number, (seeds, first.number) if first and seeds else None)

    def _create(
        self,
        user_attrs: dict[str, Any],
        attrs: dict[str, Any],
        drawn: FrozenTrial | None = None,
    ) -> int:
        template = None
        if attrs := attrs | self._owner:
            template = optuna.create_trial(
                state=TrialState.RUNNING, user_attrs=user_attrs, system_attrs=attrs
            )
            template.datetime_start = datetime.now()
            if drawn:
                template.params = dict(drawn.params)
                template.distributions = dict(drawn.distributions)
        with self.added.opening():
            return int(self.storage.create_new_trial(compat.study_id(self.study), template))

    def _start(
        self,
        trial_id: int,
        replaces: int | None = None,
        seeded_as: tuple[dict[str, int], int] | None = None,
    ) -> optuna.Trial:
        self.added.claim(trial_id)
        compat.forget_cached_trials(self.study)
        draws = self._current_draws()
        try:
            trial = (NumberedTrial if draws else optuna.Trial)(self.study, trial_id)
        except BaseException:
            self.abandon(trial_id, "start-failed")
            self.added.note(self.storage.get_trial(trial_id))
            raise
        seeded_as = seeded_as or system_attrs.given_seeding(compat.cached_trial(trial))
        self.recorder.write(TrialStarted(trial.number, replaces, seeded_as))
        if draws and isinstance(trial, NumberedTrial):
            trial.draws, trial.drawn_as = draws, self.recorder.summary.seeding_of(trial.number)[1]
        return trial

    def copy_params(self, source: FrozenTrial, trial: optuna.Trial) -> None:
        """Copies the parameters that the trial does not have yet."""
        for name, span in source.distributions.items():
            if name not in trial.params:
                value = span.to_internal_repr(source.params[name])
                self.storage.set_trial_param(compat.trial_id(trial), name, value, span)

    def abandon(self, trial_id: int, cause: str) -> None:
        """Fail a trial without telling the sampler, which has nothing to learn from it."""
        with self._unless_finished(trial_id):
            self.storage.set_trial_system_attr(trial_id, system_attrs.CAUSE, cause)
            self.storage.set_trial_state_values(trial_id, TrialState.FAIL)

    @contextmanager
    def _unless_finished(self, trial_id: int) -> Iterator[None]:
        """Ignores that the trial was finished already, by another worker or a repeated call."""
        try:
            yield
        except RuntimeError as error:
            is_refusal = "finished" in f"{type(error).__name__} {error}".lower()
            if not (is_refusal and self.storage.get_trial(trial_id).state.is_finished()):
                raise

    def close(self, trial: optuna.Trial | FrozenTrial, outcome: Outcome) -> FrozenTrial:
        """Tells the study, and logs the result. The state is stored even if the sampler raises."""
        storage: BaseStorage = self.storage
        trial_id, number = compat.trial_id(trial), trial.number
        values, state = list(outcome.values) if outcome.values else None, TrialState[outcome.state]
        try:
            if outcome.cause in UNFINISHED_CAUSES:
                self.abandon(trial_id, outcome.cause)
            else:
                with self._unless_finished(trial_id):
                    if outcome.cause:
                        storage.set_trial_system_attr(trial_id, system_attrs.CAUSE, outcome.cause)
                    if state == TrialState.PRUNED and values:
                        self._tell_pruned(storage.get_trial(trial_id), values)
                    else:
                        self.study.tell(number, values, state, skip_if_finished=True)
        finally:
            frozen = storage.get_trial(trial_id)
            if frozen.state.is_finished():
                break_tie_in_memory(self.study, frozen)
                self.note_finished(frozen, outcome)
        if self._draws and outcome.cause not in UNFINISHED_CAUSES:
            self._draws.after_trial(frozen)
        return frozen

    def _tell_pruned(self, frozen: FrozenTrial, values: list[float]) -> None:
        """Does what `study.tell` does, which takes no value for a pruned trial."""
        try:
            study = compat.study_for_sampler(self.study, frozen)
            self.study.sampler.after_trial(study, frozen, TrialState.PRUNED, values)
        finally:
            self.storage.set_trial_state_values(compat.trial_id(frozen), TrialState.PRUNED, values)

    def note_finished(self, frozen: FrozenTrial, outcome: Outcome) -> None:
        cause = outcome.cause
        was_taken = system_attrs.was_cut_short(frozen) and cause not in UNFINISHED_CAUSES
        if was_taken or (frozen.state == TrialState.FAIL and cause is None):
            cause = "interrupted"
            self.recorder.warn(
                f"Another worker marked trial {frozen.number} as failed while it ran, so its "
                "result could not be stored. This node may have been out of reach for too long."
            )
        result = _logged_result(frozen, self.recorder.secrets)
        self.recorder.write(TrialFinished(frozen.number, cause=cause, **result))


class AddedTrials:
    """Logs the trials that the user's program makes itself, beside those that the run starts."""

    def __init__(self, study: optuna.Study, recorder: Recorder) -> None:
        self._storage, self._study_id = compat.storage_of(study), compat.study_id(study)
        self._recorder = recorder
        self._own: set[int] = set()
        self._opener: int | None = None  # the thread, while the run opens a trial of its own
        self._lock = threading.Lock()
        self._is_closed = False

    def watching(self, inner: Interceptor) -> Interceptor:
        def call(method: str, *args: Any, **kwargs: Any) -> Any:
            result = inner(method, *args, **kwargs)
            if method in ("create_new_trial", "set_trial_state_values"):
                is_new = method == "create_new_trial"
                trial_id = result if is_new else args[0] if args else kwargs["trial_id"]
                if self._opener != threading.get_ident():
                    self.look_at(trial_id)
            return result

        return call

    @contextmanager
    def opening(self) -> Iterator[None]:
        self._opener = threading.get_ident()
        try:
            yield
        finally:
            self._opener = None

    def claim(self, trial_id: int) -> None:
        with self._lock:
            self._own.add(trial_id)

    def look_at(self, trial_id: int) -> None:
        if trial_id in self._own:
            return
        with suppress(Exception):  # the change itself has been stored
            trial = self._storage.get_trial(trial_id)
            find = self._storage.get_trial_id_from_study_id_trial_number
            is_ours = find(self._study_id, trial.number) == trial_id  # of this study
            # Another run's trials are in its own log, but a mirror's are all listed here.
            is_logged = system_attrs.owner_of(trial) and not is_in_memory(self._storage)
            if is_ours and (trial.state == TrialState.WAITING or not is_logged):
                self.note(trial)

    def note(self, trial: FrozenTrial) -> None:
        summary = self._recorder.summary
        with self._lock:
            if self._is_closed or trial.number in summary.trials:
                return
            known = summary.added.get(trial.number)
            if trial.state == TrialState.WAITING:
                is_taken = known or compat.trial_id(trial) in self._own
                if not is_taken and summary.queued.get(trial.number) != queued_params(trial):
                    self._recorder.write(TrialQueued(trial.number, queued_params(trial)))
            elif not (known and known.finished):
                result = _logged_result(trial, self._recorder.secrets)
                self._recorder.write(TrialAdded(trial.number, **result))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True


def _logged_result(frozen: FrozenTrial, secrets: Secrets) -> dict[str, Any]:
    """What the event log holds of a trial: the fields that TrialFinished and TrialAdded share."""
    attrs = {str(key): _abridged(value) for key, value in frozen.user_attrs.items()}
    return {
        "state": frozen.state.name,
        "values": tuple(map(float, frozen.values)) if frozen.values else None,
        "params": as_json(frozen.params),
        "user_attrs": secrets.hide_in_data(attrs),
        "feasible": is_feasible(frozen),
    }


def is_feasible(frozen: FrozenTrial) -> bool:
    named = getattr(frozen, "constraints", {})  # from Optuna 5 on
    return all(x <= 0 for x in (*named.values(), *(frozen.system_attrs.get("constraints") or ())))


def _abridged(value: object) -> object:
    nearest = as_json(value)
    return nearest if len(str(nearest)) <= _LONGEST_ATTR else describe(value)
