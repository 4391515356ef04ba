"""A run as plain lines of text."""

import linecache
import os
import re
import shlex
import time
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from gpusched._model import events as ev
from gpusched._model.devices import Gpu
from gpusched._model.text import shorten
from gpusched._model.units import counted, show_duration, show_size
from gpusched._record.folder import RunFolder
from gpusched._record.summary import CallSummary, RunSummary
from gpusched._record.trial_summary import TrialSummary, message_pattern
from gpusched._views.wording import reworded, with_cell_names

T = TypeVar("T")

_MOST_GROUPS = 10
_MOST_WARNINGS = 20
MOST_ALIKE = 3
_MOST_FILES = 10
_MOST_OTHER_MESSAGES = 3
_MADE_UP_NAME = re.compile(r"no-name-[0-9a-f-]{36}")  # Optuna's, for a study without a name

STATE_WORDS = {
    "queued": "is queued",
    "starting": "is starting",
    "running": "is running",
    "finished": "has finished",
    "failed": "has failed",
    "unable": "cannot work",
    "interrupted": "was interrupted",
    "killed": "was killed",
    "cancelled": "was cancelled",
    "unknown": "has not been heard of",
}


def show_path(path: Path) -> str:
    """Makes a path relative if it lies below the working folder."""
    try:
        return str(path.relative_to(os.getcwd()))
    except (ValueError, OSError):
        return str(path)


def quoted_path(folder: RunFolder) -> str:
    return shlex.quote(show_path(folder.path))


def show_slot(node: str, slot: int) -> str:
    return f"{node} CPU {slot}".lstrip()


def show_value(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else shorten(str(value), 80)


def show_values(values: tuple[float, ...] | None) -> str:
    return ", ".join(map(show_value, values or ()))


def show_params(params: dict[str, Any]) -> str:
    shown = ", ".join(f"{name}={show_value(value)}" for name, value in params.items())
    return shown.replace("\n", "\\n")


def bracketed(params: dict[str, Any]) -> str:
    return f" ({show_params(params)})" if params else ""


def study_label(run: RunSummary) -> str:
    """Gives the study's name, or the run's if Optuna has made one up."""
    name = run.calls[-1].started.study_name if run.calls else ""
    if name and not _MADE_UP_NAME.fullmatch(name):
        return name
    return run.header.name if run.header else "study"


def state_words(run: RunSummary, state: str) -> str:
    """Gives the run's state, in words that follow "The run"."""
    call = run.calls[-1] if run.calls and state == "running" else None
    if call and not call.ended and (call.draining or call.paused):
        return "is finishing" if call.draining else "is paused"
    if state == "interrupted" and run.calls and run.calls[-1].finished_early:
        return "was finished early"
    return STATE_WORDS.get(state, state)


def state_name(run: RunSummary, state: str) -> str:
    return re.sub("^(is|was|has) ", "", state_words(run, state))


def elapsed(run: RunSummary, live: bool) -> float:
    """Adds up the run's working time, for a live run until now."""
    goes_on = live and run.calls and not run.calls[-1].ended
    since = max(0.0, time.time() - run.last_time) if goes_on else 0.0
    return sum(call.elapsed for call in run.calls) + since


def show_devices(start: ev.RunStarted) -> str:
    return counted(len(start.gpus), "GPU") if start.gpus else counted(start.slots, "CPU slot")


def waits(reasons: dict[str, str]) -> list[str]:
    return [f"Waiting for {what}: {reworded(why)}" for what, why in reasons.items()]


def steering_line(steering: ev.Steered) -> str:
    doing = "is finishing" if steering.draining else "is paused" if steering.paused else "goes on"
    budget = (
        f"; its budget is {counted(n, 'trial')}" if (n := steering.n_trials) is not None else ""
    )
    return f"By its owner's order the run {doing}{budget}."


def opening(start: ev.RunStarted, run: RunSummary, folder: RunFolder) -> list[str]:
    is_search = not (run.is_queue or run.is_confirmation)
    unit = "trial" if is_search else "job" if run.is_queue else "repeat"
    budget = [
        start.n_trials is not None and counted(start.n_trials, unit),
        start.total_trials is not None and f"{counted(start.total_trials, 'trial')} in the study",
        start.timeout is not None and f"for {show_duration(start.timeout)}",
    ]
    until = ", ".join(part for part in budget if part) or "until stopped"
    at_once = f"{start.at_once} at once"
    if start.limited_by and (is_search or start.limited_by != "--trials"):
        at_once += f" (limited by {limit_name(start, run)})"
    study = "a study" if _MADE_UP_NAME.fullmatch(start.study_name) else f"study {start.study_name}"
    what = f"{study}, to {' and '.join(start.directions)}: " * is_search
    return [
        f"gpusched: {'resuming ' * start.resumed}{what}{until}, "
        f"{at_once}, on {show_devices(start)}{_methods(start) * is_search}",
        *(f"  {model}" for model in gpu_models(start.gpus)),
        f"  Run folder: {show_path(folder.path)} (start method: {start.start_method})",
    ]


def heading(run: RunSummary, folder: RunFolder) -> list[str]:
    """Gives the latest call's opening for `status`, which resumes nothing."""
    return opening(replace(run.calls[-1].started, resumed=False), run, folder) if run.calls else []


def limit_name(start: ev.RunStarted, run: RunSummary) -> str:
    """Names the setting that keeps slots empty, as the user spelled it."""
    flags = run.invocation.flags if run.invocation else {}
    if start.limited_by == "--trials" and "n_trials" not in flags:
        return f"n_trials={start.n_trials}"
    return reworded(start.limited_by or "")


def gpu_models(gpus: Sequence[Gpu]) -> list[str]:
    labels: dict[str, list[str]] = {}
    for gpu in gpus:
        model = f"{gpu.name or 'unknown model'}, memory {show_size(gpu.total_memory)}"
        labels.setdefault(model, []).append(gpu.label)
    return [f"{', '.join(alike)}: {model}" for model, alike in labels.items()]


def _methods(start: ev.RunStarted) -> str:
    if not start.sampler:
        return ""
    sampler = start.sampler + " (a grid)" * (start.sampler == "BruteForceSampler")
    pruner = "none" if start.pruner == "NopPruner" else start.pruner
    return f"; sampler {sampler}, pruner {pruner}"


def job_of(trial: TrialSummary, run: RunSummary) -> str | None:
    """Gives a trial's command if it is a job of a queue, whose values mean nothing."""
    for call in run.calls:  # Hydra's launcher lists its jobs, batch by batch
        if call.started.jobs and (job := call.started.jobs.get(trial.params.get("job", -1))):
            return job
    if not (run.invocation and run.invocation.command == "queue" and "job" in trial.params):
        return None
    number, in_file = int(trial.params["job"]), run.invocation.args
    job = run.added_jobs.get(number) or "".join(in_file[number - 1 : number]) or f"job {number}"
    return job.replace("\\\n", "")


def trial_line(trial: TrialSummary, run: RunSummary, folder: RunFolder) -> str:
    last = trial.attempts[-1] if trial.attempts else None
    where = f" on {run.place_of(trial)}" if trial.host or trial.gpus else ""
    if trial.cause == "interrupted":
        return f"Trial {trial.number} was interrupted{where}"
    if trial.cause:
        verb = "pruned" if trial.state == "PRUNED" else "failed"
        log = show_path(folder.error(trial.number))
        return f"Trial {trial.number} {verb}{where} [{trial.cause}]: {trial.message} ({log})"
    resize_chain = trial.resize_chain
    took = (
        f" in {show_duration(last.ended - resize_chain[0].started)}" if last and last.ended else ""
    )
    if len(resize_chain) > 1:
        took += f", at widths {', '.join(str(len(attempt.gpus)) for attempt in resize_chain)}"
    if trial.state == "PRUNED":
        what = "pruned" if trial.step is None else f"pruned at step {trial.step}"
        last_value = "" if trial.latest_value is None else f": {show_value(trial.latest_value)}"
        return f"Trial {trial.number} {what}{where}{took}{last_value}{bracketed(trial.params)}"
    if job := job_of(trial, run):
        return f"Trial {trial.number} finished{where}{took}: {show_value(job)}"
    best = ", this run's best so far" if trial is run.own_best else ""
    best = ", the best so far" if trial is run.best else best
    result = show_values(trial.values) + bracketed(trial.params)
    return f"Trial {trial.number} finished{where}{took}: {result}{best}"


def unfinished_line(trial: TrialSummary, run: RunSummary, live: bool) -> str:
    where = f" on {run.place_of(trial)}" if trial.attempts else ""
    live = live and trial.node in ("", *(start.node for start in run.current_starts()))
    latest = "" if trial.step is None else f", step {trial.step}: {show_value(trial.latest_value)}"
    what = f": {show_value(job)}" if (job := job_of(trial, run)) else bracketed(trial.params)
    return f"Trial {trial.number} {'running' if live else 'was running'}{where}{latest}{what}"


def state_line(run: RunSummary, state: str) -> str:
    return f"The run {state_words(run, state)}: {tally(run, state == 'running')}."


def tally(run: RunSummary, live: bool = True, since: int = 0) -> str:
    """Counts the trials by state, from the call with the number `since` on."""
    words = {"COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "failed"}
    words["RUNNING"] = "running" if live else "cut off"
    counts = Counter(
        "interrupted" if trial.cause == "interrupted" else words[trial.state]
        for trial in run.trials.values()
        if trial.replaced_by is None and trial.call >= since
    )
    order = [*words.values(), "interrupted"]
    return ", ".join(f"{counts[word]} {word}" for word in order if counts[word]) or "no trials"


def bests(run: RunSummary, label: str = "Best") -> list[str]:
    lines = []
    if (best := run.best) and not job_of(best, run):
        lines.append(f"{label}: {result(best, run)}")
        if (own := run.own_best) and own is not best:
            lines.append(f"This run's best: {result(own, run)}")
    complete = [trial for trial in run.trials.values() if trial.state == "COMPLETE"]
    if complete and not any(trial.feasible for trial in complete):
        lines.append("None of this run's complete trials meets the constraints.")
    return lines


def failure_groups(run: RunSummary, since: int) -> list[list[TrialSummary]]:
    """Groups the failures of the calls from number `since` on, the largest group first."""
    groups = ([trial for trial in group if trial.call >= since] for group in run.failure_groups())
    return sorted(filter(None, groups), key=len, reverse=True)


def failure_line(group: Sequence[TrialSummary], run: RunSummary) -> str:
    first = group[0]
    place = reworded(f"{run.name_of(site.file)}:{site.line}") if (site := first.site) else ""
    at = f" (at {place})" * (place not in first.message)
    return f"{counted(len(group), 'trial')} [{first.cause}]: {first.message}{at}"


def site_line(run: RunSummary, trial: TrialSummary) -> str:
    """Names and quotes the line at which a trial failed."""
    if not (site := trial.site):
        return ""
    source = site.source or shorten(linecache.getline(site.file, site.line).strip(), 200)
    place = with_cell_names(f"{run.name_of(site.file)}, line {site.line}")
    return f"{place}: {source}" if source else place


def other_messages(group: Sequence[TrialSummary]) -> list[str]:
    """Lists a group's messages that differ from its first: one line can have several bugs."""
    alike: dict[str, list[TrialSummary]] = {}
    for trial in group:
        alike.setdefault(message_pattern(trial.message), []).append(trial)
    _, *others = alike.values()
    shown = [
        f"Trial {first.number}{f' and {len(rest)} more' * bool(rest)}: {first.message}"
        for first, *rest in others[:_MOST_OTHER_MESSAGES]
    ]
    if unshown := others[_MOST_OTHER_MESSAGES:]:
        shown.append(f"and {counted(len(unshown), 'other message')}")
    return shown


def failures(run: RunSummary, folder: RunFolder, since: int = 0) -> list[str]:
    lines, groups = [], failure_groups(run, since)
    for group in groups[:_MOST_GROUPS]:
        first, outcome = group[0], group[0].outcome
        command = f"gpusched logs {first.number} {quoted_path(folder)}"
        lines.append(f"{failure_line(group, run)}; see {command}")
        lines += [f"  {reworded(outcome.advice)}"] if outcome and outcome.advice else []
        lines += [f"  {text}" for text in other_messages(group)]
    if rest := groups[_MOST_GROUPS:]:
        lines.append(
            f"{sum(map(len, rest))} more failed in other ways; `gpusched status --all` lists all."
        )
    return lines


def result(trial: TrialSummary, run: RunSummary) -> str:
    whose = "" if run.has_run(trial) else ", from outside this run"
    return f"trial {trial.number}, {show_values(trial.values)}{bracketed(trial.params)}{whose}"


def front_heading(run: RunSummary, front: Sequence[TrialSummary], is_cut: bool) -> str:
    own = sum(map(run.has_run, front))
    size = counted(len(front), "trial") + f" ({own} of this run)" * (own < len(front))
    return f"Pareto front: {size}{', among them' * is_cut}:"


def evenly(items: Sequence[T], most: int) -> Sequence[T]:
    """Takes an evenly spaced sample, with the last item and, unless `most` is 1, the first."""
    if len(items) <= most:
        return items
    last, gaps = len(items) - 1, max(1, most - 1)
    return [items[last - n * last // gaps] for n in reversed(range(most))]


def warnings(run: RunSummary, in_sight: Collection[str] = ()) -> list[str]:
    """Lists a few warnings of each kind, so that a frequent one cannot hide a rare one."""
    groups = [
        [text for text in map(reworded, group) if text not in in_sight]
        for group in run.warning_groups()
    ]
    count = sum(map(len, groups))
    shown = [text for group in groups for text in group[:MOST_ALIKE]][-_MOST_WARNINGS:]
    if rest := count - len(shown):
        shown.append(f"{rest} more; `gpusched status --json` lists all.")
    which = "warning" if count == len(run.warnings) else "earlier warning"
    return [f"{counted(count, which)}:", *(f"  {text}" for text in shown)] if shown else []


def launches(run: RunSummary) -> list[str]:
    shown = []
    commands = [launch.command for launch in run.launches[:1] + run.launches[-1:]]
    for label, command in zip(("Command", "Latest command"), dict.fromkeys(commands), strict=False):
        if command:
            shown.append(f"  {label}: {shorten(shlex.join(command), 1000)}")
    for commit, dirty in dict.fromkeys((x.commit, x.dirty) for x in run.launches if x.commit):
        shown.append(f"  Git commit: {commit}, {'dirty' if dirty else 'clean'}")
    return shown


def files(run: RunSummary) -> list[str]:
    shown = []
    changed_first = sorted(run.sources.items(), key=lambda item: len(item[1]) == 1)
    for path, _ in changed_first[:_MOST_FILES]:
        shown.append(f"  File {run.name_of(path)}: {shorten(versions(run, path), 200)}")
    if (rest := len(run.sources) - _MOST_FILES) > 0:
        shown.append(f"  {counted(rest, 'more file')}; `gpusched status --json` lists all.")
    return shown


def versions(run: RunSummary, path: str) -> str:
    """Lists a file's digests, and the trial from which each later one held."""
    first, *later = run.sources[path]
    return first.digest[:12] + "".join(
        f", {v.digest[:12]} from trial {v.from_trial}" for v in later
    )


def gpu_share(calls: Sequence[CallSummary]) -> float | None:
    """Computes the share of the run's GPU time in which the GPUs held a trial."""
    held = sum(call.gpu_seconds for call in calls)
    return sum(call.busy_gpu_seconds for call in calls) / held if held else None


def gpu_use(calls: Sequence[CallSummary]) -> list[str]:
    share = gpu_share(calls)
    return [] if share is None else [f"The GPUs were in use {share:.0%} of the time."]


def next_steps(run: RunSummary, folder: RunFolder) -> list[str]:
    path = quoted_path(folder)
    others = ""
    if run.best and not run.is_queue:  # confirm and retrain need a program to run again
        others = " (or best, confirm, retrain)" if run.invocation else " (or best)"
    steps = [f"Next: gpusched report {path}{others}"] if run.trials else []
    if folder.path.joinpath("tensorboard").is_dir():
        steps.append(f"For the curves: tensorboard --logdir {path}/tensorboard")
    return steps


def further_studies(folder: RunFolder) -> list[str]:
    return [f"A further study: {show_path(later.path)}" for later in folder.later_studies()]


def resume_hint(run: RunSummary, folder: RunFolder) -> str:
    if run.invocation is None and not folder.is_shared:
        path = show_path(folder.path)
        return f"To resume, call optimize again with resume=True, run_dir={path!r}"
    return f"To resume: gpusched resume {quoted_path(folder)}"
