"""Makes the lowest number the best among trials with equal values, however they finished.

Trials that run one after another give that answer on every storage. When they finish out of
order, Optuna's in-memory storage names the first to finish, and a database names any of them.
"""

from functools import partial

import optuna
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState

from gpusched._study import compat
from gpusched._study.storage.proxy import is_in_memory, real_storage


def break_ties_in_database(study: optuna.Study) -> None:
    """Has the study find its best trial as Optuna's base class does, from the trials in order.

    This lasts beyond the run, since the script reads `best_trial` after it. It changes only the
    cache that Optuna has made for this study object, and refers to nothing of gpusched's.
    """
    storage = real_storage(study)
    if isinstance(compat.backend_of(storage), RDBStorage):
        vars(storage)["get_best_trial"] = partial(BaseStorage.get_best_trial, storage)


def break_tie_in_memory(study: optuna.Study, finished: FrozenTrial) -> None:
    """Corrects the best trial that an in-memory storage has noted, after a trial has finished."""
    is_ranked = finished.state == TrialState.COMPLETE and len(study.directions) == 1
    if is_ranked and is_in_memory(real_storage(study)):
        memory = compat.MemoryStudy(study)
        with memory.lock:
            best = memory.storage.get_best_trial(memory.id)
            if best.value == finished.value and best.number > finished.number:
                memory.content.best_trial_id = compat.trial_id(finished)
