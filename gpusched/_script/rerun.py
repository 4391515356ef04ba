"""Runs a recorded program up to one of its `optimize` calls, on copies of its studies."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NoReturn

from gpusched._model.events import Invocation
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._script.command_session import CommandSession
from gpusched._study import compat

if TYPE_CHECKING:
    from gpusched._study.replay_copies import MemoryCopy


class RerunSession(CommandSession, ABC):
    """The call is the one that ran `trial`. Earlier calls only get their trials back."""

    def __init__(
        self,
        typed: Invocation,
        root: RunFolder,
        folder: RunFolder,
        run: RunSummary,
        trial: TrialSummary,
    ) -> None:
        super().__init__(typed, typed.flags | {"run_dir": root.path, "resume": True})
        self._folder, self._run, self._trial = folder, run, trial
        self._copies: dict[object, MemoryCopy] = {}  # by their storages
        if trial.node:  # it runs as the trial's own node did
            self._folder = folder.nodes()[trial.node]
            self.root = RunFolder(root.path, self._folder.node)

    def begin_script(self) -> None:
        """It runs the script whether or not that had ended."""

    def end_script(self) -> None:
        """The search's record stays as it is."""

    def redirected(self, study_keywords: dict[str, Any]) -> dict[str, Any]:
        """Without the run's own trials, or a script that counts them would skip its search."""
        from gpusched._study.replay_copies import MemoryCopy

        sizes = {self._run.calls[0].started.study_name: min(self._run.trials)}
        copy = MemoryCopy(study_keywords.get("storage"), study_keywords.get("study_name"), sizes)
        self._copies[copy.storage] = copy
        return study_keywords | {"storage": copy.storage}

    def takes_over(self, search: Any) -> bool:
        from gpusched._study.storage.journal_reading import restore
        from gpusched._study.storage.proxy import is_in_memory

        study = search.work.study
        state, storage = self.state_of(study, search.settings), compat.storage_of(study)
        call = state.next_call or 0
        state.next_call = call + 1
        recorded = state.folder.summary().call_numbered(call)
        is_target = state.folder == self._folder and call == self._trial.call
        size = recorded.ended.study_size if recorded and recorded.ended and not is_target else None
        if storage in self._copies:
            self._copies[storage].grow(study, size)
        if is_in_memory(storage) and state.folder.journal.exists():
            restore(study, state.folder.journal, size)
        if is_target:
            self._at_call(search)
        return True

    @abstractmethod
    def _at_call(self, search: Any) -> NoReturn:
        """The study has all its trials."""
