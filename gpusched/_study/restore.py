"""Fills an in-memory study from its mirror."""

import base64
import copy
import json
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import FrozenTrial

from gpusched._study.mirror import EXACT, Line, Op
from gpusched._values.errors import SetupError


class _Lines(BaseJournalBackend):
    def __init__(self, lines: list[Line]) -> None:
        self._lines = lines

    def read_logs(self, log_number_from: int) -> list[Line]:
        return self._lines[log_number_from:]

    def append_logs(self, logs: list[Line]) -> None:
        self._lines += logs


def _read(path: Path) -> list[Line]:
    try:
        *whole, _torn = path.read_bytes().split(b"\n")
    except OSError as error:
        raise SetupError(f"The study's mirror {path} cannot be read: {error.strerror}.") from None
    lines = []
    for place, text in enumerate(whole, start=1):
        try:
            lines.append(json.loads(text))
        except ValueError:
            if place < len(whole):
                raise SetupError(f"The study's mirror {path} is damaged at line {place}.") from None
    return lines


def restore(study: optuna.Study, path: Path, size: int | None = None) -> None:
    """The mirror's trials, or its first `size`, take the place of those with their numbers."""
    lines, choices = _read(path), {}
    for line in lines:
        if EXACT in line:
            with suppress(Exception):  # its class is gone; the nearest JSON remains
                exact = pickle.loads(base64.b64decode(line[EXACT]))
                if line["op_code"] == Op.PARAM:
                    choices[line["param_name"]] = exact
                else:
                    attr = line.get("user_attr") or line["system_attr"]
                    attr.update(dict.fromkeys(attr, exact))
    journal = JournalStorage(_Lines(lines))
    storage: Any = study._storage
    _rename(study, journal.get_study_name_from_id(0))  # Hyperband's brackets follow the name
    for key, value in journal.get_study_user_attrs(0).items():
        study.set_user_attr(key, value)
    for key, value in journal.get_study_system_attrs(0).items():
        storage.set_study_system_attr(study._study_id, key, value)
    present = storage.get_all_trials(study._study_id, deepcopy=False)
    for trial in journal.get_all_trials(0, deepcopy=False)[:size]:
        if trial.number >= len(present):
            trial_id = storage.create_new_trial(study._study_id)
        else:
            trial_id = present[trial.number]._trial_id
        storage._set_trial(trial_id, _with_exact_choices(trial, trial_id, choices))
        storage._update_cache(trial_id, study._study_id)


def _with_exact_choices(trial: FrozenTrial, trial_id: int, choices: dict[str, Any]) -> FrozenTrial:
    trial = copy.copy(trial)
    trial._trial_id = trial_id
    for name in choices.keys() & trial.params.keys():
        index = trial.distributions[name].to_internal_repr(trial.params[name])
        trial.distributions[name] = choices[name]
        trial.params[name] = choices[name].to_external_repr(index)
    return trial


def _rename(study: optuna.Study, name: str) -> None:
    storage: Any = study._storage
    del storage._study_name_to_id[study.study_name]
    storage._study_name_to_id[name] = study._study_id
    study.study_name = storage._studies[study._study_id].name = name
