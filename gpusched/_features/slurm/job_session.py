"""One Slurm job's part in a study."""

import dataclasses
import os
import time
from collections import Counter
from typing import Any

from gpusched._features.slurm.job_files import JobSpec, edited_files
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._model.settings import BUDGET, StudyFlags
from gpusched._record.folder import RunFolder
from gpusched._script.command_session import CommandSession
from gpusched._script.joining import check_same_study, identity_for, occupy

_SECONDS_FOR_PREDECESSOR = 120.0  # a requeued job may still be ending on its last node


def node_session(
    typed: Invocation, spec: JobSpec, node: RunFolder, rerun_failed: bool
) -> CommandSession:
    session = CommandSession(typed, typed.flags | {"run_dir": node.path})
    asked: Counter[str] = Counter()

    def share_trials(search: Any) -> None:
        """A number of trials is for all nodes together, whether a flag or the script gives it."""
        settings, name = search.settings, search.work.study.study_name
        if settings.n_trials is not None:
            asked[name] += settings.n_trials
            before = spec.trials_before if name == session.study_flags.study_name else 0
            total = before + asked[name]
            search.settings = dataclasses.replace(settings, n_trials=None, total_trials=total)

    _occupy_folder(node, session.study_flags)
    session.resume_if_begun(node)
    session.flags["rerun_failed"] = rerun_failed and session.settings.resume
    _refuse_later_edits(node, spec)
    session.flags["accept_changes"] = True  # The submitter has checked those before.
    session.changed_budget = set(BUDGET)  # the spec has the latest
    session.shares_budget, session.on_call = True, share_trials
    for text in spec.warnings:
        session.warn(text)
    return session


def _refuse_later_edits(node: RunFolder, spec: JobSpec) -> None:
    """A job may start hours after the others, and must run the code that they have run."""
    for path, digest in edited_files(node).items():
        if digest != spec.accepted.get(path):
            raise SetupError(
                f"{os.path.relpath(path)} was edited after other trials had run it. Undo the edit "
                "and resume. To rank trials of both versions together, add --accept-changes."
            )


def _occupy_folder(node: RunFolder, flags: StudyFlags) -> None:
    identity = identity_for(flags)
    deadline = time.monotonic() + _SECONDS_FOR_PREDECESSOR
    assert identity
    check_same_study(RunFolder(node.path), identity)
    while not occupy(node, identity):
        if time.monotonic() > deadline:
            raise SetupError(f"{node.home} is in use by another job of this study.")
        time.sleep(1)


def check_journal(typed: Invocation) -> None:
    """The submitter has made it. A node that made its own would run the study a second time."""
    storage = typed.flags["storage"]
    if "://" not in storage and not os.path.exists(storage):
        raise SetupError(f"It cannot see the journal {storage}. Put it on a shared file system.")
