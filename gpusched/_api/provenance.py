"""Which program a process runs: its command line, its commit, and the versions of its files."""

import ast
import hashlib
import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from gpusched._model.errors import SetupError
from gpusched._model.events import AttemptStarted, Invocation, Launched
from gpusched._model.settings import BUDGET
from gpusched._record.folder import RunFolder
from gpusched._record.recorder import Recorder
from gpusched._record.sources import digests, git_state
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import UNFINISHED_CAUSES
from gpusched._worker.modules import entry_script, file_of, is_library_file, is_own

_OUR_CALLS = ("gpusched.optimize", "gpusched.optimize_async", "gpusched.start")
# They say whether, where and for how long a search goes on, and nothing about what a trial does.
_RESUMING_KEYWORDS = {
    *(*BUDGET, "resume", "rerun_failed", "accept_changes", "run_dir", "gpus", "cpu_slots"),
}


class Provenance:
    def __init__(self, command: Iterable[str] = ()) -> None:
        self._command = tuple(command)
        self._loaded: dict[str, str] = {}
        self._specs: dict[str, object] = {}  # a module that is reloaded has a new one
        self._inputs: dict[str, str] = {}
        self._folders_with_trials: set[Path] = set()  # this process has run trials in them

    def note_loading(self, paths: list[str]) -> None:
        """Takes the digests now, since a file can be edited while the script loads its data."""
        self._loaded |= digests(p for p in map(os.path.abspath, paths) if not is_library_file(p))

    def note_input(self, path: str) -> None:
        """Notes a space file or job file. The run stores its text, so an edit has no effect."""
        self._inputs |= digests([os.path.abspath(os.path.expanduser(path))])

    @cached_property
    def _git(self) -> tuple[str | None, bool | None]:
        script = entry_script()
        state = git_state(os.path.dirname(os.path.realpath(script))) if script else (None, None)
        return state if state[0] else git_state(os.curdir)

    def record(self, recorder: Recorder, has_program: bool, modules_are_inherited: bool) -> None:
        """Logs the command, the commit and the files' digests. Call it off the event loop."""
        run = recorder.summary
        command = self._command or (tuple(sys.orig_argv) if has_program else ())
        recorder.secrets.add_command(command)
        shown = recorder.secrets.hide_in_data(command)
        launch = Launched(shown, *self._git, _digest_without_resuming(entry_script()))
        if not run.launches or not launch.is_like(run.launches[-1]):
            recorder.write(launch)
        recorder.note_inputs(self._inputs)
        loaded = self._own_files()
        # A running script keeps the code that it loaded. A notebook's next call may have new code.
        goes_on = has_program and recorder.folder.path in self._folders_with_trials
        on_disk = {} if goes_on else digests({*run.sources, *loaded} - run.inputs)
        if goes_on:
            loaded = {path: digest for path, digest in loaded.items() if path not in run.sources}
        recorder.expect_sources(on_disk | (loaded if has_program or modules_are_inherited else {}))
        path = recorder.folder.path
        recorder.subscribe([AttemptStarted], lambda _: self._folders_with_trials.add(path))

    def _own_files(self) -> dict[str, str]:
        for name, module in list(sys.modules.items()):
            path = entry_script() if name == "__main__" else is_own(name) and file_of(module)
            if path:
                path, spec = os.path.abspath(path), module.__spec__
                if path not in self._loaded or self._specs.get(name, spec) is not spec:
                    self.note_loading([path])
                self._specs[name] = spec
        return dict(self._loaded)

    def refuse_changed_code(
        self, folder: RunFolder, run: RunSummary, program: Invocation | None
    ) -> None:
        """Raises SetupError if the code has changed since the run stopped."""
        has_begun = program and folder.path in self._folders_with_trials
        if has_begun or not _has_results_to_compare(run):
            return
        if not (changed := _changed_files(run, program, self._loaded if program else {})):
            return
        if self._command[1:2] == ("resume",):
            remedy = f":\n  {shlex.join(self._command)} --accept-changes"
        elif self._command:
            remedy = f":\n  gpusched resume {shlex.quote(str(folder.path))} --accept-changes"
        else:
            remedy = ", add accept_changes=True."
        raise SetupError(
            f"{', '.join(changed)} {'has' if len(changed) == 1 else 'have'} changed since the run "
            "stopped, so new trials may not be comparable with the earlier ones. Undo the edit, or "
            f"start a new run. To rank trials of both versions together{remedy}"
        )


def refuse_changes_early(root: RunFolder, program: Invocation, asks_for_more: bool) -> None:
    """Refuses changed code before the script loads its data, or jobs wait in a cluster's queue."""
    run = [root, *root.later_studies()][-1].summary()
    ended = run.calls[-1].ended if run.calls else None
    if asks_for_more or not ended or ended.reason != "finished":
        Provenance(["gpusched", *sys.argv[1:]]).refuse_changed_code(root, run, program)


def _has_results_to_compare(run: RunSummary) -> bool:
    """A queue ranks nothing, and `confirm` keeps the repeats of each version apart by itself."""
    trials = run.trials.values()
    has_results = any(t.state != "FAIL" or t.cause in UNFINISHED_CAUSES for t in trials)
    return has_results and not (run.is_queue or run.is_confirmation)


def _changed_files(
    run: RunSummary, program: Invocation | None, loaded: Mapping[str, str]
) -> list[str]:
    """The names of the run's files that differ now. In a copy of the project, the copy's count."""
    recorded = {}
    for path in (path for path in run.sources if path not in run.inputs):
        here = os.path.join(program.cwd, run.name_of(path)) if program else path
        recorded[here if os.path.exists(here) else path] = run.digest_of(path)
    now = digests(recorded) | {path: loaded[path] for path in recorded.keys() & loaded}
    changed = [path for path in now if now[path] != recorded[path]]
    script = program and program.script and os.path.join(program.cwd, program.script)
    then = run.launches[-1].script_digest if run.launches else None
    if script and then and then == _digest_without_resuming(script):
        changed = [path for path in changed if path != os.path.normpath(script)]
    return [os.path.relpath(path) for path in changed]


def _digest_without_resuming(script: str | None) -> str | None:
    """The digest of a script that calls gpusched itself, which `resume=True` does not change."""
    try:
        source = Path(script).read_bytes() if script else b""
        tree = ast.parse(source if b"gpusched." in source else "")
    except (OSError, SyntaxError, ValueError):
        return None
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    ours = [call for call in calls if ast.unparse(call.func) in _OUR_CALLS]
    for call in ours:
        call.args = call.args[:2]  # The budget follows the study and the objective.
        call.keywords = [word for word in call.keywords if word.arg not in _RESUMING_KEYWORDS]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest() if ours else None


def changes_since(run: RunSummary, number: int) -> list[str]:
    """Returns a warning for each file that has changed since the trial ran."""
    then = run.sources_of(number)
    now = digests(then.keys() - run.inputs)
    return [
        f"{run.name_of(path)} has changed since trial {number} ran, so the result may differ."
        for path in now
        if now[path] != then[path]
    ]
