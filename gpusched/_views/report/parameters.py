"""Which parameters mattered, the value against each, and whether a range was too narrow."""

import math
from collections.abc import Iterator, Sequence

from gpusched._model.text import shorten
from gpusched._model.units import counted
from gpusched._record.ranking import sign_of
from gpusched._record.trial_summary import TrialSummary
from gpusched._views.edges import edge_notes
from gpusched._views.lines import evenly, show_value
from gpusched._views.ranks import has_partial_result
from gpusched._views.report import plots, scales
from gpusched._views.report.importance import (
    Parameter,
    has_fanova,
    importances,
    parameter_of,
    shares_ahead,
)
from gpusched._views.report.plots import Figure, Results, axis, figure, label

_FEWEST_TRIALS, _ENOUGH_TRIALS = 5, 50
_COMPLETE_PER_PRUNED = 4  # with more complete trials than this, the pruned ones add little
_MOST_ASSESSED = 10_000  # trials times parameters times objectives: Optuna's time grows with it
_MOST_BARS, _MOST_PLOTS, _MOST_DOTS = 30, 60, 30_000


def parameter_figures(results: Results, objectives: range, left_out: list[str]) -> Iterator[Figure]:
    run, trials = results.run, [*results.trials, *results.pruned]
    names = dict.fromkeys(name for trial in trials for name in trial.params)
    every = (parameter_of(name, trials, run.space.get(name)) for name in names)
    varied = [parameter for parameter in every if len(set(parameter.numbers.values())) > 1]
    if not varied:
        return
    if not run.space:
        left_out.append("This run recorded no ranges, so no best value is noted as at an edge.")
    count = min(len(varied), _MOST_PLOTS // len(objectives))
    if count < len(varied):
        left_out.append(f"The {count} most important of {len(varied)} parameters have a plot.")
    most_dots = _MOST_DOTS // (count * len(objectives))
    if most_dots < len(trials):
        left_out.append(
            f"The plots of parameters have {most_dots:,} of {len(trials):,} trials: "
            "the best, and an even sample of the others."
        )
    most_assessed = max(200, _MOST_ASSESSED // (len(varied) * len(objectives)))
    assessed = _trials_to_assess(results)
    if most_assessed < len(assessed):
        left_out.append(f"The importances are from an even sample of {most_assessed:,} trials.")
    for index in objectives:
        shares, note = _assess(results, evenly(assessed, most_assessed), varied, index)
        title = "Which parameters mattered" + plots.of_objective(run, index)
        yield _bars(shares, title) | {"note": note, "says_why": True}
        shown, notes = _sample(results, index, most_dots), edge_notes(run, index, results.winner)
        legend = _legend(results, index)
        for parameter in sorted(varied, key=lambda p: -shares.get(p.name, 0))[:count]:
            made = _value_against(results, shown, parameter, index)
            yield made | {"edge": notes.get(parameter.name), "groupNote": legend}


def _legend(results: Results, index: int) -> str:
    marks = ["A star marks the confirmed best."] * bool(results.winner)
    if results.leaders != [results.winner]:
        marks.append(f"A diamond marks the {'front' if results.front else 'best value'}.")
    if results.pruned:
        marks.append("A blue cross is a pruned trial, at its last value or else at the edge.")
    return " ".join([*marks, scales.note_on(plots.value_axis(results, index))]).strip()


def _sample(results: Results, index: int, most: int) -> Sequence[TrialSummary]:
    leading = [*filter(None, [results.winner]), *results.ranked(index)[: most // 10]]
    best = {trial.number: trial for trial in leading}
    others = [trial for trial in [*results.trials, *results.pruned] if trial.number not in best]
    return [*best.values(), *evenly(others, most - len(best))]


def _trials_to_assess(results: Results) -> list[TrialSummary]:
    """Picks the trials for the importances. Pruned ones count where there are many."""
    pruned = list(filter(has_partial_result, results.pruned))
    is_needed = len(results.trials) < max(_FEWEST_TRIALS, _COMPLETE_PER_PRUNED * len(pruned))
    return [*results.trials, *pruned] if is_needed else results.trials


def _losses(
    results: Results, trials: Sequence[TrialSummary], index: int
) -> tuple[dict[int, float], str]:
    """Gives each trial the loss that the importances explain, and names that quantity."""
    if all(trial.state == "COMPLETE" for trial in trials):
        pairs = zip(trials, plots.column(trials, index), strict=True)
        values = {trial.number: value for trial, value in pairs if math.isfinite(value)}
        sign = sign_of(results.run.directions[index])
        if scales.needs_log_scale(list(values.values())):
            return {n: sign * math.log(value) for n, value in values.items()}, "value's logarithm"
        if not scales.outliers(list(values.values())):
            return {n: sign * value for n, value in values.items()}, "value"
    return shares_ahead(results, trials, index), "trials' ranks"


def _assess(
    results: Results, trials: Sequence[TrialSummary], parameters: Sequence[Parameter], index: int
) -> tuple[dict[str, float], str]:
    """Computes each parameter's importance, and words the note that goes with them."""
    losses, what = _losses(results, trials, index)
    pruned = sum(trial.state == "PRUNED" and trial.number in losses for trial in trials)
    basis = counted(len(losses) - pruned, "complete trial") + f" and {pruned} pruned" * bool(pruned)
    if len(losses) < _FEWEST_TRIALS:
        return {}, f"That cannot be told from {basis}: it takes {_FEWEST_TRIALS}."
    if not (shares := importances(parameters, losses)):
        note = f"That cannot be told from {basis}: none stands out."
    elif has_fanova():
        note = (
            f"Optuna's importances (fANOVA) from {basis}: how much of the variation in the {what} "
            "each parameter explains."
        )
    else:
        note = (
            f"Optuna's importances (PED-ANOVA) from {basis}. This method can overlook a parameter "
            "on which the sampler has settled. For a better one: pip install scikit-learn."
        )
    if shares and pruned:
        note += " A pruned trial is ranked against another at the last step that both reached."
    note += " With so few trials they are rough." * (bool(shares) and len(losses) < _ENOUGH_TRIALS)
    note += f" The {_MOST_BARS} largest are shown." * (len(shares) > _MOST_BARS)
    lacked = [p.name for p in parameters if p.name not in shares and losses.keys() - p.numbers]
    if lacked:
        note += f" Not assessed, since some trials lack them: {shorten(', '.join(lacked), 500)}."
    return shares, note


def _bars(shares: dict[str, float], title: str) -> Figure:
    names = list(shares)[:_MOST_BARS]
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [shares[name] for name in names],
        "y": list(range(len(names))),
        "text": [f"{shares[name]:.0%}" for name in names],
        "textposition": "outside",
        "cliponaxis": False,
        "hoverinfo": "skip",
        "marker": {"color": plots.BLUE},
    }
    return figure(
        title,
        [bars],
        axis("importance", tickformat=".0%", range=[0, 1.08 * max(shares.values(), default=1)]),
        _named_ticks(names, 40) | {"range": [len(names) - 0.5, -0.5], "showgrid": False},
        height=90 + 26 * len(names),
        showlegend=False,
    )


def _named_ticks(names: Sequence[str], limit: int) -> Figure:
    ticks = evenly(range(len(names)), 40)
    return {"tickvals": list(ticks), "ticktext": [label(names[n], limit) for n in ticks]}


def _value_against(
    results: Results, trials: Sequence[TrialSummary], parameter: Parameter, index: int
) -> Figure:
    run, span, numbers = results.run, parameter.range, parameter.numbers
    having = [trial for trial in trials if trial.number in numbers]
    if span.low is None or span.high is None:
        x_axis = _named_ticks([show_value(choice) for choice in span.choices], 20)
        low, high, margin = 0.0, len(span.choices) - 1.0, 0.5
    else:
        x_axis = scales.log_scale(span.low, span.high) if span.log else scales.LINEAR
        low, high = map(math.log10 if span.log else float, (span.low, span.high))
        margin = 0.04 * (high - low)
    made = figure(
        parameter.name,
        plots.dots(results, having, [numbers[trial.number] for trial in having], index),
        x_axis | {"range": [low - margin, high + margin]},
        plots.value_axis(results, index),
        height=250,
        showlegend=False,
        margin={"t": 24, "b": 30},
    )
    return made | {"group": "The value against each parameter" + plots.of_objective(run, index)}
