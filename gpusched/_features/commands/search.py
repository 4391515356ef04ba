"""Runs a study whose objective starts the user's commands."""

from typing import Any

import optuna

from gpusched._api.library import run_search
from gpusched._api.search import make_search
from gpusched._api.session import Session
from gpusched._model.errors import SetupError
from gpusched._model.events import RunKind
from gpusched._worker.objective import Objective


def run_commands(
    study: optuna.Study, objective: Objective, kind: RunKind, session: Session, **keywords: Any
) -> None:
    """Like `gpusched.optimize`, with the same keywords."""
    search = make_search(study, objective, keywords, session)
    if search.settings.ddp:
        raise SetupError(
            "--ddp is for Python objectives. Start the command with torchrun instead: "
            "it is told the trial's number of GPUs and a port of its own."
        )
    search.kind, search.runs_commands = kind, True
    run_search(search)
