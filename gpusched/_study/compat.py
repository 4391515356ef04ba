"""All that the scheduler needs of Optuna's private names, so that a new release breaks one file.

Importing this does not load Optuna. A trial's process has its own such file, `_worker/remote.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from optuna import Study, Trial
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler
    from optuna.storages import BaseStorage
    from optuna.study._frozen import FrozenStudy
    from optuna.trial import FrozenTrial

STALE_TRIALS_METHOD = "_get_stale_trial_ids"  # of a storage with heartbeats

storage_of: Callable[[Study], BaseStorage] = attrgetter("_storage")
study_id: Callable[[Study | FrozenStudy], int] = attrgetter("_study_id")
is_stopped: Callable[[Study], bool] = attrgetter("_stop_flag")
trial_id: Callable[[Trial | FrozenTrial], int] = attrgetter("_trial_id")
fixed_params: Callable[[Trial], dict[str, Any]] = attrgetter("_fixed_params")
cached_trial: Callable[[Trial], FrozenTrial] = attrgetter("_cached_frozen_trial")
distribution_fields: Callable[[BaseDistribution], dict[str, Any]] = methodcaller("_asdict")

# ---- studies ----


def set_storage(study: Study, storage: Any, new_id: int | None = None) -> None:
    study._storage, study._study_id = storage, study._study_id if new_id is None else new_id


def allow_stop(study: Study, allowed: bool) -> None:
    """`study.stop()` raises in a thread that is not inside `optimize`."""
    study._thread_local.in_optimize_loop = allowed


def set_stopped(study: Study, stopped: bool) -> None:
    study._stop_flag = stopped


def forget_cached_trials(study: Study) -> None:
    """Optuna caches a thread's view of the study for one trial."""
    study._thread_local.cached_all_trials = None


def study_for_sampler(study: Study, trial: FrozenTrial) -> Study:
    """Under Hyperband, the sampler sees only the trial's bracket."""
    from optuna.pruners import _filter_study

    return _filter_study(study, trial)


def progress_bar(shown: bool, n_trials: int | None, timeout: float | None) -> Any:
    from optuna.progress_bar import _ProgressBar

    return _ProgressBar(shown, n_trials, timeout)


def is_lightgbm_tuner(objective: object) -> bool:
    return "._lightgbm_tuner" in type(objective).__module__


# ---- trials ----


def set_fixed_params(trial: Trial, params: dict[str, Any]) -> None:
    trial._fixed_params = params


def suggest(trial: Trial, name: str, distribution: BaseDistribution) -> Any:
    return trial._suggest(name, distribution)


def before_each_suggestion(trial_class: type[Trial], hook: str) -> None:
    """Has a subclass call its method `hook` with each parameter's name and distribution."""
    original = trial_class._suggest

    def instead(trial: Trial, name: str, distribution: BaseDistribution) -> Any:
        getattr(trial, hook)(name, distribution)
        return original(trial, name, distribution)

    trial_class._suggest = instead  # type: ignore[assignment, method-assign]


# ---- samplers ----


def core_sampler(study: Study) -> Any:
    """The one inside a PartialFixedSampler."""
    return getattr(study.sampler, "_base_sampler", study.sampler)


def search_space(sampler: Any) -> object:
    """A grid's values by name. Other samplers have something else, or nothing."""
    return getattr(sampler, "_search_space", None)


def constraints_func(study: Study) -> Callable[[FrozenTrial], Sequence[float]] | None:
    return getattr(core_sampler(study), "_constraints_func", None)


def grid_size(grid_sampler: Any) -> int:
    return len(grid_sampler._all_grids)


def grid_points(grid_sampler: Any) -> list[tuple[Any, ...]]:
    """By grid id, each with its values in the order of their names."""
    return cast(list[tuple[Any, ...]], grid_sampler._all_grids)


def is_same_grid(grid_sampler: Any, space: object) -> bool:
    return bool(grid_sampler._same_search_space(space))


def _with_parts(sampler: BaseSampler) -> Iterator[Any]:
    from optuna.samplers import BaseSampler

    yield sampler
    for part in vars(sampler).values():
        if isinstance(part, BaseSampler):
            yield from _with_parts(part)


def random_generators(sampler: BaseSampler) -> list[Any]:
    from optuna.samplers._lazy_random_state import LazyRandomState

    parts = (part for each in _with_parts(sampler) for part in vars(each).values())
    return [part.rng for part in parts if isinstance(part, LazyRandomState)]


def has_generator(sampler: Any) -> bool:
    """A sampler makes its generator when it is given a seed, or else when it first draws."""
    return sampler._rng._rng is not None


def qmc_settings(sampler: Any) -> tuple[str, bool, int]:
    """The kind of sequence, whether it is scrambled, and its seed."""
    return sampler._qmc_type, sampler._scramble, sampler._seed


def next_qmc_point(sampler: Any, study: Study, space: dict[str, BaseDistribution]) -> int:
    """Raises the count of points that the sampler keeps in the study, and returns it."""
    return int(sampler._find_sample_id(study, space))


def value_at(share: float, span: BaseDistribution) -> Any:
    """The number that lies this share of the way through a range, on the range's own scale."""
    import numpy
    from optuna._transform import _SearchSpaceTransform

    scale = _SearchSpaceTransform({"": span}, transform_0_1=True)
    return scale.untransform(numpy.array([share]))[""]


def seed_sampler(sampler: BaseSampler, seed: int) -> None:
    """As if it had been made with this seed."""
    for generator in random_generators(sampler):
        generator.seed(seed)
    for each in _with_parts(sampler):
        if "_seed" in vars(each):
            each._seed = seed


# ---- storages ----


def backend_of(storage: object) -> Any:
    """The database behind Optuna's cache, a journal's backend, or else the storage itself."""
    return getattr(storage, "_backend", storage)


def journal_path(storage: object) -> str | None:
    return getattr(backend_of(storage), "_file_path", None)


def delete_reports(
    database: Any,
    trial_id: int,
    steps: Collection[int],
    keys: Collection[str],
    user_keys: Collection[str] = (),
) -> bool:
    """Deletes a trial's reports and attributes, for which Optuna has no public call.

    Returns False if the database is out of reach, which only the storage's own calls wait out.
    """
    from optuna.exceptions import StorageInternalError
    from optuna.storages._rdb.models import TrialModel
    from optuna.storages._rdb.storage import _create_scoped_session

    try:
        with _create_scoped_session(database.scoped_session) as session:
            trial: Any = TrialModel.find_or_raise_by_id(trial_id, session)
            rows = [row for row in trial.intermediate_values if row.step in steps]
            rows += [row for row in trial.user_attributes if row.key in user_keys]
            for row in rows + [row for row in trial.system_attributes if row.key in keys]:
                session.delete(row)
    except StorageInternalError:
        return False
    return True


def has_heartbeats(storage: BaseStorage) -> bool:
    from optuna.storages._heartbeat import is_heartbeat_enabled

    return is_heartbeat_enabled(storage)


def artifact_folder(file_system_store: Any) -> Path:
    return Path(file_system_store._base_path)


class MemoryStudy:
    """A study inside an InMemoryStorage, whose rules do not apply here."""

    def __init__(self, study: Study) -> None:
        self._study, self.id = study, study._study_id
        self.storage = cast(Any, study._storage)
        self.lock: AbstractContextManager[object] = self.storage._lock
        self.content = self.storage._studies[self.id]
        """Has `trials`, `user_attrs`, `system_attrs` and `param_distribution`."""

    def number_of(self, trial_id: object) -> int | None:
        """None for a trial of another study."""
        owner, number = self.storage._trial_id_to_study_id_and_number.get(trial_id, (-1, 0))
        return number if owner == self.id else None

    def put(self, trial: FrozenTrial) -> None:
        """Puts the trial in the place of the one with its number, making that first if need be."""
        while trial.number >= len(self.content.trials):
            self.storage.create_new_trial(self.id)
        trial._trial_id = self.content.trials[trial.number]._trial_id
        self.storage._set_trial(trial._trial_id, trial)

    def find_best_again(self) -> None:
        self.content.best_trial_id = None
        for trial in self.content.trials:
            self.storage._update_cache(trial._trial_id, self.id)

    def rename(self, name: str) -> None:
        del self.storage._study_name_to_id[self._study.study_name]
        self.storage._study_name_to_id[name] = self.id
        self._study.study_name = self.content.name = name
