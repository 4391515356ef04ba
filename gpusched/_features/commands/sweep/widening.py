"""Carries a study's trials over to distributions that Optuna would not let it change to.

Optuna lets a range's ends move. It refuses other choices, another scale and another type.
"""

import copy
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna import distributions as spans
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from gpusched._features.commands.sweep.space import (
    UNROUNDED,
    Choice,
    Distribution,
    Parameter,
    Range,
    Rounded,
)
from gpusched._model.errors import SetupError
from gpusched._record.atomic import write_atomically
from gpusched._study import compat
from gpusched._study.choices import are_compatible
from gpusched._study.storage.journal_reading import parse_line

Space = Mapping[str, BaseDistribution]

_COPIED = "gpusched:copied_from"  # on a study, once it has all the trials of that one
_COPY_WAIT = 120.0


def optuna_space(parameters: Sequence[Parameter]) -> dict[str, BaseDistribution]:
    """What the sampler draws from."""
    return dict(_drawn(parameter.name, parameter.distribution) for parameter in parameters)


def _drawn(name: str, distribution: Distribution) -> tuple[str, BaseDistribution]:
    match distribution:
        case Choice(options):
            return name, spans.CategoricalDistribution(list(options))
        case Range(int(low), int(high), log, step):
            return name, spans.IntDistribution(low, high, log, int(step or 1))
        case Range(low, high, log, step):
            return name, spans.FloatDistribution(low, high, log, step)
        case Rounded(drawn, _):
            return _drawn(name + UNROUNDED, drawn)


def refused_changes(old: Space, new: Space) -> dict[str, BaseDistribution]:
    return {n: new[n] for n in new if n in old and not are_compatible(old[n], new[n])}


def check_fit(tried: Iterable[Mapping[str, Any]], changes: Space) -> None:
    """Every value that has been tried needs a place in its parameter's new distribution."""
    values = {(name, params[name]) for params in tried for name in changes.keys() & params}
    for name, value in sorted(values, key=repr):
        try:
            optuna.create_trial(value=0, params={name: value}, distributions={name: changes[name]})
        except (ValueError, TypeError):
            raise SetupError(
                f"The sweep has tried {name}={value}, which the new {name} leaves out. A range "
                "may move, but after any other change all tried values must still be there. "
                "Keep that value, or start a new sweep."
            ) from None


def widen_mirror(path: Path, changes: Space) -> None:
    """Rewrites the mirror of a study in memory with the new distributions."""

    def converted(name: str, old: str, internal: float) -> tuple[str, float]:
        value = spans.json_to_distribution(old).to_external_repr(internal)
        return spans.distribution_to_json(changes[name]), changes[name].to_internal_repr(value)

    lines = path.read_bytes().splitlines(keepends=True)
    for index, text in enumerate(lines):
        line = parse_line(text) or {}
        if (name := line.get("param_name")) in changes:
            pair = converted(str(name), line["distribution"], line["param_value_internal"])
            line["distribution"], line["param_value_internal"] = pair
        elif names := changes.keys() & line.get("distributions", ()):
            for name in names:
                pair = converted(name, line["distributions"][name], line["params"][name])
                line["distributions"][name], line["params"][name] = pair
        else:
            continue
        lines[index] = json.dumps(line, separators=(",", ":")).encode() + b"\n"
    write_atomically(path, b"".join(lines))


def study_for_space(study: optuna.Study, space: Space) -> optuna.Study:
    """This study, or a copy of it in the same storage: a stored trial cannot be changed."""
    while True:
        trials = study.get_trials(deepcopy=False)
        old = {name: span for trial in trials for name, span in trial.distributions.items()}
        if not (changes := refused_changes(old, space)):
            return study
        check_fit((trial.params for trial in trials), changes)
        study = _copy(study, trials, changes)


def _copy(study: optuna.Study, trials: list[FrozenTrial], changes: Space) -> optuna.Study:
    storage = compat.storage_of(study)
    keywords: dict[str, Any] = {"storage": storage, "study_name": f"{study.study_name}-wider"}
    keywords |= {"sampler": study.sampler, "pruner": study.pruner}
    try:
        wider = optuna.create_study(**keywords, directions=study.directions)
    except optuna.exceptions.DuplicatedStudyError:
        return _once_copied(optuna.load_study(**keywords), study.study_name)
    try:
        for trial in trials:
            storage.create_new_trial(compat.study_id(wider), _converted(trial, changes))
        for key, value in study.user_attrs.items():
            wider.set_user_attr(key, value)
        storage.set_study_system_attr(compat.study_id(wider), _COPIED, study.study_name)
    except BaseException:
        storage.delete_study(compat.study_id(wider))
        raise
    return wider


def _converted(trial: FrozenTrial, changes: Space) -> FrozenTrial:
    trial = copy.deepcopy(trial)
    for name in changes.keys() & trial.params:
        span = trial.distributions[name] = changes[name]
        trial.params[name] = span.to_external_repr(span.to_internal_repr(trial.params[name]))
    return trial


def _once_copied(wider: optuna.Study, source: str) -> optuna.Study:
    """Waits until the copy is whole, since another node may be making it at this moment."""
    storage, deadline = compat.storage_of(wider), time.monotonic() + _COPY_WAIT
    while storage.get_study_system_attrs(compat.study_id(wider)).get(_COPIED) != source:
        if time.monotonic() > deadline:
            raise SetupError(
                f"The new space needs a copy of the study {source}, but {wider.study_name} is "
                "there and is no whole copy of it. If a killed run left it, delete it with "
                "`optuna delete-study`."
            )
        time.sleep(0.5)
    return wider
