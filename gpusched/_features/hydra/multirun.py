"""What the launcher and the sweeper share: a multirun's session, its resume and its exit status."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from hydra.core.utils import configure_log, setup_globals
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig

from gpusched._api.library import run_search
from gpusched._api.search import Search
from gpusched._api.session import current_session, running_program
from gpusched._features.hydra.application import RUNNING_JOB, Application
from gpusched._model.assignment import assignment
from gpusched._model.errors import GpuschedError, SetupError
from gpusched._model.events import Notice
from gpusched._record.summary import RunSummary
from gpusched._views.console import say
from gpusched._worker.objective import Objective
from gpusched._worker.ranks.reentry import ADVICE, share_or_refuse

_STATE = "hydra"


class Multirun:
    def __init__(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        setup_globals()
        self.config = config
        self.application = Application(hydra_context, task_function, config)
        with exit_on_error():
            if assignment() is not None:
                self._run_as_rank()
        session = current_session()
        is_command = config.hydra.mode == RunMode.MULTIRUN and os.path.isfile(sys.argv[0])
        if is_command and not session.calls and session.invocation() is None:
            session.program = running_program(sys.argv[0])  # pip has installed it
        self.session = session
        self.application.is_rerun = session.rerun is not None
        self.recorded = self._recorded_run()
        if self.recorded.calls and (state := self.recorded.calls[0].started.program_state):
            self.application.restore_output_state(state[_STATE])

    def _run_as_rank(self) -> None:
        if RUNNING_JOB not in os.environ:
            raise SetupError(ADVICE)
        state, self.application.is_rerun, overrides, number = json.loads(os.environ[RUNNING_JOB])
        self.application.restore_output_state(state)

        def objective(trial: optuna.Trial) -> None:
            if error := self.application.run(overrides, number).error:
                raise error

        share_or_refuse(None, objective)

    def _recorded_run(self) -> RunSummary:
        """Empty unless the program is being run again."""
        root = self.session.root
        return root.summary() if root and self.session.flags.get("resume") else RunSummary()

    @property
    def sweep_dir(self) -> Path:
        return Path(self.config.hydra.sweep.dir)

    def run(self, search: Search) -> None:
        configure_log(self.config.hydra.hydra_logging, self.config.hydra.verbose)
        search.program_state[_STATE] = self.application.output_state()
        search.notices.append(Notice(f"Hydra's output goes to {self.sweep_dir}."))
        # gpusched looks for the user's variables in an objective, but not inside its own classes.
        task, callbacks = self.application.task_function, self.application.context.callbacks
        search.work.objective = partial(
            _call, run=search.work.objective, task=task, callbacks=callbacks.callbacks
        )
        run_search(search)


def _call(trial: optuna.Trial, run: Objective, **users_objects: object) -> Any:
    return run(trial)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """With gpusched's message and status. Hydra would print a traceback, and exit with 1."""
    try:
        yield
    except GpuschedError as error:
        if error is not current_session().shown:
            say([f"gpusched: {error}"])
        raise SystemExit(2 if isinstance(error, SetupError) else 1) from error
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
