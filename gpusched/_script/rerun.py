"""Runs a recorded program up to one of its `optimize` calls, on copies of its studies and files."""

import atexit
import os
import tempfile
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NoReturn

from gpusched._api.file_backup import WAY_OUT, protects_files, storage_files
from gpusched._model import features
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._script.command_session import CommandSession
from gpusched._study import compat
from gpusched._tracing import layer

if TYPE_CHECKING:
    from gpusched._study.replay_copies import MemoryCopy


class Rerun(ABC):
    """The call is the one that ran `trial`. Earlier calls only get their trials back.

    From its making on, what this process and its descendants write lands in a layer that is thrown
    away. Only the run folder is really written, once the call is reached.
    """

    command: str
    writes_to_run_folder = True

    def __init__(
        self,
        typed: Invocation,
        root: RunFolder,
        folder: RunFolder,
        run: RunSummary,
        trial: TrialSummary,
    ) -> None:
        self.session = CommandSession(typed, typed.flags | {"run_dir": root.path, "resume": True})
        self.session.rerun, self.session.shares_budget = self.command, False
        self.session.on_call, self.session.redirected = self._on_call, self._with_copy
        self._folder, self._run, self._trial = folder, run, trial
        self._root_path = str(root.path)
        self._copies: dict[object, MemoryCopy] = {}  # by their storages
        if trial.node:  # it runs as the trial's own node did
            self._folder = folder.nodes()[trial.node]
            self.session.root = RunFolder(root.path, self._folder.node)
        if protects_files():
            _enter_throwaway_layer()

    def _with_copy(self, study_keywords: dict[str, Any]) -> dict[str, Any]:
        """Gives the script a copy of its storage, as it was before the run's first trial.

        A script that counts the study's trials would otherwise skip its search.
        """
        from gpusched._study.replay_copies import MemoryCopy

        sizes = {self._run.calls[0].started.study_name: min(self._run.trials)}
        copy = MemoryCopy(study_keywords.get("storage"), study_keywords.get("study_name"), sizes)
        self._copies[copy.storage] = copy
        return study_keywords | {"storage": copy.storage}

    def _on_call(self, search: Any) -> bool:
        from gpusched._study.storage.journal_reading import restore
        from gpusched._study.storage.proxy import is_in_memory

        study, root = search.work.study, self._root_path
        if layer.is_active():
            layer.put_back([root])
        state, storage = self.session.state_of(study, search.settings), compat.storage_of(study)
        call = state.next_call or 0
        state.next_call = call + 1
        recorded = state.folder.summary().call_numbered(call)
        is_target = state.folder == self._folder and call == self._trial.call
        size = recorded.ended.study_size if recorded and recorded.ended and not is_target else None
        if storage in self._copies:
            self._copies[storage].grow(study, size)
        if is_in_memory(storage) and state.folder.journal.exists():
            restore(study, state.folder.journal, size)
        if recorded and not is_target:
            features.call_all("plugin", "restore_call", search, state.folder, call, True)
        if layer.is_active() and not is_target:  # the script may now read what those trials wrote
            layer.put_back(["/"])
        elif layer.is_active():
            features.call_all("plugin", "before_repeats", search.settings, self._folder, call)
            if self.writes_to_run_folder:
                layer.pass_through(root)
        if is_target:
            self._at_call(search)
        return True

    @abstractmethod
    def _at_call(self, search: Any) -> NoReturn:
        """Does the command's work, and ends the program. The study has all its trials by now."""


def show_storages_again(runs: list[RunSummary]) -> None:
    """Undoes, in the layer, the removal of the runs' databases and journals."""
    if layer.is_active():
        ends = "", "-wal", "-journal"
        layer.put_back([path + end for path in storage_files(runs) for end in ends])


def _enter_throwaway_layer() -> None:
    folder, pid = tempfile.mkdtemp(prefix="gpusched-layer-"), os.getpid()
    try:
        layer.enter(folder)
    except OSError as error:
        os.rmdir(folder)
        raise SetupError(
            "This command runs the program again, and cannot keep that from changing your files: "
            f"{error}. {WAY_OUT}"
        ) from None
    atexit.register(lambda: layer.discard() if os.getpid() == pid else None)
