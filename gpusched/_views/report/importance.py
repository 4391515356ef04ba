"""How much each parameter mattered, as Optuna judges it."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy
import optuna

from gpusched._model.events import Range
from gpusched._record.ranking import sign_of
from gpusched._record.trial_summary import TrialSummary
from gpusched._study.quiet import quiet_optuna
from gpusched._views.edges import is_number
from gpusched._views.ranks import curve_sign, ranks
from gpusched._views.report.plots import Results, column
from gpusched._views.timeline import Series


@dataclass(frozen=True)
class Parameter:
    """A parameter over all trials. Where it has choices, a trial's number is a place among them."""

    name: str
    range: Range
    numbers: dict[int, float]  # by trial

    def place_of(self, trial: int) -> float:
        """Scales a trial's value to between 0 and 1. Each choice has equal room."""
        span, number = self.range, self.numbers[trial]
        if span.low is None or span.high is None:
            return (number + 0.5) / len(span.choices)
        scale, step = (math.log, 0) if span.log else (float, span.step or 0)
        # Halved, so that the difference of two huge bounds cannot overflow.
        low, high, at = (scale(x) / 2 for x in (span.low, span.high, number))
        return min(1.0, (at - low + step / 4) / (high - low + step / 2 or 1))


def parameter_of(name: str, trials: Sequence[TrialSummary], known: Range | None) -> Parameter:
    """Collects a parameter's values, and widens its range to hold those that were enqueued."""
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


def shares_ahead(results: Results, trials: Sequence[TrialSummary], index: int) -> dict[int, float]:
    """Computes, for each trial, the share of the other trials that did better.

    Two complete trials are compared by their values. A pruned one is compared with another at the
    last step that both reached, since how far it got also depends on when it ran.
    """
    run = results.run
    complete = [trial for trial in trials if trial.state == "COMPLETE"]
    values = [sign_of(run.directions[index]) * value for value in column(complete, index)]
    lost, met = numpy.zeros(len(trials)), numpy.zeros(len(trials))
    is_complete = numpy.array([trial.state == "COMPLETE" for trial in trials])
    lost[is_complete], met[is_complete] = numpy.array(ranks(values)) * len(values), len(values)
    ends = numpy.array([math.inf if t.state == "COMPLETE" else t.step or 0 for t in trials])
    steps = numpy.unique(ends[~is_complete])
    sign = curve_sign(run, trials)
    losses = numpy.array([_losses_at(steps, results.reports.get(t.number), sign) for t in trials])
    for at_step, step in zip(losses.T, steps, strict=True):
        is_there = (ends >= step) & ~numpy.isnan(at_step)
        ending = is_there & (ends == step)
        for own, rivals in [(ending, is_there), (is_there & ~ending, ending)]:
            ordered = numpy.sort(at_step[rivals])
            below, up_to = (ordered.searchsorted(at_step[own], side) for side in ("left", "right"))
            lost[own] += (below + up_to) / 2
            met[own] += len(ordered)
    return {t.number: float(a / b) for t, a, b in zip(trials, lost, met, strict=True) if b}


def _losses_at(steps: Any, curve: Series | None, sign: int) -> Any:
    """Reads a curve's latest value at each step, as a loss. It is NaN before the first."""
    points = sorted(dict(zip(curve.x, curve.y, strict=True)).items()) if curve else []
    losses = [math.nan, *(math.inf if math.isnan(y) else sign * y for _, y in points)]
    return numpy.array(losses)[numpy.searchsorted([x for x, _ in points], steps, "right")]


def importances(parameters: Sequence[Parameter], losses: Mapping[int, float]) -> dict[str, float]:
    """Shares that add up to 1, the largest first. Empty if the trials tell no parameter apart.

    `losses` are by trial, and lower is better.
    """
    if len(set(losses.values())) < 2:
        return {}
    try:
        with quiet_optuna(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of experimental features, and of few trials
            found = optuna.importance.get_param_importances(
                _study_of(parameters, losses), evaluator=_evaluator(), normalize=False
            )
    except RuntimeError:  # no tree of the forest found anything to split on
        return {}
    total = sum(found.values())
    return {name: float(share / total) for name, share in found.items()} if total > 1e-12 else {}


def has_fanova() -> bool:
    return find_spec("sklearn") is not None


def _evaluator() -> "optuna.importance.BaseImportanceEvaluator":
    """Prefers fANOVA, since PED-ANOVA overlooks a parameter that the sampler has settled on."""
    if has_fanova():  # with Optuna's deep trees, a large run would take minutes
        return optuna.importance.FanovaImportanceEvaluator(n_trees=32, max_depth=6, seed=0)
    return optuna.importance.PedAnovaImportanceEvaluator()


def _study_of(parameters: Sequence[Parameter], losses: Mapping[int, float]) -> optuna.Study:
    """A study made from the event log, since the run's own storage may be out of reach.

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
