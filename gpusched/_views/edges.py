"""Finds the parameters whose range is worth widening, for the closing summary and the report."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from gpusched._model.events import Range
from gpusched._record.ranking import best_first
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views.lines import show_value
from gpusched._views.ranks import has_partial_result, ranks, trial_ranks

_EDGE = 0.05  # of a range
_FEWEST_TRIALS, _MOST_TRIALS = 8, 1000
_HIGHEST_DEGREE, _TRIALS_PER_TERM = 6, 3
_LEAST_SHARE = 0.05  # of the variance of the trials' ranks
_LEAST_T = 3.5  # standard errors by which the trend must differ from none


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def edge_of(value: object, span: Range) -> str | None:
    """Names the end of its range at which a value lies: "lower", "upper" or None.

    A range of one or two values has no edge, since every value would lie at one.
    """
    if span.low is None or span.high is None:
        sizes = sorted(set(span.choices)) if all(map(is_number, span.choices)) else []
        ends = {sizes[0]: "lower", sizes[-1]: "upper"} if len(sizes) > 2 else {}
        return ends.get(value) if is_number(value) else None
    if not isinstance(value, int | float) or span.high - span.low <= 1.5 * (span.step or 0):
        return None
    scale = math.log if span.log and value > 0 else float
    place = (scale(value) - scale(span.low)) / (scale(span.high) - scale(span.low))
    return "lower" if place <= _EDGE else "upper" if place >= 1 - _EDGE else None


def edge_notes(run: RunSummary, index: int, best: TrialSummary | None = None) -> dict[str, str]:
    """Advises on each parameter whose best value lies at an edge towards which results improve.

    `best` defaults to the best trial in the objective with this index.
    """
    known = [*run.every_trial(), *run.best_elsewhere()]
    trials = list({t.number: t for t in known if t.is_candidate or has_partial_result(t)}.values())
    complete = best_first(trials, run.directions[index], index)
    if run.is_queue or not run.is_ranked or not complete:
        return {}
    best = best or complete[0]
    whose = f" for {run.objective_name(index)}" * (len(run.directions) > 1)
    notes = {}
    for name, value in best.params.items():
        edge = edge_of(value, span := run.space.get(name, Range()))
        if edge and _improves_towards(edge, name, run, trials, index):
            low, high = (f(span.choices or (span.low, span.high)) for f in (min, max))
            notes[name] = (
                f"The best {name}{whose}, {show_value(value)}, lies at the {edge} edge of its "
                f"range, {show_value(low)} to {show_value(high)}. A better one may lie beyond."
            )
    return notes


def _improves_towards(
    edge: str, name: str, run: RunSummary, trials: Sequence[TrialSummary], index: int
) -> bool:
    """Whether the trials' ranks follow this parameter, once the other parameters are allowed for.

    A plain correlation would not do: a sampler settles on some value of a useless parameter too,
    and the good trials then all have it.
    """
    import numpy

    trials = [trial for trial in trials if is_number(trial.params.get(name))]
    trials = trials[:: len(trials) // _MOST_TRIALS + 1]
    if len(trials) < _FEWEST_TRIALS:
        return False
    others = numpy.array(_terms_of_others(name, trials), dtype=float).T
    pair = numpy.array([ranks([t.params[name] for t in trials]), trial_ranks(run, trials, index)]).T
    fit, _, terms, _ = numpy.linalg.lstsq(others, pair, rcond=None)
    position, rank = (pair - others @ fit).T  # what the other parameters leave unexplained
    freedom = len(trials) - terms - 1
    if freedom < _FEWEST_TRIALS / 2 or min(position @ position, rank @ rank) < 1e-9:
        return False
    slope = (position @ rank) / (position @ position)
    explained = slope * (position @ rank)
    is_clear = explained * freedom > _LEAST_T**2 * (rank @ rank - explained)
    is_large = explained > _LEAST_SHARE * len(trials) * pair[:, 1].var()
    return bool(is_clear and is_large and (slope > 0) == (edge == "lower"))


def _terms_of_others(name: str, trials: Sequence[TrialSummary]) -> list[list[float]]:
    """Builds the regression's terms: a polynomial in each number's rank, and one per choice."""
    names = dict.fromkeys(other for trial in trials for other in trial.params if other != name)
    degree = min(_HIGHEST_DEGREE, max(1, len(trials) // (_TRIALS_PER_TERM * len(names) or 1)))
    terms = [[1.0] * len(trials)]
    for other in names:
        values: list[Any] = [trial.params.get(other) for trial in trials]
        if any(map(is_number, values)):
            places = ranks([value if is_number(value) else -math.inf for value in values])
            terms += [[(2 * place - 1) ** n for place in places] for n in range(1, degree + 1)]
        else:
            choices = list(map(repr, values))
            terms += [[choice == one for choice in choices] for one in sorted(set(choices))]
    return terms
