"""`gpusched list`."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpusched._api.folders import recent_folders
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation, json_safe
from gpusched._record.folder import RUNS, RunFolder
from gpusched._record.summary import RunSummary
from gpusched._views import lines
from gpusched._views.columns import clipped, table
from gpusched._views.nodes import state_reader

_LEAST_COMMAND = 30


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    summary: RunSummary
    state: str
    further: Sequence["Run"] = field(default=())  # the program's later studies
    error: str | None = None

    @property
    def started(self) -> float:
        header = self.summary.header
        return header.time if header else self.folder.path.stat().st_mtime

    @property
    def trials(self) -> int:
        """Counts the trials. One that was run again counts once."""
        return sum(trial.replaced_by is None for trial in self.summary.trials.values())

    @property
    def best_value(self) -> float | None:
        best = None if self.summary.is_queue else self.summary.best
        return best.values[0] if best and best.values else None

    @property
    def command(self) -> tuple[str, ...]:
        if self.summary.launches:
            return self.summary.launches[0].command
        typed = self.summary.invocation  # the first release recorded no command line
        return program_of(typed) if typed else ()

    @property
    def overall_state(self) -> str:
        states = [self.state, *(study.state for study in self.further)]
        return "running" if "running" in states else states[-1]

    def show_start(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(self.started))

    def show_best(self) -> str:
        if front := self.summary.front():
            return f"front of {len(front)}"
        return "-" if self.best_value is None else lines.show_value(self.best_value)


def program_of(typed: Invocation) -> tuple[str, ...]:
    if typed.module:
        return typed.command, "-m", typed.module
    if typed.script == typed.command:  # a sweep without a space file
        return (typed.command,)
    return typed.command, str(typed.script)


def read_run(folder: RunFolder) -> tuple[RunSummary, str]:
    """Returns a run's summary, and the name of its state."""
    state_of, live, run = state_reader(folder), folder.is_live(), folder.summary()
    return run, state_of(run, live).name


def find_runs() -> list[Run]:
    def run_in(folder: RunFolder) -> Run:
        try:
            further = [Run(study, *read_run(study)) for study in folder.later_studies()]
            return Run(folder, *read_run(folder), further)
        except (OSError, SetupError) as error:  # one folder must not hide the others
            return Run(folder, RunSummary(), "unreadable", error=str(error))

    return sorted(map(run_in, recent_folders()), key=lambda run: run.started, reverse=True)


def as_json(runs: Sequence[Run]) -> Any:
    def entry(run: Run) -> dict[str, Any]:
        return {
            "dir": str(run.folder.path),
            "state": run.overall_state,
            "trials": run.trials,
            "best_value": run.best_value,
            "started": run.started,
            "command": run.command,
            "further_studies": list(map(entry, run.further)),
            "error": run.error,
        }

    return json_safe({"runs": list(map(entry, runs))})


def as_lines(runs: Sequence[Run], width: int) -> list[str]:
    if not runs:
        return [f"There is no run in {Path.cwd() / RUNS}."]
    every = [study for run in runs for study in (run, *run.further)]
    rows = [
        [
            str(run.folder.path.relative_to(Path.cwd() / RUNS)),
            run.show_start(),
            lines.state_name(run.summary, run.overall_state),
            str(run.trials),
            run.show_best(),
            "|",
        ]
        for run in every
    ]
    starts = [
        row[:-1] for row in table([["Run", "Started", "State", "Trials", "Best", "|"], *rows])
    ]
    ends = ["Command", *(run.error or _short_command(run) for run in every)]
    room = width - len(starts[0])
    if room >= _LEAST_COMMAND:
        return [start + clipped(end, room) for start, end in zip(starts, ends, strict=True)]
    shown = [starts[0].rstrip()]
    for start, end in zip(starts[1:], ends[1:], strict=True):
        shown += [start.rstrip(), clipped(f"  {end}", width)]
    return shown


def _short_command(run: Run) -> str:
    if not run.command:
        return "from a notebook or a prompt" if run.summary.header else "-"
    program, *arguments = run.command
    return shlex.join([Path(program).name, *arguments]).removeprefix("gpusched ")
