"""`gpusched doctor`."""

import sys

import typer


def doctor() -> None:
    """Show what this machine offers, and what is wrong with it."""
    from gpusched._api.checkup import Checkup
    from gpusched._views.console import say

    checkup = Checkup()
    for line in checkup.lines():
        say([line], sys.stdout)
    raise typer.Exit(1 if checkup.problems else 0)


def register(app: typer.Typer) -> None:
    app.command()(doctor)
