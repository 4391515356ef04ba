"""The closing line of a run without `--early-stop`: what the option would have done."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import isclose

from gpusched._features.early_stop.decision import has_several_fits
from gpusched._features.early_stop.direction import find_direction
from gpusched._features.early_stop.history import History, points_of
from gpusched._features.early_stop.rule import Curve, judge, next_count
from gpusched._model import events as ev
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary

_MOST_TRIALS = 200  # the replay's time grows with their square
_LEAST_SAVING = 0.1

Point = tuple[int, int, float]  # trial, step, value


@dataclass(frozen=True)
class Replay:
    saved: int  # values
    stopped_at: dict[int, int]  # the step, by trial


def replay(points: Sequence[Point], complete: set[int], sign: int = 1) -> Replay:
    """The rule over the values as they came. A stopped trial's later ones drop out."""
    last = {number: place for place, (number, _, _) in enumerate(points)}
    curves: dict[int, Curve] = {}
    counts, stopped_at, saved = dict.fromkeys(last, 0), dict[int, int](), 0
    for place, (number, step, value) in enumerate(points):
        if number in stopped_at:
            saved += 1
            continue
        curve, count = curves.setdefault(number, Curve(number)), counts[number] + 1
        counts[number] = count
        step = max(step, curve.steps[-1] + 1) if curve.steps else step
        if place == last[number]:
            curve.add(count, step, sign * value)
            curve.is_complete, curve.is_stopped = number in complete, number not in complete
        elif not curve.counts or count >= next_count(curve.counts[-1]):
            curve.add(count, step, sign * value)
            if judge(curve, [other for other in curves.values() if other is not curve]):
                curve.is_stopped, stopped_at[number] = True, step
    return Replay(saved, stopped_at)


def savings_line(run: RunSummary, events: Iterable[ev.Event]) -> str | None:
    """By the reported values, or else by the logged metric whose value the best trial returned."""
    if not (best := run.own_best) or not best.values:
        return None
    finished = [t for t in run.trials.values() if t.state in ("COMPLETE", "PRUNED") and t.attempts]
    trials = {trial.number: trial for trial in (best, *finished[:_MOST_TRIALS])}
    alike = (name for name, last in (best.metrics or {}).items() if isclose(last, best.values[0]))
    name = "report" if best.step is not None else next(alike, "")
    points = list(_recorded(events, trials, name))
    with_curve = {number for number, _, _ in points}
    if not 2 <= len(with_curve) < len(points):
        return None
    histories = _histories(points, trials)
    sign = find_direction(histories, -1 if run.directions == ("maximize",) else 1, None)
    if not sign or has_several_fits(histories, sign):
        return None
    result = replay(points, {t.number for t in finished if t.state == "COMPLETE"}, sign)
    if result.saved < _LEAST_SAVING * len(points):
        return None
    step = result.stopped_at.get(best.number)
    fate = "have survived" if step is None else f"not have survived step {step}"
    among = f", in {len(with_curve)} of the trials" * (len(with_curve) < len(finished))
    return (
        f"--early-stop {shlex.quote(name)} would have saved {result.saved / len(points):.0%} of "
        f"the steps ({result.saved:,} of {len(points):,}{among}), and the best trial would {fate}."
    )


def _recorded(
    events: Iterable[ev.Event], trials: dict[int, TrialSummary], name: str
) -> Iterator[Point]:
    attempts = {number: len(trial.attempts) - 1 for number, trial in trials.items()}
    for event in events:
        if isinstance(event, ev.Reported) and name == "report":
            value = event.value
        elif isinstance(event, ev.Logged) and name != "report" and name in event.metrics:
            value = event.metrics[name]
        else:
            continue
        if attempts.get(event.number) == event.attempt:
            yield event.number, event.step, value


def _histories(points: Sequence[Point], trials: dict[int, TrialSummary]) -> list[History]:
    values: dict[int, list[tuple[int, float]]] = {}
    for number, step, value in points:
        values.setdefault(number, []).append((step, value))
    results = {n: t.values[0] for n, t in trials.items() if t.state == "COMPLETE" and t.values}
    return [History(n, points_of(own), results.get(n)) for n, own in values.items()]
