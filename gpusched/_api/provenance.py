"""Which program a process runs: its command line, its commit, and the versions of its files."""

import os
import sys
from collections.abc import Iterable
from functools import cached_property

from gpusched._model.events import Launched
from gpusched._record.recorder import Recorder
from gpusched._record.sources import digests, git_state
from gpusched._record.summary import RunSummary
from gpusched._worker.modules import file_of, is_library_file, is_own


class Provenance:
    def __init__(self, command: Iterable[str] = ()) -> None:
        self._command = tuple(command)
        self._loaded: dict[str, str] = {}
        self._specs: dict[str, object] = {}  # a module that is reloaded has a new one
        self._inputs: dict[str, str] = {}

    def note_loading(self, paths: list[str]) -> None:
        """Now, since a file can be edited while the script loads its data."""
        self._loaded |= digests(map(os.path.abspath, paths))

    def note_input(self, path: str) -> None:
        """A space file or job file. The run stores its text, so an edit has no effect."""
        self._inputs |= digests([os.path.abspath(os.path.expanduser(path))])

    @cached_property
    def _git(self) -> tuple[str | None, bool | None]:
        script = _script()
        state = git_state(os.path.dirname(os.path.realpath(script))) if script else (None, None)
        return state if state[0] else git_state(os.curdir)

    def record(self, recorder: Recorder, has_program: bool, modules_are_inherited: bool) -> None:
        """At the start of an `optimize` call, off the event loop."""
        run = recorder.summary
        command = self._command or (tuple(sys.orig_argv) if has_program else ())
        recorder.secrets.add_command(command)
        launch = Launched(recorder.secrets.hide_in_data(command), *self._git)
        if not run.launches or not launch.is_like(run.launches[-1]):
            recorder.write(launch)
        recorder.note_inputs(self._inputs)
        loaded = self._own_files()
        on_disk = digests({*run.sources, *loaded} - run.inputs)
        held = loaded if modules_are_inherited else {p: loaded[p] for p in loaded if p == _script()}
        recorder.expect_sources(on_disk | held)

    def _own_files(self) -> dict[str, str]:
        for name, module in list(sys.modules.items()):
            path = _script() if name == "__main__" else is_own(name) and file_of(module)
            if path:
                path, spec = os.path.abspath(path), module.__spec__
                if path not in self._loaded or self._specs.get(name, spec) is not spec:
                    self.note_loading([path])
                self._specs[name] = spec
        return dict(self._loaded)


def _script() -> str | None:
    path = getattr(sys.modules["__main__"], "__file__", None)
    is_users = path and path.endswith(".py") and not is_library_file(path)
    return os.path.abspath(str(path)) if is_users else None


def changes_since(run: RunSummary, number: int) -> list[str]:
    """What to say before a trial is replayed."""
    then = run.sources_of(number)
    now = digests(then.keys() - run.inputs)
    return [
        f"{run.name_of(path)} has changed since trial {number} ran, so the result may differ."
        for path in now
        if now[path] != then[path]
    ]
