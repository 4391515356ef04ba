"""The closing line of a run without `--early-stop`: what the option would have done."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import isclose

from gpusched._features.early_stop.decision import decide, has_several_fits
from gpusched._features.early_stop.direction import find_direction
from gpusched._features.early_stop.fits import FitDetector, Fits
from gpusched._features.early_stop.history import History, Point
from gpusched._features.early_stop.rule import next_count
from gpusched._model import events as ev
from gpusched._record.summary import RunSummary

_MOST_TRIALS = 200  # the replay's time grows with their square
_LEAST_SAVING = 0.1

Recorded = tuple[int, int, float]  # trial, step, value


def replay(
    values: Sequence[Recorded], results: Mapping[int, float], objective: int, name: str | None
) -> dict[int, History]:
    """Applies the rule to the values as they came. A stopped trial's later ones drop out."""
    totals, counts = Counter(number for number, _, _ in values), Counter[int]()
    trials: dict[int, History] = {}
    detectors: dict[int, FitDetector] = {}
    for number, step, value in values:
        if number not in trials:
            trials[number], detectors[number] = History(number), FitDetector()
        own, place = trials[number], counts[number] + 1
        counts[number] = place
        detectors[number].add(value, step)
        if detectors[number].fits == Fits.SEVERAL:
            return {}
        is_due = not own.points or place >= next_count(own.points[-1].place)
        if own.is_stopped or not (is_due or place == totals[number]):
            continue
        own.add(Point(place, max(step, own.points[-1].step + 1) if own.points else step, value))
        if place == totals[number]:
            own.set_state(results[number], False)
        else:
            rivals = [other for other in trials.values() if other is not own]
            sign = find_direction([own, *rivals], objective, name)
            own.set_state(None, decide(own, rivals, sign) is not None)
    return {} if has_several_fits(list(trials.values())) else trials


def savings_line(run: RunSummary, events: Iterable[ev.Event]) -> str | None:
    """By the reported values, or else by the logged metric whose value the best trial returned."""
    if not (best := run.own_best) or not best.values or len(best.values) > 1:
        return None
    complete = [t for t in run.trials.values() if t.state == "COMPLETE" and t.attempts]
    used = (best, *complete[:_MOST_TRIALS])
    alike = (name for name, last in (best.metrics or {}).items() if isclose(last, best.values[0]))
    name = None if best.step is not None else next(alike, "")
    values = list(_recorded(events, {t.number: len(t.attempts) - 1 for t in used}, name))
    results = {trial.number: trial.values[0] for trial in used if trial.values}
    trials = replay(values, results, -1 if run.directions == ("maximize",) else 1, name)
    saved = len(values) - sum(trial.points[-1].place for trial in trials.values())
    if best.number not in trials or saved < _LEAST_SAVING * len(values):
        return None
    own = trials[best.number]
    fate = f"not have survived step {own.points[-1].step}" if own.is_stopped else "have survived"
    among = f", in {len(trials)} of the trials" * (len(trials) < len(complete))
    return (
        f"--early-stop {shlex.quote(name or 'report')} would have saved {saved / len(values):.0%} "
        f"of the steps ({saved:,} of {len(values):,}{among}), and the best trial would {fate}."
    )


def _recorded(
    events: Iterable[ev.Event], attempts: Mapping[int, int], name: str | None
) -> Iterator[Recorded]:
    for event in events:
        if isinstance(event, ev.Reported) and name is None:
            value = event.value
        elif isinstance(event, ev.Logged) and name and name in event.metrics:
            value = event.metrics[name]
        else:
            continue
        if attempts.get(event.number) == event.attempt:
            yield event.number, event.step, value
