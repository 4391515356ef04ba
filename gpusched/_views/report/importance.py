"""How much each parameter mattered, as Optuna judges it."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import optuna

from gpusched._model.events import Range
from gpusched._record.trial_summary import TrialSummary
from gpusched._views.edges import is_number


@dataclass(frozen=True)
class Parameter:
    """A parameter over all trials. Where it has choices, a trial's number is a place among them."""

    name: str
    range: Range
    numbers: dict[int, float]  # by trial

    def place_of(self, trial: int) -> float:
        """From 0 to 1, on the parameter's own scale. Each choice or step has the same room."""
        span, number = self.range, self.numbers[trial]
        if span.low is None or span.high is None:
            return (number + 0.5) / len(span.choices)
        scale, step = (math.log, 0) if span.log else (float, span.step or 0)
        low, high, at = (scale(x) / 2 for x in (span.low, span.high, number))  # or they overflow
        return min(1.0, (at - low + step / 4) / (high - low + step / 2 or 1))


def parameter_of(name: str, trials: Sequence[TrialSummary], known: Range | None) -> Parameter:
    """The range is widened to the values: one may be enqueued, and old logs have no ranges."""
    values = {trial.number: trial.params[name] for trial in trials if name in trial.params}
    if (known and known.choices) or not all(map(is_number, values.values())):
        choices = {repr(c): c for c in [*(known.choices if known else ()), *values.values()]}
        places = {text: place for place, text in enumerate(choices)}
        numbers: dict[int, float] = {n: places[repr(value)] for n, value in values.items()}
        return Parameter(name, Range(choices=tuple(choices.values())), numbers)
    bounds = [known.low, known.high] if known else []
    every: list[Any] = [*values.values(), *filter(is_number, bounds)]
    low, is_log = min(every), bool(known and known.log)
    span = Range(low, max(every), is_log and low > 0, known.step if known else None)
    return Parameter(name, span, values)


def importances(parameters: Sequence[Parameter], losses: Mapping[int, float]) -> dict[str, float]:
    """Shares that add up to 1, the largest first. Empty if the trials tell no parameter apart.

    `losses` are by trial, and lower is better.
    """
    if len(set(losses.values())) < 2:
        return {}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of experimental features, and of few trials
            found = optuna.importance.get_param_importances(
                _study_of(parameters, losses), evaluator=_evaluator(), normalize=False
            )
    except RuntimeError:  # no tree of the forest found anything to split on
        return {}
    finally:
        optuna.logging.set_verbosity(verbosity)
    total = sum(found.values())
    return {name: float(share / total) for name, share in found.items()} if total > 1e-12 else {}


def has_fanova() -> bool:
    return find_spec("sklearn") is not None


def _evaluator() -> "optuna.importance.BaseImportanceEvaluator":
    """Not PED-ANOVA by choice: it overlooks a parameter on which the sampler has settled."""
    if has_fanova():  # with Optuna's deep trees, a large run would take minutes
        return optuna.importance.FanovaImportanceEvaluator(n_trees=32, max_depth=6, seed=0)
    return optuna.importance.PedAnovaImportanceEvaluator()


def _study_of(parameters: Sequence[Parameter], losses: Mapping[int, float]) -> optuna.Study:
    """From the event log, since the run's own storage may be far away.

    Every parameter is put on a scale from 0 to 1. Optuna's fANOVA would take a log scale for a
    linear one, and its time doubles with each choice.
    """
    study, unit = optuna.create_study(), optuna.distributions.FloatDistribution(0, 1)
    largest = max(map(abs, losses.values()))
    for number, loss in losses.items():
        params = {p.name: p.place_of(number) for p in parameters if number in p.numbers}
        study.add_trial(
            optuna.trial.create_trial(
                params=params, distributions=dict.fromkeys(params, unit), value=loss / largest
            )
        )
    return study
