"""Optuna's Trial, Study and storage inside a trial: the real classes, answered by the scheduler."""

import inspect
import math
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

import optuna
from msgspec import Struct
from optuna.distributions import BaseDistribution
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from gpusched._model.messages import Report
from gpusched._worker import logged
from gpusched._worker.client import Client
from gpusched._worker.pickling import unwrap_scalars

STORAGE_METHODS = frozenset(
    name
    for name, _ in inspect.getmembers(BaseStorage, inspect.isfunction)
    if not name.startswith("_") and name != "check_trial_is_updatable"
) | {"get_heartbeat_interval", "record_heartbeat"}

# Dropping a database connection that was inherited would close it for the scheduler too.
_inherited_state: list[object] = []


class StudyFacts(Struct, frozen=True):
    """Enough to stand in for a study in a process that does not have it."""

    name: str
    study_id: int
    directions: list[StudyDirection]
    storage_classes: tuple[type, ...]  # the storage's, then its backend's if it is a cache


class Choice(Struct, frozen=True):
    """A categorical value by its place, so that the trial gets its own object, not a copy."""

    index: int


def storage_chain(study: optuna.Study) -> list[BaseStorage]:
    backend = getattr(study._storage, "_backend", None)
    return [study._storage, backend] if isinstance(backend, BaseStorage) else [study._storage]


def _plain_class(value: object) -> Any:
    return getattr(type(value), "_plain", value.__class__)


def facts_of(study: optuna.Study) -> StudyFacts:
    classes = tuple(map(_plain_class, storage_chain(study)))
    return StudyFacts(study.study_name, study._study_id, list(study.directions), classes)


class _RemoteStorage:
    _client: Client
    _own_trial: int

    def set_trial_intermediate_value(
        self, trial_id: int, step: int, intermediate_value: float
    ) -> None:
        if trial_id == self._own_trial:
            self._client.post(Report(step, intermediate_value))
        else:
            self._client.call(
                "storage", "set_trial_intermediate_value", trial_id, step, intermediate_value
            )

    def __reduce_ex__(self, protocol: object) -> Any:
        # An objective that saves its study gets the real one, as under plain Optuna.
        return pickle.loads, (self._client.call("pickled_storage"),)


def _forward(name: str) -> Any:
    def method(self: _RemoteStorage, *args: object, **kwargs: object) -> Any:
        if name.endswith("_attr"):
            args, kwargs = unwrap_scalars((args, kwargs))
        return self._client.call("storage", name, *args, **kwargs)

    return method


for _name in STORAGE_METHODS - set(vars(_RemoteStorage)):
    setattr(_RemoteStorage, _name, _forward(_name))


class _RemoteStudy:
    _storage: Any

    def stop(self) -> None:
        self._storage._client.call("stop")

    def optimize(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError("Nested invocation of `Study.optimize` method isn't allowed.")

    def __reduce_ex__(self, protocol: object) -> Any:
        plain = _plain_class(self)
        return object.__new__, (plain,), plain.__getstate__(self)


@cache
def _remote_class(methods: type, plain: Any) -> Any:
    """A subclass, because integrations check a storage's type. A second base would change the
    layout, and an existing object could not take the class."""
    members = {name: member for name, member in vars(methods).items() if callable(member)}
    return type(
        plain.__name__, (plain,), members | {"__module__": plain.__module__, "_plain": plain}
    )


def stand_in(facts: StudyFacts, study_class: type = optuna.Study) -> optuna.Study:
    """An empty study, for `connect` to bring to life."""
    storages: list[Any] = [object.__new__(plain) for plain in facts.storage_classes]
    if len(storages) == 2:
        storages[0]._backend = storages[1]
    study: optuna.Study = object.__new__(study_class)
    study.__setstate__(
        {
            "study_name": facts.name,
            "_study_id": facts.study_id,
            "_directions": facts.directions,
            "_storage": storages[0],
            "_stop_flag": False,
            "sampler": None,
            "pruner": None,
        }
    )
    return study


def take_identity(study: object, facts: StudyFacts) -> optuna.Study:
    """The study that a script made when it was run again is only a placeholder for the real one."""
    real = stand_in(facts)
    if not isinstance(study, optuna.Study):
        return real
    for name in ("study_name", "_study_id", "_directions", "_storage"):
        setattr(study, name, getattr(real, name))
    return study


def warm_up(study: optuna.Study) -> None:
    """Make the classes once, in the template, not in every trial."""
    _remote_class(_RemoteStudy, _plain_class(study))
    for storage in storage_chain(study):
        _remote_class(_RemoteStorage, type(storage))


def connect(study: optuna.Study, client: Client, trial_id: int) -> None:
    """Change the objects in place: the script's globals and closures hold the same ones."""
    chain = storage_chain(study)
    for storage in chain:
        _inherited_state.append(storage.__dict__)
        storage.__class__ = _remote_class(_RemoteStorage, _plain_class(storage))
        storage.__dict__ = {"_client": client, "_own_trial": trial_id}
    if len(chain) == 2:
        vars(chain[0])["_backend"] = chain[1]
    study.__class__ = _remote_class(_RemoteStudy, _plain_class(study))


def _asked_each_time(name: str) -> Any:
    """Not cached: a child process may have added to it."""
    return property(lambda trial: trial._client.call("attribute", name))


class Trial(optuna.Trial):
    """Validates and caches as Optuna's does; the sampler and the pruner are the scheduler's."""

    def __init__(self, study: optuna.Study, client: Client, frozen: FrozenTrial) -> None:
        # Optuna's constructor would call the sampler's before_trial a second time.
        connect(study, client, frozen._trial_id)
        self.study = study
        self.storage = study._storage
        self._trial_id = frozen._trial_id
        self._cached_frozen_trial = frozen
        self._fixed_params = frozen.system_attrs.get("fixed_params", {})
        self._client = client
        self._inherited_constraints = set(getattr(frozen, "constraints", ()))
        self.ask_pruner: Callable[[], bool] = client.should_prune

    def __reduce__(self) -> Any:
        return _rejoin, (self._client.address, facts_of(self.study), self._cached_frozen_trial)

    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        value = self._client.call("suggest", name, distribution)
        if isinstance(value, Choice):
            value = distribution.to_external_repr(value.index)
        self._cached_frozen_trial.distributions.setdefault(name, distribution)
        self._cached_frozen_trial.params[name] = value
        return value

    def report(self, value: float, step: int) -> None:
        super().report(unwrap_scalars(value), step)
        logged.publish(logged.REPORT, {logged.REPORT: value}, step)

    def should_prune(self) -> bool:
        return bool(self.ask_pruner())

    def set_user_attr(self, key: str, value: Any) -> None:
        self._client.call("set_user_attr", key, unwrap_scalars(value))

    def _set_constraint(self, key: str, value: float) -> None:
        """Optuna keeps a key's first value, which must not be a dead attempt's."""
        if key in self._inherited_constraints:
            self._inherited_constraints.remove(key)
            if not math.isnan(value):
                name = f"constraints:{key}"
                self.storage.set_trial_system_attr(self._trial_id, name, float(value))
                return
        super().set_constraint(key, value)

    if hasattr(optuna.Trial, "set_constraint"):
        set_constraint = _set_constraint

    params = _asked_each_time("params")
    distributions = _asked_each_time("distributions")
    user_attrs = _asked_each_time("user_attrs")
    relative_params = _asked_each_time("relative_params")
    relative_search_space = _asked_each_time("relative_search_space")


def _rejoin(address: str, facts: StudyFacts, frozen: FrozenTrial) -> Trial:
    return Trial(stand_in(facts), Client(address), frozen)


def join(study: optuna.Study, address: str) -> Trial:
    client = Client(address)
    return Trial(study, client, client.call("join"))


def fixed_params(trial: optuna.Trial) -> dict[str, Any]:
    """The parameters that the trial was enqueued with."""
    return dict(trial._fixed_params)


def stored_trial(trial: optuna.Trial) -> FrozenTrial:
    """The trial as its storage has it now, with what earlier attempts reported."""
    return trial.storage.get_trial(trial._trial_id)


def set_system_attr(trial: optuna.Trial, key: str, value: Any) -> None:
    trial.storage.set_trial_system_attr(trial._trial_id, key, value)


def study_id(study: optuna.Study) -> int:
    return study._study_id
