"""What opens for a trial: its attempts, curves, traceback and output, within a size.

Where not all fits, long items are cut, but not those of the best trials and the first failures.
"""

import itertools
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from typing import Any

from gpusched._model.text import printable, shorten
from gpusched._model.units import show_duration, show_size
from gpusched._record.error_log import details_by_attempt, end_of
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import AttemptSummary, TrialSummary
from gpusched._views.lines import evenly, show_slot, site_line
from gpusched._views.logs import without_styles
from gpusched._views.report import plots
from gpusched._views.report.figures import MOST_METRICS
from gpusched._views.report.table import as_script
from gpusched._views.timeline import Series, Timeline

_NOTABLE = 20  # of the best, of the front, and of the first to fail in each way
_OUTPUT_LINES, _OUTPUT_READ = 40, 2**14
_SAMPLE = 500  # trials, from which the size of all is estimated


@dataclass(frozen=True)
class _Limits:
    attempts: int = 20
    points: int = 200  # of each curve
    traceback: int = 8000  # characters, of its frames and of its message
    output: int = 4000


_FULL = _Limits()


@dataclass
class _Record:
    trial: TrialSummary
    curves: dict[str, Series]  # the reported values under ""
    is_notable: bool
    traceback: tuple[str, ...] = ()  # its frames, which many trials share, and then its message
    failed_attempt: int = 0
    output: str = ""
    has_more_output: bool = False
    unreadable: list[str] = field(default_factory=list)


def details_of(
    timeline: Timeline, results: plots.Results, folder: RunFolder, room: int, left_out: list[str]
) -> bytes:
    """The trials' details as JSON, cut to `room` bytes if possible. Cuts go in `left_out`."""
    run, notable = timeline.run, _notable(results)
    records = [_read(t, timeline, folder, t.number in notable) for t in run.trials.values()]
    limits = _FULL
    for step in sorted({len(records) // _SAMPLE + 1, 1}, reverse=True):  # a sample is quicker
        while (size := step * len(data := as_script(_data(records[::step], run, limits)))) > room:
            if not limits.output:
                break
            share = min(0.7, room / size)
            attempts, *others = (int(share * most) for most in astuple(limits))
            limits = _Limits(max(1, attempts), *others)
    if limits != _FULL:
        left_out.append(
            f"To keep this file small, a trial shows at most its last {limits.attempts} attempts, "
            f"{limits.points} points of each curve, {limits.traceback:,} characters of its "
            f"traceback and the last {limits.output:,} characters of its output. The best trials "
            "and the first to fail in each way show more; `gpusched logs` has the rest."
        )
    return data


def _notable(results: plots.Results) -> set[int]:
    best = results.ranked()[:_NOTABLE]
    failed = [group[0] for group in results.run.failure_groups()[:_NOTABLE]]
    return {trial.number for trial in [*best, *evenly(results.front, _NOTABLE), *failed]}


def _read(trial: TrialSummary, timeline: Timeline, folder: RunFolder, is_notable: bool) -> _Record:
    number = trial.number
    series = [("", timeline.reports), *itertools.islice(timeline.metrics.items(), MOST_METRICS)]
    curves = {name: by_trial[number] for name, by_trial in series if number in by_trial}
    record = _Record(trial, curves, is_notable)
    try:
        text, is_cut = end_of(folder.output(number), _OUTPUT_READ)
        lines = text.removesuffix("\n").rsplit("\n", _OUTPUT_LINES)
        kept = lines[-_OUTPUT_LINES:]
        if "\r" in text:  # of a progress bar, its last state
            kept = [line.rstrip("\r").rpartition("\r")[2] for line in kept]
        record.output = without_styles("\n".join(kept))
        record.has_more_output = is_cut or len(lines) > _OUTPUT_LINES
    except OSError as error:
        record.unreadable.append(f"Its output cannot be read: {error.strerror}.")
    if any(
        a.outcome and a.outcome.cause and not (a.resized or a.discarded) for a in trial.attempts
    ):
        with suppress(OSError):  # without the log, the trial still has its message
            for record.failed_attempt, text in details_by_attempt(folder.error(number)).items():
                last_frame = max(0, text.rfind('\n  File "'))
                record.traceback = (text[:last_frame], text[last_frame:]) if text else ()
    return record


def _data(records: list[_Record], run: RunSummary, limits: _Limits) -> dict[str, Any]:
    texts: dict[str, int] = {}  # each once
    trials = {}
    for record in records:
        trial, most = record.trial, _FULL if record.is_notable else limits
        output = record.output[max(0, len(record.output) - most.output) :]
        parts = [shorten(part, max(2, most.traceback)) for part in record.traceback]
        attempts = list(enumerate(trial.attempts))[-most.attempts :]
        curves = record.curves if most.points else {}
        site = trial.site
        details = {
            "attempts": [_attempt(run, trial, *numbered) for numbered in attempts],
            "curves": [(printable(n), *plots.thinned(c, most.points)) for n, c in curves.items()],
            "thinned": any(len(curve.x) > most.points for curve in record.curves.values()),
            "traceback": [texts.setdefault(printable(part), len(texts)) for part in parts],
            "failedAttempt": record.failed_attempt,
            "site": site and texts.setdefault(printable(site_line(run, trial)), len(texts)),
            "advice": trial.outcome
            and trial.outcome.advice
            and texts.setdefault(trial.outcome.advice, len(texts)),
            "output": printable(output),
            "outputIsCut": record.has_more_output or len(output) < len(record.output),
            "unreadable": record.unreadable,
            "replaces": trial.replaces,
            "replacedBy": trial.replaced_by,
        }
        trials[trial.number] = {k: v for k, v in details.items() if v or type(v) is int}
    return {"trials": trials, "texts": list(texts)}


def _attempt(run: RunSummary, trial: TrialSummary, index: int, one: AttemptSummary) -> list[Any]:
    outcome, usage = one.outcome, one.usage
    if outcome is None:
        is_last = index == len(trial.attempts) - 1
        end = "running" if is_last and not trial.finished else "interrupted"
    elif one.discarded:
        end = f"discarded: {shorten(outcome.message, 120)}"
    elif outcome.cause:
        end = f"[{outcome.cause}] {shorten(outcome.message, 120)}"
    else:
        end = outcome.state.lower()
    peaks = [(usage.peak_gpu_memory, "GPU"), (usage.peak_rss, "RAM")] if usage else []
    return [
        index,
        printable(run.where(one.gpus) if one.gpus else show_slot(trial.node, one.slot)),
        round(one.started),
        show_duration(one.seconds) if one.ended else "",
        ", ".join(f"{show_size(size)} {kind}" for size, kind in peaks if size),
        printable(end),
    ]
