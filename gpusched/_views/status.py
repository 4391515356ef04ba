"""`gpusched status`, for people and for programs."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from gpusched._model.events import json_safe
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views import lines
from gpusched._views.closing import leading_trials
from gpusched._views.columns import Screen
from gpusched._views.confirmation import confirmation_of
from gpusched._views.console import say
from gpusched._views.feed import POLL_SECONDS, EventFeed, Progress
from gpusched._views.live import panel_on
from gpusched._views.overview import overview
from gpusched._views.plain_lines import PlainLines


@dataclass(frozen=True)
class RunState:
    name: str  # running, queued, finished, failed, interrupted or killed
    live: bool
    node_lines: Sequence[str] = ()  # this and the next only in a run of several nodes
    nodes_json: Sequence[dict[str, Any]] = ()


def run_state(run: RunSummary, live: bool) -> RunState:
    ended = run.calls[-1].ended if run.calls else None
    return RunState("running" if live else ended.reason if ended else "killed", live)


def status_json(run: RunSummary, folder: RunFolder, state: RunState) -> Any:
    start, confirmed = run.calls[-1].started if run.calls else None, confirmation_of(folder)
    winner = confirmed.first if confirmed else None
    return json_safe(
        {
            "dir": str(folder.path),
            "state": state.name,
            "study_name": start and start.study_name,
            "directions": start and start.directions,
            "best_trial": run.best and run.best.number,
            "best": _result_json(run.best),
            "run_best": _result_json(run.own_best),
            "confirmed_best": winner and {"number": winner.trial, "params": winner.params},
            "confirmation": confirmed and confirmed.as_json(),
            "pareto_front": list(map(_result_json, run.front())),
            "sampler": start and start.sampler,
            "pruner": start and start.pruner,
            **_provenance_json(run),
            "warnings": list(run.warnings),
            "waiting": run.waiting,
            "withdrawn": run.withdrawn,
            "paused": bool(state.live and run.calls and run.calls[-1].paused),
            "gpu_use": lines.gpu_share(run.calls),
            "nodes": state.nodes_json,
            "trials": list(map(_trial_json, run.every_trial())),
        }
    )


def _fields(thing: object, *names: str) -> dict[str, Any]:
    return {name: getattr(thing, name) for name in names}


def _result_json(trial: TrialSummary | None) -> dict[str, Any] | None:
    return _fields(trial, "number", "values", "params") if trial else None


def _provenance_json(run: RunSummary) -> dict[str, Any]:
    keys = "command", "commit", "dirty"
    launches = [_fields(launch, "time", *keys) for launch in run.launches]
    return {
        **{key: launches[0][key] if launches else None for key in keys},
        "launches": launches,
        "files": {
            run.name_of(path): [{"sha256": v.digest, "from_trial": v.from_trial} for v in versions]
            for path, versions in run.sources.items()
        },
    }


def _trial_json(trial: TrialSummary) -> dict[str, Any]:
    return {
        **_fields(trial, "number", "state", "cause", "message", "params", "values", "step"),
        "metrics": trial.metrics or {},
        "replaces": trial.replaces,
        "node": trial.node or None,
        "attempts": [
            {
                "gpus": attempt.gpus,
                "cause": attempt.outcome and attempt.outcome.cause,
                **_fields(attempt, "started", "ended"),
                "usage": attempt.usage and asdict(attempt.usage),
            }
            for attempt in trial.attempts
        ],
    }


def status_lines(
    run: RunSummary,
    folder: RunFolder,
    state: RunState,
    progress: Progress | None = None,
) -> list[str]:
    """The overview, laid out for the terminal on standard output."""
    screen = Screen.of(sys.stdout)
    return overview(run, folder, state.name, state.node_lines, progress, screen)


def all_lines(run: RunSummary, folder: RunFolder, state: RunState) -> list[str]:
    shown = lines.heading(run, folder) + lines.launches(run) + lines.files(run)
    for trial in run.every_trial():
        shown.append(_trial_line(trial, run, folder, state.live))
    shown += lines.waits(run.waiting) if state.live else []
    confirmed = confirmation_of(folder)
    return shown + outcome_lines(run, folder, state) + (confirmed.lines() if confirmed else [])


def outcome_lines(run: RunSummary, folder: RunFolder, state: RunState) -> list[str]:
    steering = run.calls[-1].steering if run.calls else None
    shown = [*state.node_lines, lines.state_line(run, state.name)]
    shown += [lines.steering_line(steering)] if state.live and steering else []
    shown += [*leading_trials(run, confirmation_of(folder)), *lines.failures(run, folder)]
    shown += [*lines.warnings(run), *lines.gpu_use(run.calls)]
    shown += lines.further_studies(folder)
    if state.name not in ("running", "queued", "finished"):
        shown.append(lines.resume_hint(run, folder))
    return shown


def _trial_line(trial: TrialSummary, run: RunSummary, folder: RunFolder, live: bool) -> str:
    if trial.state == "WAITING":
        job = lines.job_of(trial, run)
        what = f": {lines.show_value(job)}" if job else lines.bracketed(trial.params)
        return f"Trial {trial.number} is waiting{what}"
    if trial.number not in run.trials:
        result = (lines.show_values(trial.values) or trial.state) + lines.bracketed(trial.params)
        return f"Trial {trial.number}, from outside this run: {result}"
    if trial.finished:
        return lines.trial_line(trial, run, folder)
    return lines.unfinished_line(trial, run, live)


def watch_run(folder: RunFolder) -> None:
    """`status --watch`. Returns when the run has ended or died, or a second node has joined."""
    live, feed = folder.is_live(), EventFeed(folder)
    run, panel = feed.summary.run, panel_on(sys.stdout)
    if live and panel and run.calls:
        say(lines.heading(run, folder), sys.stdout)
    else:
        say(status_lines(run, folder, run_state(run, live)), sys.stdout)
    if not live:
        return
    feed.views = [PlainLines(folder, stream=sys.stdout), *panel]
    try:
        while live:
            if folder.is_shared:
                return
            live = folder.is_live()  # asked first, so that the run's last words are read
            feed.poll()
            time.sleep(POLL_SECONDS if live else 0)
    finally:
        feed.close()
    if not (run.calls and run.calls[-1].ended):
        say(outcome_lines(run, folder, run_state(run, live=False)), sys.stdout)
