"""Keeps an in-memory study on disk, as a journal that Optuna itself can open.

A value that JSON cannot hold is written as its nearest JSON, with a pickle of the original under
a key that Optuna ignores. Lines are written directly: a JournalStorage would hold every trial a
second time, and lock and sync the file for each call.
"""

import base64
import inspect
import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from enum import IntEnum
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, distribution_to_json
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from gpusched._record.eventlog import LineFile
from gpusched._record.recorder import Recorder
from gpusched._study.choices import has_objects
from gpusched._values.text import as_json, is_plain
from gpusched._worker.pickling import dumps

EXACT = "gpusched_exact"
_LARGEST_PICKLE = 16 * 2**20

Line = dict[str, Any]


class Op(IntEnum):
    """Optuna's operation codes, which are part of its stored format."""

    CREATE_STUDY = 0
    STUDY_USER_ATTR = 2
    STUDY_SYSTEM_ATTR = 3
    CREATE_TRIAL = 4
    PARAM = 5
    STATE = 6
    INTERMEDIATE_VALUE = 7
    TRIAL_USER_ATTR = 8
    TRIAL_SYSTEM_ATTR = 9


def _moment(moment: datetime | None) -> str | None:
    return moment and moment.isoformat(timespec="microseconds")  # type: ignore[return-value]


def _survives_json(value: Any, depth: int = 20) -> bool:
    if depth and type(value) is dict:
        return all(type(k) is str and _survives_json(v, depth - 1) for k, v in value.items())
    if depth and type(value) is list:
        return all(_survives_json(item, depth - 1) for item in value)
    return is_plain(value)


def _exact(value: object) -> Line:
    with suppress(Exception):
        if len(pickled := dumps(value)) <= _LARGEST_PICKLE:
            return {EXACT: base64.b64encode(pickled).decode()}
    return {}


class Mirror:
    def __init__(self, study: optuna.Study, recorder: Recorder) -> None:
        """Writes the journal anew, which also mends a torn last line."""
        self._storage, self._study_id = study._storage, study._study_id
        self._recorder = recorder
        self._pickled_choices: set[str] = set()
        self._unwritten: deque[bytes] = deque()
        path = recorder.folder.journal
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            file.writelines(map(_encode, self._whole_study(study)))
            file.flush()
            if path.exists():
                os.fsync(file.fileno())
        partial.replace(path)
        self.file = LineFile(path)

    def __call__(self, method: str, *args: object, **kwargs: object) -> Any:
        result = getattr(self._storage, method)(*args, **kwargs)
        if method.startswith("set_") or method == "create_new_trial":
            if kwargs:
                signature = inspect.signature(getattr(BaseStorage, method))
                args = signature.bind(None, *args, **kwargs).args[1:]
            self._unwritten.extend(map(_encode, self._changes(method, args, result)))
            self._write()
        return result

    def close(self) -> None:
        self._write()
        self.file.close()

    def _write(self) -> None:
        """In order or not at all: a line that is left out would shift the trials' numbers."""
        try:
            while self._unwritten:
                self.file.append(self._unwritten[0])
                self._unwritten.popleft()
        except OSError as error:
            self._recorder.on_error(error)

    def _whole_study(self, study: optuna.Study) -> Iterator[Line]:
        yield _line(Op.CREATE_STUDY, study_name=study.study_name, directions=study.directions)
        for op, attrs in [
            (Op.STUDY_USER_ATTR, self._storage.get_study_user_attrs(self._study_id)),
            (Op.STUDY_SYSTEM_ATTR, self._storage.get_study_system_attrs(self._study_id)),
        ]:
            yield from (self._attr(op, key, value, study_id=0) for key, value in attrs.items())
        for trial in self._storage.get_all_trials(self._study_id, deepcopy=False):
            yield from self._whole_trial(trial)

    def _whole_trial(self, trial: FrozenTrial) -> Iterator[Line]:
        number = trial.number
        first_state = TrialState.RUNNING if trial.state.is_finished() else trial.state
        start = _moment(trial.datetime_start)
        yield _line(Op.CREATE_TRIAL, study_id=0, datetime_start=start, state=first_state)
        for name, distribution in trial.distributions.items():
            value = distribution.to_internal_repr(trial.params[name])
            yield self._param(number, name, value, distribution)
        for step, value in trial.intermediate_values.items():
            yield _reported(number, step, value)
        for op, attrs in [
            (Op.TRIAL_USER_ATTR, trial.user_attrs),
            (Op.TRIAL_SYSTEM_ATTR, trial.system_attrs),
        ]:
            yield from (self._attr(op, key, item, trial_id=number) for key, item in attrs.items())
        if trial.state.is_finished():
            yield _state(trial)

    def _changes(self, method: str, args: tuple[Any, ...], result: Any) -> Iterator[Line]:
        if not method.startswith("set_trial"):
            if args[0] == self._study_id and method == "create_new_trial":
                yield from self._whole_trial(self._storage.get_trial(result))
            elif args[0] == self._study_id:
                yield self._attr(Op[method[4:].upper()], *args[1:], study_id=0)
            return
        study_id, number = self._storage._trial_id_to_study_id_and_number[args[0]]  # type: ignore[attr-defined]
        if study_id != self._study_id:
            return
        if method == "set_trial_param":
            yield self._param(number, *args[1:])
        elif method == "set_trial_intermediate_value":
            yield _reported(number, *args[1:])
        elif method == "set_trial_state_values":
            yield _state(self._storage.get_trial(args[0]))
        else:
            yield self._attr(Op[method[4:].upper()], *args[1:], trial_id=number)

    def _attr(self, op: Op, key: str, value: object, **owner: int) -> Line:
        nearest = as_json(value)
        hidden = self._recorder.secrets.hide(nearest)
        has_secret = repr(hidden) != repr(nearest)
        exact = {} if has_secret or _survives_json(value) else _exact(value)
        return _line(op, **owner, **{op.name.lower().partition("_")[2]: {str(key): hidden}}) | exact

    def _param(self, number: int, name: str, value: float, distribution: BaseDistribution) -> Line:
        exact = {}
        if has_objects(distribution):
            attributes = {"choices": _labels(distribution)}
            text = json.dumps({"name": "CategoricalDistribution", "attributes": attributes})
            if name not in self._pickled_choices:
                self._pickled_choices.add(name)
                exact = _exact(distribution)
        else:
            text = _distribution_text(distribution)
        fields = {"param_name": name, "param_value_internal": float(value), "distribution": text}
        return _line(Op.PARAM, trial_id=number, **fields) | exact


def _labels(distribution: Any) -> list[Any]:
    """Numbered where they look alike, as lambdas do: the journal finds a choice by its value."""
    looks = as_json(distribution.choices)
    return [look if looks.count(look) == 1 else f"{look} #{i}" for i, look in enumerate(looks)]


def _distribution_text(distribution: BaseDistribution) -> str:
    try:
        return distribution_to_json(distribution)
    except TypeError:  # bounds that are NumPy numbers
        attributes = as_json(distribution._asdict())
        return json.dumps({"name": type(distribution).__name__, "attributes": attributes})


def _line(op: Op, **fields: object) -> Line:
    return {"op_code": op, "worker_id": "gpusched", **fields}


def _reported(number: int, step: int, value: float) -> Line:
    return _line(Op.INTERMEDIATE_VALUE, trial_id=number, step=step, intermediate_value=value)


def _state(trial: FrozenTrial) -> Line:
    line = _line(Op.STATE, trial_id=trial.number, state=trial.state, values=trial.values)
    if trial.state.is_finished():
        return line | {"datetime_complete": _moment(trial.datetime_complete)}
    return line | {"datetime_start": _moment(trial.datetime_start)}


_encoder = json.JSONEncoder(separators=(",", ":"), default=as_json)


def _encode(line: Line) -> bytes:
    return _encoder.encode(line).encode() + b"\n"
