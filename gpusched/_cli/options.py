"""The run options as typer parameters, made from the one table of settings."""

import inspect
import os
import sys
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Annotated, Any

import typer

from gpusched._model.settings import STORAGE_VARIABLE, Option
from gpusched._model.text import hide_url_passwords

Command = Callable[..., None]

FolderArgument = Annotated[
    str | None, typer.Argument(metavar="[DIR]", help="A run folder; by default the latest run.")
]
TrialArgument = Annotated[
    str, typer.Argument(metavar="TRIAL", help="The trial's number, or the word best.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
_PROJECT_HELP = "Where the run's working folder is now, if it cannot be found after a move."
PROJECT = {"project": Option(str, "--project", "DIR", _PROJECT_HELP)}


def _parameter(name: str, row: Option) -> inspect.Parameter:
    option = typer.Option(*row.flag.split(), metavar=row.metavar or None, help=row.help)
    text = list[str] | None if row.repeatable else str | None
    kind, default = (text, None) if row.metavar else (bool, False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def with_options(
    command: Command, options: Mapping[str, Option], without: Collection[str] = ()
) -> Command:
    """Adds the options to a command, which gets those that were given as `flags`, as typed."""
    table = {name: row for name, row in options.items() if row.flag and name not in without}

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in table}
        if given.get("storage"):
            _take_password_off_command_line(given["storage"])
        if "storage" in table and given["storage"] is None:
            given["storage"] = os.environ.get(STORAGE_VARIABLE) or None
        command(flags={k: v for k, v in given.items() if v not in (None, False, [])}, **arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
    parameters = [*own, *(_parameter(name, row) for name, row in table.items())]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_flags


def _take_password_off_command_line(storage: str) -> None:
    """Starts this command again with the URL in a variable, since any user can read arguments."""
    typed, kept = iter(sys.argv[1:]), []
    if hide_url_passwords(storage) == storage:
        return
    for word in typed:
        if word == "--storage":
            next(typed, None)
        elif not word.startswith("--storage="):
            kept += [word, *typed] if word == "--" else [word]
    start = len(sys.orig_argv) - len(sys.argv) + 1
    if kept != sys.argv[1:] == sys.orig_argv[start:]:  # not if a program has called us
        command = [sys.executable, *sys.orig_argv[1:start], *kept]
        os.execve(sys.executable, command, os.environ | {STORAGE_VARIABLE: storage})
