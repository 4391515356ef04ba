"""The closing line of a run without `--early-stop`: what the option would have done."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import isclose
from typing import TYPE_CHECKING

from gpusched._features.early_stop.rule import Curve, judge, next_count
from gpusched._model import events as ev
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary

if TYPE_CHECKING:
    from gpusched._metrics.reading import NamedMetric

_MOST_TRIALS = 200  # the replay's time grows with their square
_LEAST_OUTPUT, _MOST_OUTPUT = 2**16, 2**22  # read from the trials' logs, in all
_OUTPUT_PER_SECOND = 2**11  # of the run, so that reading does not make it noticeably longer
_MOST_NAMES = 12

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


def savings_line(run: RunSummary, events: Iterable[ev.Event], folder: RunFolder) -> str | None:
    """By the reported values, or else by the metric whose value the best trial has returned."""
    if not (best := run.own_best) or not best.values:
        return None
    finished = [t for t in run.trials.values() if t.state in ("COMPLETE", "PRUNED") and t.attempts]
    trials = {trial.number: trial for trial in (best, *finished[:_MOST_TRIALS])}
    alike = (name for name, last in (best.metrics or {}).items() if isclose(last, best.values[0]))
    if name := "report" if best.step is not None else next(alike, ""):
        points = list(_recorded(events, trials, name))
    else:
        room = min(_LEAST_OUTPUT + _OUTPUT_PER_SECOND * run.calls[-1].elapsed, _MOST_OUTPUT)
        name, points = _printed(list(trials.values()), best.values[0], folder, room)
    with_curve = {number for number, _, _ in points}
    if not 2 <= len(with_curve) < len(points):
        return None
    complete = {trial.number for trial in finished if trial.state == "COMPLETE"}
    result = replay(points, complete, -1 if run.directions == ("maximize",) else 1)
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


def _printed(
    trials: list[TrialSummary], result: float, folder: RunFolder, room: float
) -> tuple[str, list[Point]]:
    """The best trial comes first. A log has no times, so its values are spread evenly."""
    outputs = []
    for trial in trials:
        if (room := room - (path := folder.output(trial.number)).stat().st_size) < 0:
            break
        outputs.append(path.read_bytes())
        if outputs[0].count(b".") < 2:  # most often it has printed nothing
            break
    if len(outputs) < 2 or not (metric := _returned_metric(outputs[0], result)):
        return "", []
    timed = []
    for trial, output in zip(trials, outputs, strict=False):
        values, attempt = _values(metric, output), trial.attempts[-1]
        for step, value in enumerate(values if len(trial.attempts) == 1 else ()):
            time = attempt.started + attempt.seconds * (step + 1) / len(values)
            timed.append((time, (trial.number, step, value)))
    has_best = any(point[0] == trials[0].number for _, point in timed)
    return metric.name, [point for _, point in sorted(timed)] if has_best else []


def _returned_metric(output: bytes, result: float) -> "NamedMetric | None":
    from gpusched._metrics.logged_metric import is_rounding_of
    from gpusched._metrics.reading import NamedMetric
    from gpusched._metrics.scanning import Sample

    (sample := Sample()).add(output)
    for metric in map(NamedMetric, list(dict.fromkeys(sample.names()))[:_MOST_NAMES]):
        values = _values(metric, output)
        ends = (values[-1], min(values), max(values)) if len(set(values)) > 1 else ()
        if any(is_rounding_of(value, result) for value in ends):
            return metric
    return None


def _values(metric: "NamedMetric", output: bytes) -> list[float]:
    """Those in the plainest form."""
    from gpusched._metrics.scanning import Scanner, without_escapes

    scanner = Scanner(metric)
    readings = [finding.reading for finding in scanner.scan(without_escapes(output) + b"\n")]
    form = scanner.result.reading.form if scanner.result else None
    return [r.printed.value for r in readings if r.form == form and r.printed.value is not None]
