"""The one place where features join a run. Each has a block here that imports and makes it.

It is imported before the user's script runs, so it loads Optuna only inside its functions.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

from gpusched._devices.allocation import Allocation
from gpusched._model.settings import Settings
from gpusched._study import compat

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._engine.protocols import Hook
    from gpusched._features.artifacts.store import Artifacts
    from gpusched._record.folder import RunFolder
    from gpusched._study.parts import Parts


Prepared = AbstractContextManager[Callable[["Parts"], "Hook"] | None]


def prepared_for(search: "Search", folder: "RunFolder") -> Iterator[Prepared]:
    """The features that act before the snapshot, or after the run.

    Each is entered in the caller's thread, where it may add to the search's extensions, callbacks
    and notices, or refuse the run. It gives what makes its hook, and is left when the call ends.
    """
    from gpusched._features.files.feature import shared_files
    from gpusched._features.trackers.feature import trackers
    from gpusched._tracing import layer

    shares_files = not layer.is_active()  # repeats have a layer each
    if search.settings.private and shares_files:
        from gpusched._features.files.private.feature import private_paths

        yield private_paths(search, folder)
    yield trackers(search)
    if search.settings.early_stop:
        from gpusched._features.early_stop.setup import early_stopping

        yield early_stopping(search, search.settings.early_stop)
    if not (search.settings.discard_state or search.runs_commands):
        from gpusched._features.state.hook import tracking_variables

        yield tracking_variables(search)
    if shares_files:  # after the variables, since it needs to know who holds each record
        yield shared_files(search)


def restore_variables(search: "Search", folder: "RunFolder", call: int, is_done: bool) -> None:
    """Brings back what the call did when it ran before. Raises SetupError if it cannot."""
    if not (search.settings.discard_state or search.runs_commands):
        from gpusched._features.state.results import restore

        work = search.work
        restore(work.objective, work.study, search.hooks.callbacks, folder, call, is_done)


def current_allocation() -> Allocation:
    if not any(name.startswith("SLURM_") for name in os.environ):
        return Allocation()
    from gpusched._features.slurm.allocation import SlurmAllocation

    return SlurmAllocation(os.environ)


def open_artifacts(settings: Settings) -> "Artifacts | None":
    """Opens the artifact store early, so that one which cannot be used refuses the run."""
    if settings.artifacts is None:
        return None
    from gpusched._features.artifacts.store import Artifacts

    return Artifacts(settings.artifacts)


def has_files_to_upload(folder: "RunFolder") -> bool:
    from gpusched._features.artifacts.uploads import UNSENT

    return any(
        any(each.path.glob(f"trials/*/{UNSENT}")) for each in [folder, *folder.later_studies()]
    )


def restore_private_paths(settings: Settings, folder: "RunFolder", call: int) -> None:
    """Under a layer: a repeat starts as the search's trials did, not from the winner's version."""
    if settings.private:
        from gpusched._features.files.private.feature import restore_originals

        restore_originals(settings.private, folder, call)


def hooks_for(parts: "Parts", artifacts: "Artifacts | None") -> Iterator["Hook"]:
    from gpusched._features.code_changes import CodeChanges
    from gpusched._features.control.server import Control
    from gpusched._study.storage.proxy import is_in_memory
    from gpusched._study.study_best import BestWatcher

    settings, recorder, pool, source = parts.settings, parts.recorder, parts.pool, parts.source
    study, study_thread, disk_thread = parts.study, parts.study_thread, parts.disk_thread
    add_job = None
    if (typed := recorder.summary.invocation) and typed.command == "queue":
        from gpusched._features.commands.queue import adding, jobs, waiting

        add_job = partial(adding.add_job, recorder, study, study_thread)
        if waits := jobs.JobFile.from_args(typed.args).waits:
            yield waiting.Waits(waits, study, recorder.summary, settings.rerun_failed)
    yield Control(parts.scheduler, recorder, pool, add_job)
    yield CodeChanges(parts)
    yield BestWatcher(study, recorder, study_thread)
    if not is_in_memory(compat.storage_of(study)):
        from gpusched._study.nodes.takeover import Takeover

        open_packed = artifacts.open_checkpoint if artifacts else None
        yield Takeover(recorder, source.predecessors, open_packed)
    if not settings.early_stop:
        from gpusched._features.early_stop.hint import SavingsHint

        yield SavingsHint(recorder, disk_thread)
    if settings.gpus_per_trial.elastic and pool.devices.chosen:
        from gpusched._features.elastic.hook import Elastic

        yield Elastic(settings, recorder, pool, disk_thread)
    uploads = None
    if artifacts:
        from gpusched._features.artifacts.uploads import Uploads

        def attach(number: int, attrs: dict[str, str]) -> None:
            study_thread.post(partial(source.attach, number, attrs))

        yield (uploads := Uploads(artifacts, recorder, attach))
    if settings.keep_checkpoints is not None:
        from gpusched._features.retention import Retention

        on_emptied = uploads.on_emptied if uploads else lambda number: None
        yield Retention(settings.keep_checkpoints, recorder, disk_thread, on_emptied)
