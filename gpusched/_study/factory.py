"""Studies, samplers, pruners and storages from what is typed on the command line."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import optuna
from optuna import pruners, samplers
from optuna.samplers._lazy_random_state import LazyRandomState
from optuna.storages.journal import JournalFileBackend, JournalFileSymlinkLock

from gpusched._values.errors import SetupError, one_line
from gpusched._values.study_flags import StudyFlags
from gpusched._values.text import hide_url_passwords

_SAMPLERS: dict[str, Callable[[], samplers.BaseSampler]] = {
    "tpe": samplers.TPESampler,
    "random": samplers.RandomSampler,
    "grid": samplers.BruteForceSampler,  # it learns the grid from the objective
    "bruteforce": samplers.BruteForceSampler,
    "cmaes": samplers.CmaEsSampler,
    "gp": samplers.GPSampler,
    "qmc": samplers.QMCSampler,
    "nsgaii": samplers.NSGAIISampler,
    "nsgaiii": samplers.NSGAIIISampler,
}
_PRUNERS: dict[str, Callable[[], pruners.BasePruner]] = {
    "median": pruners.MedianPruner,
    "hyperband": pruners.HyperbandPruner,
    "halving": pruners.SuccessiveHalvingPruner,
    "wilcoxon": pruners.WilcoxonPruner,
    "none": pruners.NopPruner,
}


def _mend_journal(path: str) -> None:
    """Optuna would append to a torn last line, and then be unable to read the file."""
    with suppress(FileNotFoundError), open(path, "r+b") as file:
        size = os.fstat(file.fileno()).st_size
        if not b'{"op_code":'.startswith(file.read(11)):
            raise ValueError("it is no Optuna journal")
        if size == 0 or os.pread(file.fileno(), 1, size - 1) == b"\n":
            return
        lock = JournalFileSymlinkLock(path)  # another worker may be in the middle of that line
        lock.acquire()
        try:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        finally:
            lock.release()


def open_storage(place: str) -> optuna.storages.BaseStorage:
    """A database URL, or the path of a journal file."""
    try:
        if "://" in place:
            return optuna.storages.get_storage(place)
        _mend_journal(place)
        return optuna.storages.JournalStorage(JournalFileBackend(place))
    except Exception as error:
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        message = f"The storage {place} cannot be opened: {one_line(error)}"
        raise SetupError(hide_url_passwords(message)) from None


def study_arguments(flags: StudyFlags) -> dict[str, Any]:
    """The keywords of `optuna.create_study` that the flags set."""
    arguments: dict[str, Any] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        if flags.sampler:
            arguments["sampler"] = _SAMPLERS[flags.sampler]()
        if flags.pruner:
            arguments["pruner"] = _PRUNERS[flags.pruner]()
    if flags.storage:
        arguments |= {"storage": open_storage(flags.storage), "load_if_exists": True}
    if flags.study_name:
        arguments["study_name"] = flags.study_name
    if flags.directions:
        arguments |= {"direction": None, "directions": list(flags.directions)}
    return arguments


def directions_of(study: optuna.Study) -> tuple[str, ...]:
    return tuple(direction.name.lower() for direction in study.directions)


def seed_sampler(sampler: Any, seed: int) -> None:
    """As if it had been made with this seed. Optuna offers no way to set one later."""
    for name, part in list(vars(sampler).items()):
        if isinstance(part, LazyRandomState):
            part.rng.seed(seed)
        elif isinstance(part, samplers.BaseSampler):
            seed_sampler(part, seed)
        elif name == "_seed":
            sampler._seed = seed
