"""Reads a mirror, to which plain Optuna may have added, and fills an in-memory study from it."""

import base64
import copy
import io
import json
import pickle
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import optuna
from msgspec import Struct
from optuna.distributions import json_to_distribution
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.errors import SetupError
from gpusched._model.text import Secrets, known_secrets, with_texts
from gpusched._study import compat
from gpusched._study.enqueued import never_queued
from gpusched._study.storage.journal_lines import (
    DROPPED,
    EXACT,
    WORKER,
    Line,
    Op,
    attr_field,
    line_of,
)

_ATTRS = (Op.STUDY_USER_ATTR, Op.STUDY_SYSTEM_ATTR, Op.TRIAL_USER_ATTR, Op.TRIAL_SYSTEM_ATTR)
# Pickles that earlier releases stored name these modules, which have moved.
_MOVED_MODULES = {"gpusched._values.errors": "gpusched._model.errors"}


class Mirrored(Struct, frozen=True):
    """The file's first study. Its trials bear the ids that they have in the file."""

    name: str
    user_attrs: dict[str, Any]
    system_attrs: dict[str, Any]
    trials: list[FrozenTrial]
    next_id: int
    size: int  # of the file, in bytes


class _Lines(BaseJournalBackend):
    def __init__(self, lines: list[Line]) -> None:
        self._lines = lines

    def read_logs(self, log_number_from: int) -> list[Line]:
        return self._lines[log_number_from:]

    def append_logs(self, logs: list[Line]) -> None:
        self._lines += logs


def has_lines_of_others(data: bytes) -> bool:
    lines = map(parse_line, (text for text in data.split(b"\n") if _OURS not in text[:40]))
    return any(line and line["worker_id"] != WORKER for line in lines)


_OURS = f'"worker_id":"{WORKER}"'.encode()


def parse_line(text: bytes) -> Line | None:
    with suppress(ValueError):
        line = json.loads(text)
        if isinstance(line, dict) and {"op_code", "worker_id"} <= line.keys():
            return line
    return None


def read_mirror(path: Path, secrets: Secrets) -> Mirrored:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"The study's mirror {path} cannot be read: {error.strerror}.") from None
    parsed = list(map(parse_line, data.removesuffix(b"\n").split(b"\n")))
    if None in parsed[:-1]:  # the last may be torn
        raise SetupError(f"The study's mirror {path} is damaged at line {parsed.index(None) + 1}.")
    lines, choices = list(filter(None, parsed)), dict[str, Any]()
    for line in lines:
        _make_exact(line, choices, secrets)
    journal = JournalStorage(_Lines(_folded(lines)))
    try:
        trials = journal.get_all_trials(0, deepcopy=False)
    except KeyError:
        raise SetupError(f"The study's mirror {path} no longer holds the run's study.") from None
    for trial in trials:
        for name in choices.keys() & trial.params.keys():
            index = trial.distributions[name].to_internal_repr(trial.params[name])
            trial.distributions[name] = choices[name]
            trial.params[name] = choices[name].to_external_repr(index)
    return Mirrored(
        journal.get_study_name_from_id(0),
        journal.get_study_user_attrs(0),
        journal.get_study_system_attrs(0),
        trials,
        sum(line["op_code"] == Op.CREATE_TRIAL for line in lines),
        len(data),
    )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED_MODULES.get(module, module), name)


def _unpickle(text: str) -> Any:
    return _Unpickler(io.BytesIO(base64.b64decode(text))).load()


def _make_exact(line: Line, choices: dict[str, Any], secrets: Secrets) -> None:
    with suppress(Exception):  # a class or a variable is gone; what was written remains
        exact = _unpickle(line[EXACT]) if EXACT in line else None
        if line["op_code"] in _ATTRS and line["worker_id"] == WORKER:
            attr = line[attr_field(line["op_code"])]
            for key, shown in attr.items():
                attr[key] = exact if EXACT in line else with_texts(shown, secrets.restore)
        elif exact is not None:
            choices[line["param_name"]] = exact


def _folded(lines: list[Line]) -> list[Line]:
    """Folds each trial's content into its first line, since Optuna copies it for each later one."""
    kept, unfinished, count = [], dict[int, Line](), 0
    for line in lines:
        op, first = line["op_code"], unfinished.get(line.get("trial_id", -1))
        if first and op == Op.INTERMEDIATE_VALUE:
            values = first.setdefault("intermediate_values", {})
            values[str(line["step"])] = line["intermediate_value"]
            if DROPPED in line:
                del values[str(line["step"])]
        elif first and op in _ATTRS:
            first.setdefault(f"{attr_field(op)}s", {}).update(line[attr_field(op)])
        elif first and op == Op.PARAM and line["worker_id"] == WORKER:  # the study took it
            first.setdefault("params", {})[line["param_name"]] = line["param_value_internal"]
            first.setdefault("distributions", {})[line["param_name"]] = line["distribution"]
        else:
            kept.append(line)
            if op == Op.CREATE_TRIAL:
                first = unfinished[count] = line
                count += 1
            if first and TrialState(line.get("state", 0)).is_finished():
                del unfinished[line.get("trial_id", count - 1)]
    return kept


def trial_in(line: Line) -> FrozenTrial:
    """Returns the trial that the line creates."""
    study = line_of(Op.CREATE_STUDY, study_name="", directions=[])
    return JournalStorage(_Lines([study, line])).get_trial(0)


def apply_line(line: Line, storage: BaseStorage, target: int) -> None:
    """Does to a study or a trial, by its id in the storage, what the line says."""
    op = line["op_code"]
    with suppress(RuntimeError, ValueError):  # then a reader of the journal skips it as well
        if op in _ATTRS:
            for key, value in line[attr_field(op)].items():
                getattr(storage, f"set_{Op(op).name.lower()}")(target, key, value)
        elif op == Op.PARAM:
            span = json_to_distribution(line["distribution"])
            storage.set_trial_param(target, line["param_name"], line["param_value_internal"], span)
        elif op == Op.INTERMEDIATE_VALUE:
            storage.set_trial_intermediate_value(target, line["step"], line["intermediate_value"])
        elif op == Op.STATE:
            storage.set_trial_state_values(target, TrialState(line["state"]), line["values"])


@lru_cache(maxsize=1)
def _read_cached(path: Path, version: object) -> Mirrored:
    """Caches the mirror, since a resumed script reads it at each of its `optimize` calls."""
    return read_mirror(path, known_secrets())


def restore(study: optuna.Study, path: Path, size: int | None = None) -> list[FrozenTrial]:
    """The mirror's trials, or its first `size`, take the place of those with their numbers.

    Returns those that were queued, and are gone by this.
    """
    stat = path.stat() if path.exists() else None
    held = _read_cached(path, stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns))
    if size is None:
        _read_cached.cache_clear()
    memory = compat.MemoryStudy(study)
    memory.rename(held.name)  # Hyperband's brackets follow the name
    for key, value in held.user_attrs.items():
        study.set_user_attr(key, value)
    for key, value in held.system_attrs.items():
        memory.storage.set_study_system_attr(memory.id, key, value)
    present, trials = memory.storage.get_all_trials(memory.id, deepcopy=False), held.trials[:size]
    for trial in map(copy.copy, trials):
        old = present[trial.number] if trial.number < len(present) else None
        if not (old and old.state.is_finished()):  # Optuna does not hold a study to added trials
            memory.content.param_distribution.update(trial.distributions)
        memory.put(trial)
    memory.find_best_again()
    return never_queued(present[: len(trials)], held.trials)
