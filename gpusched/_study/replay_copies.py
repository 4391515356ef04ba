"""Throwaway copies of a study and a trial, for a program that is run again."""

import copy
from collections.abc import Mapping, Sequence

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.events import Suggested
from gpusched._study import compat
from gpusched._study.quiet import quiet_optuna


class MemoryCopy:
    """A copy of a storage, or of one study. A study named in `sizes` has only its first trials."""

    def __init__(
        self, storage: str | BaseStorage | None, name: str | None, sizes: Mapping[str, int]
    ) -> None:
        self.storage = InMemoryStorage()
        self._trials: dict[str, list[FrozenTrial]] = {}
        if storage is not None:
            source = optuna.storages.get_storage(storage)
            for study in source.get_all_studies():
                if name in (None, study.study_name):
                    self._copy(source, compat.study_id(study), study.study_name, sizes)

    def _copy(self, source: BaseStorage, old_id: int, name: str, sizes: Mapping[str, int]) -> None:
        with quiet_optuna():
            new_id = self.storage.create_new_study(source.get_study_directions(old_id), name)
        for key, value in source.get_study_user_attrs(old_id).items():
            self.storage.set_study_user_attr(new_id, key, value)
        self._trials[name] = source.get_all_trials(old_id, deepcopy=False)
        for trial in self._trials[name][: sizes.get(name)]:
            self.storage.create_new_trial(new_id, trial)

    def grow(self, study: optuna.Study, size: int | None) -> None:
        """The stored trials, or the first `size`, take the place of those with their numbers."""
        memory = compat.MemoryStudy(study)
        for trial in self._trials.get(study.study_name, [])[:size]:
            memory.put(copy.copy(trial))
        memory.find_best_again()


def recorded_trial(
    study: optuna.Study, number: int, suggested: Sequence[Suggested]
) -> optuna.Trial:
    """Gives the recorded parameters, and is never pruned. The study becomes a copy in memory."""
    storage = MemoryCopy(compat.storage_of(study), study.study_name, {}).storage
    compat.set_storage(study, storage, storage.get_study_id_from_name(study.study_name))
    study.sampler = optuna.samplers.RandomSampler()  # for what the trial never came to ask
    compat.allow_stop(study, True)
    trials = study.get_trials(deepcopy=False)
    fresh = optuna.create_trial(state=TrialState.RUNNING)
    old = trials[number] if number < len(trials) else fresh
    fresh.number, fresh.user_attrs = number, old.user_attrs
    compat.MemoryStudy(study).put(fresh)
    trial = _RecordedTrial(study, compat.trial_id(fresh))
    trial.recorded = {event.name: event for event in suggested}
    objects = {event.name for event in suggested if event.choice is not None}
    fixed = old.system_attrs.get("fixed_params", {}) | old.params
    compat.set_fixed_params(trial, {k: v for k, v in fixed.items() if k not in objects})
    return trial


class _RecordedTrial(optuna.Trial):
    """A class, not a patched object: the objective may pickle its trial."""

    recorded: dict[str, Suggested]

    def fix_as_recorded(self, name: str, span: BaseDistribution) -> None:
        if (event := self.recorded.get(name)) and name not in (fixed := compat.fixed_params(self)):
            value = event.value if event.choice is None else span.to_external_repr(event.choice)
            compat.set_fixed_params(self, fixed | {name: value})

    def should_prune(self) -> bool:
        return False


compat.before_each_suggestion(_RecordedTrial, "fix_as_recorded")
