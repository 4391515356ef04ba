"""The commands that read a run folder, during the run or after it."""

import json
import shlex
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from gpusched._cli.options import FolderArgument, JsonOption, TrialArgument
from gpusched._model.errors import SetupError

if TYPE_CHECKING:
    from collections.abc import Callable

    from gpusched._record.folder import RunFolder
    from gpusched._record.summary import RunSummary
    from gpusched._views.status import RunState


def status(
    folder: FolderArgument = None,
    every: Annotated[bool, typer.Option("--all", help="Print a line for every trial.")] = False,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row for each trial.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Follow the run until it ends or dies.")
    ] = False,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Write curves and parameters for TensorBoard.")
    ] = False,
) -> None:
    """Show a run's progress, best trials and failures."""
    from gpusched._api.folders import find_folder
    from gpusched._views.console import say

    if as_json + as_csv + watch + tensorboard > 1:
        raise SetupError("Give only one of --json, --csv, --watch and --tensorboard.")
    if every and watch:
        raise SetupError("Give --all or --watch, not both.")
    found = find_folder(folder)
    if as_csv:
        from gpusched._views.timeline import csv_of

        sys.stdout.buffer.write(csv_of(found).encode())
    elif watch:
        _watch(found)
    elif tensorboard:
        from gpusched._views.tensorboard_files import export

        say([f"tensorboard --logdir {shlex.quote(str(export(found)))}"], sys.stdout)
    else:
        _show(found, every, as_json)


def _show(folder: "RunFolder", every: bool, as_json: bool) -> None:
    from gpusched._views.console import say
    from gpusched._views.feed import EventFeed
    from gpusched._views.status import all_lines, status_json, status_lines

    state_of, live = _state_reader(folder, ask_slurm=True), folder.is_live()
    summary = EventFeed(folder).summary
    run, state = summary.run, state_of(summary.run, live)
    if as_json:
        print(json.dumps(status_json(run, folder, state)))
    elif every:
        say(all_lines(run, folder, state), sys.stdout)
    else:
        progress = summary.progress(time.time() if live else 0.0) if run.calls else None
        say(status_lines(run, folder, state, progress), sys.stdout)


def _watch(folder: "RunFolder") -> None:
    from gpusched._api.folders import whole
    from gpusched._views.status import watch_run

    if not folder.is_shared:
        watch_run(folder)
    if folder.is_shared:  # also if a second node has joined meanwhile
        from gpusched._features.slurm.job_nodes import JobStates
        from gpusched._views.nodes import show_and_watch

        show_and_watch(JobStates(whole(folder)))


def _state_reader(folder: "RunFolder", ask_slurm: bool) -> "Callable[[RunSummary, bool], RunState]":
    """A function of the run's summary, and of whether the run is live."""
    from gpusched._views.status import run_state

    if not folder.is_shared:
        return run_state
    from gpusched._features.slurm.job_nodes import JobStates
    from gpusched._views.nodes import state_of_all

    states = JobStates(folder)
    if ask_slurm:
        states.refresh()
    return lambda run, live: state_of_all(run, live, states.of(run))


def report(
    folder: FolderArgument = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default DIR/report.html."),
    ] = None,
) -> None:
    """Write a run as one HTML file that opens offline."""
    from gpusched._api.folders import find_folder
    from gpusched._views.console import say
    from gpusched._views.report.page import write_report

    found = find_folder(folder)
    say(write_report(found, output, _state_reader(found, ask_slurm=False)), sys.stdout)


def logs(
    trial: TrialArgument,
    folder: FolderArgument = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the trial ends.")
    ] = False,
) -> None:
    """Print a trial's output, and its error log if it failed."""
    from gpusched._api.folders import find_folder, trial_number
    from gpusched._views.console import say
    from gpusched._views.logs import for_terminal, trial_log

    found = find_folder(folder)
    number, is_empty = trial_number(trial, found), True
    for text in trial_log(found, number, follow):
        is_empty = False
        sys.stdout.buffer.write(for_terminal(text).encode())
        sys.stdout.flush()
    if is_empty:
        say([f"Trial {number} has printed nothing."])


def list_runs(as_json: JsonOption = False) -> None:
    """List the runs under ./gpusched-runs, the newest first."""
    from gpusched._features.results import listing
    from gpusched._views.columns import Screen
    from gpusched._views.console import say

    runs = listing.find_runs(_read)
    if as_json:
        print(json.dumps(listing.as_json(runs)))
    else:
        say(listing.as_lines(runs, Screen.of(sys.stdout).columns), sys.stdout)


def _read(folder: "RunFolder") -> "tuple[RunSummary, str]":
    """A run's summary, and the name of its state."""
    state_of, live, run = _state_reader(folder, ask_slurm=True), folder.is_live(), folder.summary()
    return run, state_of(run, live).name


def compare(
    folders: Annotated[
        list[str], typer.Argument(metavar="DIR DIR...", help="Two or more run folders.")
    ],
) -> None:
    """Show runs side by side, with what differed between them."""
    from gpusched._api.folders import find_folder
    from gpusched._features.commands.sweep.as_given import sweep_facts
    from gpusched._features.results.comparing import comparison
    from gpusched._features.results.listing import Run
    from gpusched._views.columns import Screen
    from gpusched._views.console import say

    if len(folders) < 2:
        raise SetupError("Name two or more run folders. `gpusched list` shows them.")
    runs = [Run(found, *_read(found)) for found in map(find_folder, folders)]
    say(comparison(runs, Screen.of(sys.stdout).columns, sweep_facts), sys.stdout)


def best(
    folder: FolderArgument = None,
    form: Annotated[
        str, typer.Option("--format", metavar="FORM", help="json, yaml, or args for a shell.")
    ] = "json",
    confirmed: Annotated[
        bool, typer.Option("--confirmed", help="Those that gpusched confirm ranked first.")
    ] = False,
) -> None:
    """Print the best parameters, or those of the Pareto front."""
    from gpusched._api.folders import find_folder
    from gpusched._features.commands.sweep.as_given import swept_parameters
    from gpusched._features.results.best import print_best

    print_best(find_folder(folder), form, confirmed, swept_parameters)


def clean(
    folder: FolderArgument = None,
    keep: Annotated[
        int | None,
        typer.Option(
            "--keep",
            metavar="N",
            min=1,
            help="Keep the checkpoints of the best N trials (default 1, or the run's "
            "--keep-checkpoints).",
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
) -> None:
    """Free the checkpoints of the trials that did not win. Asks first."""
    from gpusched._api.folders import find_folder
    from gpusched._features.results.cleaning import clean_run

    clean_run(find_folder(folder), keep, yes, _read)


def register(app: typer.Typer) -> None:
    app.command("list")(list_runs)
    for command in (status, best, report, logs, compare, clean):
        app.command()(command)
