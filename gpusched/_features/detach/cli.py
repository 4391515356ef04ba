"""Adds `--detach` to the commands that start a run."""

from collections.abc import Callable
from typing import Any

from gpusched._model.events import Invocation
from gpusched._model.settings import Option

_HELP = "Go on in the background once the run has started well."


def options_for(command: str) -> dict[str, Option]:
    return {"detach": Option(bool, "--detach", "", _HELP)}


def before_start(typed: Invocation) -> Callable[[Any], None] | None:
    if not typed.flags.pop("detach", False):  # It holds for this start, not for a resume.
        return None
    from gpusched._features.detach.background import fork_from_terminal

    return fork_from_terminal()
