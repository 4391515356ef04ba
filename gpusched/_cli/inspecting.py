"""The commands that read a run folder, during the run or after it."""

import json
import sys
from typing import Annotated

import typer

from gpusched._cli.control import control
from gpusched._cli.options import FolderArgument, TrialArgument


def status(
    folder: FolderArgument = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Show a run's trials, its best result and its failures."""
    from gpusched._record.folder import find_folder
    from gpusched._views.console import say
    from gpusched._views.status import status_json, status_lines

    found = find_folder(folder)
    live = found.is_live()
    run = found.summary()
    if as_json:
        print(json.dumps(status_json(run, found, live)))
    else:
        say(status_lines(run, found, live), sys.stdout)


def logs(
    trial: TrialArgument,
    folder: FolderArgument = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the trial ends.")
    ] = False,
) -> None:
    """Print a trial's output, and its error log if it failed."""
    from gpusched._record.folder import find_folder
    from gpusched._views.logs import for_terminal, trial_log

    for text in trial_log(find_folder(folder), trial, follow):
        sys.stdout.buffer.write(for_terminal(text).encode())
        sys.stdout.flush()


def register(app: typer.Typer) -> None:
    for command in (status, logs):
        app.command()(command)
    app.add_typer(control, name="control")
