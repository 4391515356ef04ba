"""One Slurm job's part in a study."""

import dataclasses
import os
import time
from collections import Counter
from typing import Any

from gpusched._features.slurm.job_files import JobSpec
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._model.settings import BUDGET
from gpusched._record.folder import RunFolder
from gpusched._script.command_session import CommandSession
from gpusched._script.joining import check_same_study, identity_for, occupy

_SECONDS_FOR_PREDECESSOR = 120.0  # a requeued job may still be ending on its last node


class NodeSession(CommandSession):
    def __init__(
        self, typed: Invocation, spec: JobSpec, node: RunFolder, rerun_failed: bool
    ) -> None:
        self._node, self._trials_before = node, spec.trials_before
        self._asked: Counter[str] = Counter()
        super().__init__(typed, typed.flags | {"run_dir": node.path})
        self._occupy_folder()
        self.resume_if_begun(node)
        self.flags["rerun_failed"] = rerun_failed and self.settings.resume
        self.flags["accept_changes"] = True  # The submitter has checked the code.
        self.changed_budget = set(BUDGET)  # the spec has the latest
        for text in spec.warnings:
            self.warn(text)

    def _occupy_folder(self) -> None:
        identity = identity_for(self.study_flags)
        deadline = time.monotonic() + _SECONDS_FOR_PREDECESSOR
        assert identity
        check_same_study(RunFolder(self._node.path), identity)
        while not occupy(self._node, identity):
            if time.monotonic() > deadline:
                raise SetupError(f"{self._node.home} is in use by another job of this study.")
            time.sleep(1)

    def shares_budget(self) -> bool:
        return True

    def adjust(self, search: Any) -> None:
        """A number of trials is for all nodes together, whether a flag or the script gives it."""
        settings, name = search.settings, search.work.study.study_name
        if settings.n_trials is not None:
            self._asked[name] += settings.n_trials
            before = self._trials_before if name == self.study_flags.study_name else 0
            total = before + self._asked[name]
            search.settings = dataclasses.replace(settings, n_trials=None, total_trials=total)


def check_journal(typed: Invocation) -> None:
    """The submitter has made it. A node that made its own would run the study a second time."""
    storage = typed.flags["storage"]
    if "://" not in storage and not os.path.exists(storage):
        raise SetupError(f"It cannot see the journal {storage}. Put it on a shared file system.")
