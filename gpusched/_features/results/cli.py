"""The command lines of `gpusched list`, `compare`, `best` and `clean`."""

import json
import sys
from typing import Annotated

import typer

from gpusched._cli.options import FolderArgument, JsonOption
from gpusched._model.errors import SetupError


def register(app: typer.Typer) -> None:
    app.command("list")(list_runs)
    for command in (best, compare, clean):
        app.command()(command)


def list_runs(as_json: JsonOption = False) -> None:
    """List the runs under ./gpusched-runs, the newest first."""
    from gpusched._features.results import listing
    from gpusched._views.columns import Screen
    from gpusched._views.console import say

    runs = listing.find_runs()
    if as_json:
        print(json.dumps(listing.as_json(runs)))
    else:
        say(listing.as_lines(runs, Screen.of(sys.stdout).columns), sys.stdout)


def compare(
    folders: Annotated[
        list[str], typer.Argument(metavar="DIR DIR...", help="Two or more run folders.")
    ],
) -> None:
    """Show runs side by side, with what differed between them."""
    from gpusched._api.folders import find_folder
    from gpusched._features.results.comparing import comparison
    from gpusched._features.results.listing import Run, read_run
    from gpusched._views.columns import Screen
    from gpusched._views.console import say

    if len(folders) < 2:
        raise SetupError("Name two or more run folders. `gpusched list` shows them.")
    runs = [Run(found, *read_run(found)) for found in map(find_folder, folders)]
    say(comparison(runs, Screen.of(sys.stdout).columns), sys.stdout)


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
    from gpusched._features.results.best import print_best

    print_best(find_folder(folder), form, confirmed)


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

    clean_run(find_folder(folder), keep, yes)
