"""Looks into a storage from outside a run."""

from gpusched._study.marks import counted_trials
from gpusched._study.storages import open_storage


def trials_counted_in(place: str, study_name: str) -> int:
    """How much of a whole study's budget is used; nothing if there is no such study yet."""
    storage = open_storage(place)
    try:
        study_id = storage.get_study_id_from_name(study_name)
    except KeyError:
        return 0
    return counted_trials(storage.get_all_trials(study_id, deepcopy=False))
