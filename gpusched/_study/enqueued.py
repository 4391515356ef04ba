"""Trials that a script enqueues or adds, which a resumed or second run must not add again."""

import copy
import hashlib
import secrets
from collections import Counter
from collections.abc import Callable
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.text import as_json
from gpusched._study import compat, system_attrs
from gpusched._study.nodes.lease import Lease
from gpusched._study.storage.proxy import RetryingStorage, is_in_memory, is_sqlite


def queued_params(trial: FrozenTrial) -> dict[str, Any]:
    params: dict[str, Any] = as_json(trial.system_attrs.get("fixed_params", trial.params))
    return params


def never_queued(wanted: list[FrozenTrial], trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """The waiting ones among `wanted` whose parameters none of the trials was queued with."""
    waiting = [trial for trial in wanted if trial.state == TrialState.WAITING]
    known = list(map(queued_params, trials)) if waiting else []
    return [trial for trial in waiting if queued_params(trial) not in known]


def left_out_warning(trial: FrozenTrial) -> str:
    return (
        f"The trial {queued_params(trial)} is not queued: a resumed script repeats none of the "
        "enqueue_trial calls that come before the place where it stopped. To run it, enqueue it "
        "in the stored study with plain Optuna, or before a further call of optimize."
    )


class Additions:
    """Adds a script's trials to a shared study once, though each node runs the script."""

    def __init__(self, lease_seconds: float) -> None:
        self._node, self._seconds = secrets.token_hex(6), lease_seconds
        self._made: Counter[tuple[str, str]] = Counter()

    def add_once(
        self, study: optuna.Study, trial: FrozenTrial, add: Callable[[FrozenTrial], None]
    ) -> None:
        """Adds the trial unless another run has. One that the script adds twice counts twice."""
        storage = compat.storage_of(study)
        if is_in_memory(storage) or is_sqlite(storage):
            add(trial)
            return
        content = [trial.system_attrs.get("fixed_params"), trial.params, trial.values]
        digest = hashlib.sha256(repr(as_json(content)).encode()).hexdigest()[:16]
        self._made[study.study_name, digest] += 1
        mark = f"{digest}-{self._made[study.study_name, digest]}"
        marked = copy.copy(trial)
        marked.system_attrs = trial.system_attrs | {system_attrs.ADDED: mark}
        retrying = RetryingStorage(storage, None)
        lease = Lease(study, retrying, self._node, self._seconds)
        try:
            lease.acquire()
            with lease.exclusive():
                present = study.get_trials(deepcopy=False)
                if all(other.system_attrs.get(system_attrs.ADDED) != mark for other in present):
                    add(marked)
        finally:
            lease.release()
