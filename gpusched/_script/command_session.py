"""A run from the command line: its flags override the program's, and it has one folder."""

import dataclasses
import os
import signal
import sys
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from typing import Any, NoReturn

from gpusched._api.provenance import Provenance
from gpusched._api.session import Session
from gpusched._devices.allocation import current_allocation
from gpusched._devices.discovery import discover
from gpusched._devices.probe import Probe
from gpusched._model.assignment import assignment
from gpusched._model.errors import GpuschedError, SetupError
from gpusched._model.events import Invocation
from gpusched._model.settings import (
    BUDGET,
    STUDY_OPTIONS,
    parse_settings,
    parse_study_flags,
)
from gpusched._model.text import known_secrets
from gpusched._record.folder import RunFolder
from gpusched._record.sources import named_in
from gpusched._record.summary import RunSummary
from gpusched._views.console import say
from gpusched._worker.ranks.reentry import ADVICE
from gpusched._worker.tracebacks import users_traceback


class CommandSession(Session):
    """A session that is filled in from the command line."""

    def __init__(self, invocation: Invocation, flags: dict[str, Any]) -> None:
        if assignment() is not None:
            raise SetupError(ADVICE)
        own = {k: v for k, v in flags.items() if k not in (*STUDY_OPTIONS, "more")}
        # The script goes on after failures, and the exit status tells of them.
        super().__init__(own, program=invocation, is_command=True, raises_if_all_fail=False)
        known_secrets().add_command(invocation.args)
        self.more = flags.get("more", {})
        self.provenance = Provenance(["gpusched", *sys.argv[1:]])
        if invocation.command in ("sweep", "queue"):
            self.provenance.note_input(str(invocation.script))
        else:
            self.provenance.note_loading([*map(os.path.expanduser, named_in(invocation.args))])
        self.settings = parse_settings({}, self.flags)
        self.study_flags = parse_study_flags(flags)
        for name in ("run_dir", "private", "shared"):  # the script may change the working folder
            if paths := getattr(self.settings, name):
                self.flags[name] = paths
        self.root = RunFolder(self.settings.run_dir) if self.settings.run_dir else None
        # Whether other nodes may be running the same script for the same trials.
        self.shares_budget = self.settings.total_trials is not None
        # It makes the last changes to the arguments of the program's create_study and load_study.
        self.redirected: Callable[[dict[str, Any]], dict[str, Any]] = self._without_grid_pruner
        self.changed_budget = self._budget_changed_since_start()

    def resume_if_begun(self, root: RunFolder) -> None:
        """Turns a command that is given again, as by Slurm, into a resume of its folder."""
        self.root, self.flags["resume"] = root, bool(root.summary().calls)
        self.settings = dataclasses.replace(self.settings, resume=self.flags["resume"])
        self.changed_budget = self._budget_changed_since_start()

    def _budget_changed_since_start(self) -> set[str]:
        """Names the limits that this start changes. The others stay as the log has them."""
        if not (self.root and self.settings.resume and (header := self.root.summary().header)):
            return set(BUDGET)
        first = header.invocation.flags if header.invocation else {}
        return {name for name in BUDGET if self.flags.get(name) != first.get(name)}

    @cached_property
    def recorded_runs(self) -> list[RunSummary]:
        """One for each study of the program, as it stood before this start."""
        root = self.root if self.settings.resume else None
        return [folder.summary() for folder in [root, *root.later_studies()]] if root else []

    def check_early(self) -> None:
        """Refuses a used folder or missing GPUs, before the script spends minutes on its data."""
        if self.root and not self.rerun:
            with self.root.claim():
                if self.root.summary().calls and not self.settings.resume:
                    raise self.root.already_used()
            self.root.remove_if_unused()
        if self.settings.gpus is not None and self.rerun != "replay":  # that has its GPU already
            with closing(Probe()) as probe:
                discover(self.settings, probe, current_allocation())

    def _without_grid_pruner(self, study_keywords: dict[str, Any]) -> dict[str, Any]:
        is_grid = self.study_flags.sampler in ("grid", "bruteforce")
        if is_grid and study_keywords.get("pruner") is None:  # Optuna would take the median's
            from optuna.pruners import NopPruner

            return study_keywords | {"pruner": NopPruner()}
        return study_keywords


class ProgramOver(BaseException):
    """Ends the script from inside a call. It is no Exception, which the script might catch."""

    def __init__(self, status: int) -> None:
        self.status = status


def run_and_exit(program: Callable[[], None], session: Session) -> NoReturn:
    """Turns the way that the program ends into a message and an exit status."""
    status: int | str | None = 0
    try:
        program()
    except ProgramOver as over:
        status = over.status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit as error:
        status = error.code
    except Exception as error:
        status = _explain(error, session)
    session.record_last_warnings()
    # The script may have caught what gpusched raised; the status still tells.
    if session.interrupted_by:
        status = 128 + session.interrupted_by
    elif not status and (session.shown or (session.tried and not session.succeeded)):
        status = 1
    elif not status and (most := session.most_failed(session.trials)):
        say([f"gpusched: {most}"])
        status = 1
    elif not status and session.refused and not session.tried:
        status = _explain(session.refused, session)
    sys.exit(status)


def _explain(error: Exception, session: Session) -> int:
    if isinstance(error, GpuschedError):
        if error is not session.shown:
            say([f"gpusched: {error}"])
        return 2 if isinstance(error, SetupError) else 1
    if session.shown and error.__cause__ is session.shown:  # the objective's, in the summary
        return 1
    # After the summary of failures, the script's request for its best trial adds nothing.
    if not (session.tried and not session.succeeded and "No trials are completed" in str(error)):
        say([known_secrets().hide(users_traceback(error).rstrip())])
    return 1 if session.tried else 2
