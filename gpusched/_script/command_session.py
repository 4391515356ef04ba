"""A run from the command line: its flags override the program's, and it has one folder."""

import dataclasses
import os
import signal
import sys
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from gpusched._api.before_search import show_one_trials_gpus
from gpusched._api.features import current_allocation, has_files_to_upload
from gpusched._api.provenance import Provenance
from gpusched._api.session import Session, StudyState
from gpusched._devices.discovery import discover
from gpusched._devices.probe import Probe
from gpusched._model.assignment import assignment
from gpusched._model.errors import GpuschedError, SetupError
from gpusched._model.events import Invocation
from gpusched._model.settings import (
    BUDGET,
    STUDY_OPTIONS,
    Settings,
    parse_settings,
    parse_study_flags,
)
from gpusched._model.text import known_secrets
from gpusched._record import script_state
from gpusched._record.folder import RunFolder, new_folder
from gpusched._record.sources import named_in
from gpusched._record.summary import RunSummary
from gpusched._script.ending import why_nothing_is_left
from gpusched._views.console import say
from gpusched._worker.ranks.reentry import ADVICE
from gpusched._worker.tracebacks import users_traceback

RunProgram = Callable[[Invocation, "CommandSession"], None]


class CommandSession(Session):
    raises_if_all_fail = False  # the script goes on; the exit status tells
    repeats_program = True

    def __init__(self, invocation: Invocation, flags: dict[str, Any]) -> None:
        if assignment() is not None:
            raise SetupError(ADVICE)
        super().__init__({k: v for k, v in flags.items() if k not in (*STUDY_OPTIONS, "more")})
        known_secrets().add_command(invocation.args)
        self.more = flags.get("more", {})
        self.provenance = Provenance(["gpusched", *sys.argv[1:]])
        if invocation.command in ("sweep", "queue"):
            self.provenance.note_input(str(invocation.script))
        else:
            self.provenance.note_loading([*map(os.path.expanduser, named_in(invocation.args))])
        self.settings = parse_settings({}, self.flags)
        self.study_flags = parse_study_flags(flags)
        if self.settings.run_dir:  # the script may change the working folder
            self.flags["run_dir"] = self.settings.run_dir
        if self.settings.private:
            self.flags["private"] = self.settings.private
        if self.settings.shared:
            self.flags["shared"] = self.settings.shared
        self.root = RunFolder(self.settings.run_dir) if self.settings.run_dir else None
        self._invocation = invocation
        self._ends_at_last_call = False
        self.changed_budget = self._budget_changed_since_start()

    def resume_if_begun(self, root: RunFolder) -> None:
        """For a command that is given again just as it was first typed."""
        self.root, self.flags["resume"] = root, bool(root.summary().calls)
        self.settings = dataclasses.replace(self.settings, resume=self.flags["resume"])
        self.changed_budget = self._budget_changed_since_start()

    def _budget_changed_since_start(self) -> set[str]:
        """An earlier resume, or `control`, may have changed the others since they were typed."""
        if not (self.root and self.settings.resume and (header := self.root.summary().header)):
            return set(BUDGET)
        first = header.invocation.flags if header.invocation else {}
        return {name for name in BUDGET if self.flags.get(name) != first.get(name)}

    def kept_budget(self, settings: Settings) -> tuple[str, ...]:
        if self.changed_budget == set(BUDGET):
            return super().kept_budget(settings)
        counts = ("n_trials", "total_trials")
        kept = () if self.changed_budget.intersection(counts) else counts
        return kept if "timeout" in self.changed_budget else (*kept, "timeout")

    def shares_budget(self) -> bool:
        """Whether other nodes may be running the same script for the same trials."""
        return self.settings.total_trials is not None

    def invocation(self) -> Invocation:
        hide, typed = known_secrets().hide_in_data, self._invocation
        flags = {k: hide(v) for k, v in typed.flags.items() if k != "run_dir"}
        return Invocation(
            typed.command, typed.cwd, typed.script, typed.module, hide(typed.args), flags
        )

    @cached_property
    def recorded_runs(self) -> list[RunSummary]:
        """One for each study of the program, as it stood before this start."""
        root = self.root if self.settings.resume else None
        return [folder.summary() for folder in [root, *root.later_studies()]] if root else []

    @property
    def catching_up(self) -> bool:
        """Whether a resumed script has yet to reach the call at which it stopped."""
        return self.calls < sum(len(run.calls) for run in self.recorded_runs)

    def begin_script(self) -> None:
        """Raises ProgramOver if a resume has nothing left to run."""
        if not (self.root and self.catching_up):
            return
        if reason := self._why_nothing_is_left(self.root):
            if not (self._thins_checkpoints or has_files_to_upload(self.root)):
                say([reason])
                raise ProgramOver(0)
            self._ends_at_last_call = True  # only an `optimize` call does those two
        self.back_up_files(self.root, self.recorded_runs)

    def _why_nothing_is_left(self, root: RunFolder) -> str | None:
        if self.more or root.is_shared:  # other nodes may have left trials
            return None
        budget = {name: getattr(self.settings, name) for name in self.changed_budget}
        has_ended, reruns = script_state.has_ended(root), self.settings.rerun_failed
        return why_nothing_is_left(self.recorded_runs, has_ended, budget, reruns)

    def after_call(self, search: Any) -> None:
        if self.catching_up and self.file_backup:
            self.file_backup.start()
        elif self._ends_at_last_call and not self.catching_up:
            self.record_script_end()
            raise ProgramOver(0)

    def end_script(self) -> None:
        """The script has run to its end."""
        if not (self.pending_stop or self.refused or self.catching_up):
            self.record_script_end()

    def restore_storages(self) -> None:
        """Undoes a resumed script's removal of its database or journal, which it now opens."""
        if self.file_backup:
            self.file_backup.restore_storages()

    @property
    def _thins_checkpoints(self) -> bool:
        first = self.recorded_runs[0].invocation
        return self.flags.get("keep_checkpoints") != (first and first.flags.get("keep_checkpoints"))

    def show_gpus(self) -> None:
        """Just before the script runs."""
        show_one_trials_gpus(self.settings, self)

    def check_early(self) -> None:
        """What can be refused before the script has spent minutes loading its data."""
        if self.root:
            with self.root.claim():
                if self.root.summary().calls and not self.settings.resume:
                    raise self.root.already_used()
            self.root.remove_if_unused()
        if self.settings.gpus is not None:
            with closing(Probe()) as probe:
                discover(self.settings, probe, current_allocation())

    def _moves(self, state: StudyState, settings: Settings) -> bool:
        return False

    def _folder_for(self, study: Any, settings: Settings) -> RunFolder:
        if self.root is None:
            asked = settings.run_dir and RunFolder(settings.run_dir)
            self.root = asked or new_folder(self.name(study.study_name), Path(self._invocation.cwd))
        elif settings.run_dir and "run_dir" not in self.flags:
            return RunFolder(settings.run_dir)
        return self.root.study(self._studies)

    def redirected(self, study_keywords: dict[str, Any]) -> dict[str, Any]:
        """The last word on the arguments of the script's create_study and load_study."""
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
