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
    from gpusched._record.folder import RunFolder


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
    from gpusched._views.nodes import state_reader
    from gpusched._views.status import all_lines, status_json, status_lines

    state_of, live = state_reader(folder), folder.is_live()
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
        from gpusched._views.nodes import node_states, show_and_watch

        show_and_watch(node_states(whole(folder)))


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
    from gpusched._views.nodes import state_reader
    from gpusched._views.report.page import write_report

    found = find_folder(folder)
    say(write_report(found, output, state_reader(found, ask_cluster=False)), sys.stdout)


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


def register(app: typer.Typer) -> None:
    for command in (status, report, logs):
        app.command()(command)
