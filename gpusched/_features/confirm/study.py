"""The study in which repeats run: a copy of the search's in memory, with the repeats queued.

The objective sees a repeat under a number that no trial of the search has or will have, so a file
that it names by `trial.number` is never taken for the repeat's checkpoint, or the other way round.
"""

import copy
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import optuna
from optuna.trial import FrozenTrial, TrialState

from gpusched._record.ranking import sign_of
from gpusched._record.trial_summary import TrialSummary
from gpusched._study import compat, system_attrs
from gpusched._study.quiet import quiet_optuna
from gpusched._study.storage.journal_reading import restore
from gpusched._study.trial_store import is_feasible

Point = frozenset[tuple[str, float]]


def point_of(trial: FrozenTrial) -> Point:
    """Gives the values that the objective got. A sweep's command gets only the rounded ones."""
    return frozenset(
        (name, distribution.to_internal_repr(trial.params[name]))
        for name, distribution in trial.distributions.items()
        if not name.endswith(":unrounded")
    )


def stored_trial(study: optuna.Study, logged: TrialSummary) -> FrozenTrial | None:
    """Finds a trial of the event log in the study, unless the study no longer holds it."""
    for trial in study.get_trials(deepcopy=False)[logged.number :][:1]:
        if (trial.state.name, tuple(trial.values or ())) == (logged.state, logged.values or ()):
            return trial
    return None


def logged_trial(logged: TrialSummary) -> FrozenTrial:
    """Makes a trial to repeat from the event log alone, which has no distributions."""
    trial = _placeholder(logged.number)
    trial.params, trial.values = logged.params, logged.values
    return trial


def best_sets(trials: Iterable[FrozenTrial], objective: int, direction: str) -> list[FrozenTrial]:
    """Finds the best trial of each parameter set, and puts the best first."""
    usable = (t for t in trials if t.state == TrialState.COMPLETE and is_feasible(t))
    best: dict[Point, FrozenTrial] = {}
    for trial in sorted(usable, key=lambda t: sign_of(direction) * t.values[objective]):
        best.setdefault(point_of(trial), trial)
    return list(best.values())


class RecordedParams(optuna.samplers.RandomSampler):
    """Draws nothing, since each repeat is queued with all its parameters."""

    def __init__(
        self, study: optuna.Study, repeated: Iterable[FrozenTrial], hides_values: bool
    ) -> None:
        super().__init__()
        signs = (sign_of(direction.name.lower()) for direction in study.directions)
        self._worst = [sign * math.inf for sign in signs] if hides_values else None
        self._constraints = compat.constraints_func(study)
        self._points = set(map(point_of, repeated))

    def sample_independent(
        self, study: Any, trial: Any, param_name: str, param_distribution: Any
    ) -> NoReturn:
        raise ValueError(
            f"the objective asks for {param_name}, a parameter that the search's trial did not "
            "have, so this would be no repeat of it"
        )

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        """Filters the trials that the objective reads. The storage proxy does not exist sooner."""
        proxy: Any = compat.storage_of(study)
        proxy.get_all_trials = lambda *args, **more: [
            self._as_shown(each) for each in proxy.every_trial(*args, **more)
        ]
        if self._worst:
            proxy.get_best_trial = lambda id_: self._with_worst(proxy.real.get_best_trial(id_))

    def _as_shown(self, trial: FrozenTrial) -> FrozenTrial:
        """Hides the repeated parameters: objectives look for them, to return the earlier value."""
        if point_of(trial) in self._points:
            trial = copy.copy(trial)
            trial.params, trial.distributions = {}, {}
        return self._with_worst(trial)

    def _with_worst(self, trial: FrozenTrial) -> FrozenTrial:
        """Hides a value, since many objectives save their model only if it beats the best."""
        if self._worst and trial.values:
            trial = copy.copy(trial)
            trial.values = self._worst
        return trial

    def after_trial(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        state: TrialState,
        values: Sequence[float] | None,
    ) -> None:
        if self._constraints and state == TrialState.COMPLETE:
            limits = tuple(map(float, self._constraints(trial)))
            compat.storage_of(study).set_trial_system_attr(
                compat.trial_id(trial), "constraints", limits
            )


def _go_on() -> None:
    """Stands in for `study.stop`, with which an objective ends a search that has met its goal."""


class RepeatStudy:
    """Changes the script's study object in place, since its objective may hold it."""

    def __init__(self, study: optuna.Study, journal: Path, first_free: int) -> None:
        """`journal` need not exist yet. No repeat gets a number below `first_free`."""
        self._study, self._before = study, dict(vars(study))
        trials, attrs = study.get_trials(deepcopy=False), study.user_attrs
        storage = optuna.storages.InMemoryStorage()
        with quiet_optuna():
            new_id = storage.create_new_study(study.directions, study.study_name)
        compat.set_storage(study, storage, new_id)
        for key, value in attrs.items():
            study.set_user_attr(key, value)
        self.search_size = len(trials)
        self._first_free = max(len(trials), first_free)
        for number in range(self._first_free):
            is_kept = number < len(trials) and trials[number].state.is_finished()
            kept = _without_curve(trials[number]) if is_kept else _placeholder(number)
            storage.create_new_trial(new_id, kept)
        if journal.exists():
            restore(study, journal)

    def begun(self) -> set[int]:
        return {t.number for t in self._study.get_trials(False) if t.state != TrialState.WAITING}

    def queue(
        self, repeats: Sequence[tuple[FrozenTrial, int]], used: Collection[int], first_shown: int
    ) -> list[int]:
        """Queues trials with their seeds, in the place of those that wait. Returns their numbers.

        The objective sees them numbered from `first_shown` on.
        """
        memory = compat.MemoryStudy(self._study)
        for old in memory.content.trials[: self._first_free]:
            if old.state == TrialState.WAITING:  # the search has gone on, and used its number
                memory.put(_placeholder(old.number))
        free = (number for number in itertools.count(self._first_free) if number not in used)
        numbers = list(itertools.islice(free, len(repeats)))
        for index, (source, seed) in enumerate(repeats):
            # An enqueued trial's attributes may be the objective's input, so they are kept.
            was_queued = source.system_attrs.keys() & {"fixed_params", system_attrs.REPLACES}
            trial = optuna.create_trial(
                state=TrialState.WAITING,
                user_attrs=dict(source.user_attrs) if was_queued == {"fixed_params"} else {},
                system_attrs={
                    "fixed_params": dict(source.params),
                    system_attrs.SEED: seed,
                    system_attrs.SHOWN_NUMBER: first_shown + index,
                },
            )
            trial.number = numbers[index]
            memory.put(trial)
        return numbers

    def allow_only_repeats(self, of: Iterable[FrozenTrial], hides_values: bool) -> None:
        study = self._study
        study.sampler = RecordedParams(study, of, hides_values)
        study.pruner = optuna.pruners.NopPruner()
        vars(study)["stop"] = _go_on

    def close(self) -> None:
        """Gives the script its own study back, for its exit hooks."""
        vars(self._study).clear()
        vars(self._study).update(self._before)


def _placeholder(number: int) -> FrozenTrial:
    trial = optuna.create_trial(state=TrialState.FAIL)
    trial.number = number
    return trial


def _without_curve(trial: FrozenTrial) -> FrozenTrial:
    """Drops the reports, so that an objective which prunes itself has nothing to compare with."""
    trial = copy.copy(trial)
    trial.intermediate_values = {}
    trial.system_attrs = {k: v for k, v in trial.system_attrs.items() if "gpusched:" not in k}
    return trial
