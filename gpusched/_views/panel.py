"""What the live displays say, in words that the terminal and the notebook each lay out."""

from collections import Counter
from dataclasses import dataclass

from gpusched._model.devices import Gpu
from gpusched._model.text import printable
from gpusched._model.units import show_duration
from gpusched._record.ranking import best_first
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views.feed import LiveSummary, Progress
from gpusched._views.lines import bracketed, job_of, limit_name, show_slot, show_values
from gpusched._views.wording import reworded

_SILENCE_SECONDS = 60.0


@dataclass(frozen=True)
class Running:
    number: int
    step: str
    value: str
    age: str


@dataclass(frozen=True)
class Row:
    label: str
    memory: str  # empty where there is no reading to show, as is utilisation
    utilization: str
    trials: list[Running]
    why_idle: str  # or, while it has trials, why it gets no more


@dataclass(frozen=True)
class Panel:
    share: float | None
    count: str
    times: str
    tally: str
    condition: str  # empty if the run is simply going on
    rows: list[Row]
    best: list[str]
    failures: list[str]  # the latest first


def _single_line(text: str) -> str:
    return printable(" ".join(text[:2000].split()))


def make_panel(summary: LiveSummary, now: float, earlier: Counter[str] | None = None) -> Panel:
    """Describes the run. `earlier` counts, by state, the trials that the tally leaves out."""
    run, progress = summary.run, summary.progress(now)
    counts = summary.totals - (earlier or Counter())
    budget = "" if progress.budget is None else f"/{progress.budget}"
    times = f"{_rounded(progress.elapsed)} elapsed"
    if progress.left is not None:
        times += f", about {_rounded(max(1.0, progress.left))} left"
    tally = f"{counts['COMPLETE']} complete, {counts['PRUNED']} pruned, {counts['FAIL']} failed"
    reason = _common_reason(summary, progress)
    return Panel(
        progress.share,
        f"{progress.done}{budget} trials" + " in this call" * (len(run.calls) > 1),
        times,
        f"{tally}, {len(run.active)} running",
        _condition(summary, now),
        _gpu_rows(run, reason, now) or _slot_rows(run, reason, now),
        _best(summary),
        [_single_line(f"#{t.number} [{t.cause}] {t.message}") for t in reversed(summary.failures)],
    )


def _rounded(seconds: float) -> str:
    return show_duration(round(max(0.0, seconds)))


def _condition(summary: LiveSummary, now: float) -> str:
    run, call = summary.run, summary.run.calls[-1]
    if call.ended:
        return "finished early" if call.finished_early else call.ended.reason
    if call.started.gpus and now - run.last_time > _SILENCE_SECONDS:  # GPUs are sampled all along
        return f"no news for {_rounded(now - run.last_time)}"
    if summary.stopping:
        return "stopping"
    if call.draining:
        return "finishing"
    return "paused" if call.paused else ""


def _common_reason(summary: LiveSummary, progress: Progress) -> str:
    """Says why a GPU or slot is idle, for those that have no reason of their own."""
    run = summary.run
    call, timeout = run.calls[-1], run.calls[-1].started.timeout
    all_started = progress.budget is not None and progress.done + len(run.active) >= progress.budget
    reasons = [
        (call.ended, "the run has ended"),
        (summary.stopping, "the run is stopping"),
        (call.draining, "the run is finishing"),
        (call.paused, "the run is paused"),
        (call.stopped, "the study was stopped"),
        (all_started, "every trial of the budget has started"),
        (timeout is not None and progress.elapsed >= timeout, "the run's time is up"),
        ("storage" in run.waiting, f"storage: {run.waiting.get('storage')}"),
        (call.is_serial, "trials share a variable or a file, so they run one at a time"),
        (
            call.started.limited_by
            and len(run.active) >= call.started.at_once
            and not call.steering,
            f"limited by {limit_name(call.started, run)}",
        ),
    ]
    return next((why for holds, why in reasons if holds), "waiting for the study's next trial")


def _gpu_rows(run: RunSummary, reason: str, now: float) -> list[Row]:
    own = [gpu for uuid, gpu in run.gpus.items() if uuid in run.pool or uuid in run.withdrawn]
    rows = []
    for gpu in sorted(own, key=lambda gpu: (gpu.host, gpu.index, gpu.instance or 0)):
        trials = [_running(trial, now) for trial in run.trials_on(gpu.uuid)]
        why = run.withdrawn.get(gpu.uuid) or ("" if trials else run.waiting.get(gpu.label, reason))
        load = "?%" if gpu.utilization is None else f"{gpu.utilization}%"
        rows.append(Row(gpu.label, _memory(gpu), load, trials, _single_line(reworded(why))))
    return rows


def _memory(gpu: Gpu) -> str:
    if gpu.total_memory is None or gpu.free_memory is None:
        return "? GiB"
    return f"{(gpu.total_memory - gpu.free_memory) / 2**30:.1f}/{gpu.total_memory / 2**30:.0f} GiB"


def _slot_rows(run: RunSummary, reason: str, now: float) -> list[Row]:
    held = {(trial.node, trial.attempts[-1].slot): trial for trial in run.active.values()}
    rows = []
    for start in run.current_starts():
        for slot in range(start.slots):
            trial, label = held.get((start.node, slot)), show_slot(start.node, slot)
            trials = [_running(trial, now)] if trial else []
            rows.append(Row(label, "", "", trials, "" if trial else _single_line(reason)))
    return rows


def _running(trial: TrialSummary, now: float) -> Running:
    return Running(
        trial.number,
        "" if trial.step is None else str(trial.step),
        "" if trial.latest_value is None else f"{trial.latest_value:.4g}",
        _rounded(now - trial.resize_chain[0].started),
    )


def _best(summary: LiveSummary) -> list[str]:
    run, shown = summary.run, []
    for index, own in enumerate(improvements[-1:] for improvements in summary.improvements):
        if not (candidates := [*run.best_elsewhere(), *own]):
            continue
        best = best_first(candidates, run.directions[index], index)[0]
        text = f"in {run.objective_name(index)}: " if len(summary.improvements) > 1 else ""
        text += f"#{best.number} {show_values(best.values)}"
        if own and best is not own[0]:  # before the parameters, which a narrow screen cuts off
            text += f" [this run's: #{own[0].number} {show_values(own[0].values)}]"
        if not job_of(best, run):
            shown.append(_single_line(text + bracketed(best.params)))
    return shown
