"""A study as the lines of a journal that Optuna itself can open.

A value that JSON cannot hold is written as its nearest JSON, with a pickle of the original under
a key that Optuna ignores.
"""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from enum import IntEnum
from typing import Any

from optuna.distributions import BaseDistribution, distribution_to_json
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.text import Secrets, as_json, is_plain
from gpusched._study import compat
from gpusched._study.choices import are_compatible, has_objects
from gpusched._worker.pickling import dumps

EXACT = "gpusched_exact"
DROPPED = "gpusched_dropped"  # on a report that Optuna reads as NaN: the step is gone
WORKER = "gpusched"
_LARGEST_PICKLE = 16 * 2**20
_HOLD_PARAMETERS = ("fixed_params", "search_space")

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


class LineMaker:
    """Makes the lines of one journal file, in which the study's id is 0."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._first: dict[str, BaseDistribution] = {}

    def clashes(self, name: str, distribution: BaseDistribution) -> bool:
        """Whether Optuna skips this parameter's line. In memory, added trials are not checked."""
        return not are_compatible(self._first.get(name, distribution), distribution)

    def new_trial(self, trial_id: int, trial: FrozenTrial) -> Iterator[Line]:
        first = line_of(
            Op.CREATE_TRIAL,
            study_id=0,
            datetime_start=_moment(trial.datetime_start),
            state=TrialState.RUNNING if trial.state.is_finished() else trial.state,
            intermediate_values=dict(trial.intermediate_values),  # line by line is quadratic
        )
        if any(self.clashes(*named) for named in trial.distributions.items()):
            spans = trial.distributions.items()
            first["params"] = {n: float(d.to_internal_repr(trial.params[n])) for n, d in spans}
            first["distributions"] = {name: _distribution_text(d) for name, d in spans}
        yield first
        yield from self._content(trial_id, trial)

    def changed_trial(self, trial_id: int, trial: FrozenTrial) -> Iterator[Line]:
        """All of an unfinished trial once more, where it is not known what has changed."""
        if trial.state != TrialState.WAITING and trial.datetime_start:
            yield _begun(trial_id, trial)
        for step, value in [*trial.intermediate_values.items()]:
            yield reported(trial_id, step, value)
        yield from self._content(trial_id, trial)

    def _content(self, trial_id: int, trial: FrozenTrial) -> Iterator[Line]:
        for name, distribution in [*trial.distributions.items()]:
            value = distribution.to_internal_repr(trial.params[name])
            yield self.param(trial_id, name, value, distribution)
        for op, attrs in [
            (Op.TRIAL_USER_ATTR, trial.user_attrs),
            (Op.TRIAL_SYSTEM_ATTR, trial.system_attrs),
        ]:
            yield from [self.attr(op, *named, trial_id=trial_id) for named in [*attrs.items()]]
        if trial.state.is_finished():
            yield state_of(trial_id, trial)

    def attr(self, op: Op, key: str, value: object, **owner: int) -> Line:
        shown = nearest = as_json(value)
        if not (op == Op.TRIAL_SYSTEM_ATTR and key in _HOLD_PARAMETERS):
            shown = self._secrets.hide_in_data(nearest)
        has_secret = repr(shown) != repr(nearest)
        exact = {} if has_secret or _survives_json(value) else _exact(value)
        return line_of(op, **owner, **{attr_field(op): {str(key): shown}}) | exact

    def param(self, trial_id: int, name: str, value: float, distribution: BaseDistribution) -> Line:
        exact = (
            _exact(distribution) if name not in self._first and has_objects(distribution) else {}
        )
        self._first.setdefault(name, distribution)
        fields = {"param_name": name, "param_value_internal": float(value)}
        text = _distribution_text(distribution)
        return line_of(Op.PARAM, trial_id=trial_id, **fields, distribution=text) | exact


def attr_field(op: int) -> str:
    """user_attr or system_attr."""
    return Op(op).name.lower().partition("_")[2]


def _labels(distribution: Any) -> list[Any]:
    """Names the choices, and numbers those that look alike: the journal finds one by its name."""
    looks = as_json(distribution.choices)
    return [look if looks.count(look) == 1 else f"{look} #{i}" for i, look in enumerate(looks)]


def _distribution_text(distribution: BaseDistribution) -> str:
    if has_objects(distribution):
        attributes = {"choices": _labels(distribution)}
        return json.dumps({"name": "CategoricalDistribution", "attributes": attributes})
    try:
        return distribution_to_json(distribution)
    except TypeError:  # bounds that are NumPy numbers
        attributes = as_json(compat.distribution_fields(distribution))
        return json.dumps({"name": type(distribution).__name__, "attributes": attributes})


def line_of(op: Op, **fields: object) -> Line:
    return {"op_code": op, "worker_id": WORKER, **fields}


def reported(trial_id: int, step: int, value: float) -> Line:
    return line_of(Op.INTERMEDIATE_VALUE, trial_id=trial_id, step=step, intermediate_value=value)


def _begun(trial_id: int, trial: FrozenTrial) -> Line:
    line = line_of(Op.STATE, trial_id=trial_id, state=TrialState.RUNNING, values=None)
    return line | {"datetime_start": _moment(trial.datetime_start)}


def state_of(trial_id: int, trial: FrozenTrial) -> Line:
    line = _begun(trial_id, trial) | {"state": trial.state, "values": trial.values}
    if trial.state.is_finished():
        line["datetime_complete"] = _moment(trial.datetime_complete)
    return line


_encoder = json.JSONEncoder(separators=(",", ":"), default=as_json)


def encode(line: Line) -> bytes:
    return _encoder.encode(line).encode() + b"\n"
