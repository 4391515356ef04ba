"""The entry point. Each command imports what it needs when it runs, so that --help is quick."""

import copy
import os
import sys

import typer

from gpusched._cli import inspecting, running
from gpusched._cli.help import GroupedCommands, common_options
from gpusched._model import features
from gpusched._model.errors import GpuschedError, SetupError, require_linux

app = typer.Typer(
    help="Run Optuna studies on this machine's GPUs, one isolated process per trial.",
    cls=GroupedCommands,
    callback=common_options,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
running.register(app)
inspecting.register(app)
features.call_all("cli", "register", app)


def _app_for(names: list[str]) -> typer.Typer:
    """Leaves out the other commands if one is named, since typer is slow to build them."""
    for command in app.registered_commands:
        if (command.name or getattr(command.callback, "__name__", "")) in names:
            small = copy.copy(app)
            small.registered_commands, small.registered_groups = [command], []
            return small
    return app


def main() -> None:
    try:
        require_linux()
        _app_for(sys.argv[1:2])(prog_name="gpusched")
    except GpuschedError as error:
        from gpusched._model.text import printable

        print(f"gpusched: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SetupError) else 1)
    except BrokenPipeError:  # as in `gpusched status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
