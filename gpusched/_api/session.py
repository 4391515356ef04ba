"""What outlasts one `optimize` call: which folder each study has, and how the program was run."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from gpusched._api.folders import recent_folders
from gpusched._api.provenance import Provenance
from gpusched._api.unnamed_studies import Traits, own_run
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation, Notice
from gpusched._model.settings import BUDGET, Settings
from gpusched._model.text import known_secrets
from gpusched._model.units import counted
from gpusched._record import script_state
from gpusched._record.folder import RunFolder, new_folder
from gpusched._record.recorder import Recorder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary, count_failures
from gpusched._study import compat
from gpusched._views.console import say
from gpusched._worker.modules import is_library_file

if TYPE_CHECKING:
    from gpusched._api.file_backup import FileBackup

AUTO_NAME = "no-name-"
_MOST_REFUSALS = 20  # after which the script is in a loop that catches even SystemExit


@dataclass
class StudyState:
    """A study's folder, and how far this process has come through its `optimize` calls."""

    folder: RunFolder
    index: int
    next_call: int | None = None  # None until this process has used the folder
    restored: bool = False  # the study object holds all that the folder does
    failures_in_a_row: int = 0  # so that a loop of short calls stops too


class PendingStop:
    """`control stop` and `control finish` end the program, not only one `optimize` call."""

    def __init__(self, program: Invocation | None, was_resuming: bool) -> None:
        self._is_script, self._was_resuming = program is not None, was_resuming
        self._cell = _cell()
        self._refusals = 0

    def enforce(self, resumes: bool) -> None:
        """Ends the script or the notebook's cell at a later call, unless that asks to resume."""
        in_same_cell = self._cell is not None and self._cell == _cell()
        if (resumes and not self._was_resuming) or not (self._is_script or in_same_cell):
            return
        self._refusals += 1
        if self._refusals == 1:
            what = "script" if self._is_script else "cell"
            say(
                [f"The run was stopped by its owner, so the {what} ends at its next optimize call."]
            )
        if not self._is_script:
            raise KeyboardInterrupt
        if self._refusals > _MOST_REFUSALS:
            sys.stdout.flush()
            os._exit(0)
        raise SystemExit(0)


def _cell() -> int | None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    # Not execution_count, which between two cells is already the next one's in IPython 8.
    return len(shell.history_manager.input_hist_raw) if shell else None


@dataclass
class Session:
    """The facts of one program's run. A command fills them in; the library has the defaults."""

    flags: dict[str, Any] = field(default_factory=dict)  # they override the program's keywords
    more: dict[str, Any] = field(default_factory=dict)  # the parts of the budget given as +N
    changed_budget: set[str] = field(default_factory=lambda: set(BUDGET))  # the rest is as recorded
    program: Invocation | None = None  # None: it is read from `__main__`
    provenance: Provenance = field(default_factory=Provenance)
    is_command: bool = False  # it has one folder, and knows its studies by their order
    root: RunFolder | None = None  # that folder
    rerun: str | None = None  # the command that runs a recorded program up to one of its calls
    added_arguments: tuple[str, ...] = ()  # those that `retrain` puts after the program's own
    raises_if_all_fail: bool = True
    tolerated_failures: float = 0.5  # the share of trials that may fail in a run that succeeds
    # Called at each `optimize` call. It may change the search, or deal with it and return True.
    on_call: Callable[[Any], bool | None] = lambda search: False
    # Called when nothing can refuse an `optimize` call any more.
    on_started: Callable[[RunFolder], None] = lambda folder: None

    # What has happened so far.
    calls: int = 0
    recorded_calls: int = 0  # those that a resumed script had made before it stopped
    studies: int = 0
    traits: Traits = field(default_factory=dict)  # of a notebook's latest call
    tried: int = 0
    succeeded: int = 0
    trials: list[TrialSummary] = field(default_factory=list)  # of the calls that have ended
    interrupted_by: int | None = None
    shown: BaseException | None = None  # the error that the closing summary has told of
    refused: SetupError | None = None  # why an `optimize` call could not start
    pending_stop: PendingStop | None = None
    serving: set[int] = field(default_factory=set)  # the threads that run a study's callbacks
    file_backup: "FileBackup | None" = None
    # By storage and id, since integrations wrap one study in several objects.
    _states: WeakKeyDictionary[Any, dict[int, StudyState]] = field(
        default_factory=WeakKeyDictionary
    )
    _recorders: list[Recorder] = field(default_factory=list)  # of the calls that are under way
    _last_folder: RunFolder | None = None
    _script_folder: RunFolder | None = None  # of the script's first study
    _unrecorded: list[Notice] = field(default_factory=list)

    @property
    def catching_up(self) -> bool:
        """Whether a resumed script has yet to reach the call at which it stopped."""
        return self.calls < self.recorded_calls

    def warn(self, text: str) -> None:
        """Tell the user now, and keep it with the run, whether or not its log is open."""
        if self._recorders:
            self._recorders[-1].warn(text)
        elif (notice := Notice(text, warning=True, printed=True)) not in self._unrecorded:
            self._unrecorded.append(notice)
            say([f"Warning: {known_secrets().hide(text)}"])

    @contextmanager
    def recording(self, recorder: Recorder) -> Iterator[None]:
        self._recorders.append(recorder)
        self._last_folder = recorder.folder
        try:
            self._record_script_start(recorder.folder)
            self._record_warnings(recorder)
            yield
        finally:
            self._recorders.remove(recorder)
            if recorder.missing:  # the closing summary has said so
                self._last_folder = None

    @contextmanager
    def noting_refusal(self) -> Iterator[None]:
        """The script may catch the error, and end as if all had gone well."""
        try:
            yield
        except SetupError as error:
            self.refused = error
            raise

    def record_last_warnings(self) -> None:
        """Those that came after the program's last `optimize` call."""
        folder = self._last_folder
        if folder and not folder.events.exists():
            self.warn(f"The run folder {folder.path} was moved or removed after the search.")
        elif folder and self._unrecorded:
            with (
                suppress(OSError, SetupError),  # they have been printed
                folder.claim(),
                closing(Recorder(folder, RunSummary())) as recorder,
            ):
                self._record_warnings(recorder)

    def _record_warnings(self, recorder: Recorder) -> None:
        while self._unrecorded:
            recorder.write(self._unrecorded.pop(0))

    def most_failed(self, trials: list[TrialSummary]) -> str | None:
        """Says so if more trials have failed than are tolerated."""
        failed, total = count_failures(trials)
        if failed > total * self.tolerated_failures:
            return f"{failed} of {counted(total, 'trial')} failed."
        return None

    def kept_budget(self, settings: Settings) -> tuple[str, ...]:
        """The limits that a resumed call takes from its record."""
        changed = self.changed_budget
        if changed == set(BUDGET):
            return () if any(getattr(settings, name) is not None for name in BUDGET) else BUDGET
        counts = ("n_trials", "total_trials")
        kept = () if changed.intersection(counts) else counts
        return kept if "timeout" in changed else (*kept, "timeout")

    def invocation(self) -> Invocation | None:
        """The program without its secrets. None where there is no script, as in a notebook."""
        if (typed := self.program or _running_script()) is None:
            return None
        known_secrets().add_command(typed.args)
        hide = known_secrets().hide_in_data
        this_start_only = "run_dir", "accept_changes"
        flags = {k: hide(value) for k, value in typed.flags.items() if k not in this_start_only}
        return replace(typed, args=hide(typed.args), flags=flags)

    def name(self, study_name: str) -> str:
        invocation = self.invocation()
        if invocation and (invocation.script or invocation.module):
            return Path(invocation.script).stem if invocation.script else str(invocation.module)
        return "study" if study_name.startswith(AUTO_NAME) else study_name

    def state_of(self, study: Any, settings: Settings) -> StudyState:
        states = self._states.setdefault(compat.storage_of(study), {})
        state = states.get(compat.study_id(study))
        if state is None or not (self.is_command or _stays(state, settings)):
            state = StudyState(self._folder_for(study, settings), self.studies)
            states[compat.study_id(study)] = state
            self.studies += 1
        return state

    def _folder_for(self, study: Any, settings: Settings) -> RunFolder:
        if self.is_command and self.root is None:
            assert self.program
            asked = settings.run_dir and RunFolder(settings.run_dir)
            self.root = asked or new_folder(self.name(study.study_name), Path(self.program.cwd))
            return self.root.study(self.studies)
        if self.root and (settings.run_dir is None or "run_dir" in self.flags):
            return self.root.study(self.studies)
        if settings.run_dir:
            return RunFolder(settings.run_dir)
        name = self.name(study.study_name)
        candidates = []
        for folder in recent_folders() if settings.resume else ():
            run = folder.summary()
            if run.header and run.calls and run.header.name == name and self._same_args(run):
                recorded = run.calls[-1].started.study_name
                unnamed = recorded.startswith(AUTO_NAME) and study.study_name.startswith(AUTO_NAME)
                in_turn = run.header.invocation and run.header.study_index == self.studies
                if recorded == study.study_name or (unnamed and in_turn):
                    return folder
                if unnamed and not run.header.invocation and not self._has_study_in(folder):
                    candidates.append((folder, run))
        found = own_run(self.traits, candidates, settings.accept_changes) if candidates else None
        return found or new_folder(name, Path.cwd())

    def _has_study_in(self, folder: RunFolder) -> bool:
        """Whether one of the notebook's variables still holds the study that ran there."""
        variables = [*vars(sys.modules["__main__"]).items()]
        kind = sys.modules["optuna"].Study
        studies = (v for name, v in variables if issubclass(type(v), kind) and name[0] != "_")
        states = (
            self._states.get(compat.storage_of(s), {}).get(compat.study_id(s)) for s in studies
        )
        return any(state and state.folder.path == folder.path for state in states)

    def _same_args(self, run: RunSummary) -> bool:
        then, now = run.header.invocation if run.header else None, self.invocation()
        # An earlier release may have recorded a secret in clear.
        return (known_secrets().hide_in_data(then.args) if then else None) == (
            now.args if now else None
        )

    def knows(self, study: Any) -> bool:
        return compat.study_id(study) in self._states.get(compat.storage_of(study), {})

    def back_up_files(self, folder: RunFolder, runs: list[RunSummary]) -> None:
        """What the script removes or overwrites from now on comes back at its next call."""
        from gpusched._api.file_backup import FileBackup, protects_files

        if protects_files():
            self.file_backup = self.file_backup or FileBackup(folder, runs)
            self.file_backup.start()

    def record_script_end(self) -> None:
        if self._script_folder:
            script_state.write(self._script_folder, has_ended=True)

    def _record_script_start(self, folder: RunFolder) -> None:
        if self._script_folder or not (typed := self.invocation()):
            return
        if typed.command in ("run", "library"):
            self._script_folder = folder
            script_state.write(folder, has_ended=False)
        if typed.command == "library":
            atexit.register(self._at_exit, os.getpid())

    def _at_exit(self, pid: int) -> None:
        if os.getpid() == pid and not hasattr(sys, "last_value"):  # an uncaught error sets that
            self.record_script_end()


def _stays(state: StudyState, settings: Settings) -> bool:
    return settings.run_dir in (None, state.folder.path) and state.folder.events.exists()


def _running_script() -> Invocation | None:
    script = getattr(sys.modules["__main__"], "__file__", None)
    if not script or is_library_file(script) or not os.path.isfile(script):
        return None
    return running_program(script) if script.endswith(".py") else None  # else a launcher, as pytest


def running_program(script: str) -> Invocation:
    """Describes this process, which plain Python has started with a script or a module."""
    args = tuple(sys.argv[1:])
    if spec := getattr(sys.modules["__main__"], "__spec__", None):
        return Invocation("library", os.getcwd(), module=spec.name, args=args)
    return Invocation("library", os.getcwd(), script=os.path.abspath(script), args=args)


_current = Session()


def current_session() -> Session:
    return _current


def use_session(session: Session) -> None:
    global _current
    _current = session
