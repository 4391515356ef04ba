"""What a run has once it has started, for features to make their hooks from."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager

import optuna
from msgspec import Struct

from gpusched._engine.isolation import Isolation
from gpusched._engine.mailbox import SerialThread
from gpusched._engine.pool import Pool
from gpusched._engine.protocols import Hook
from gpusched._engine.scheduler import Scheduler
from gpusched._model.settings import Settings
from gpusched._record.recorder import Recorder
from gpusched._study.nodes.takeover import OpenPacked
from gpusched._study.source import StudySource


class Parts(Struct):
    settings: Settings
    recorder: Recorder
    pool: Pool
    study: optuna.Study
    source: StudySource
    study_thread: SerialThread
    disk_thread: SerialThread
    isolation: Isolation
    scheduler: Scheduler
    # A feature sets these while it makes its hook, for the hooks that are made after it.
    add_job: Callable[[Scheduler, str], Awaitable[str]] | None = None  # to a live queue
    open_packed: OpenPacked | None = None
    on_emptied: Callable[[int], None] = lambda number: None  # the trial's checkpoint was emptied


HookMaker = Callable[[Parts], Hook]
# It is entered in the caller's thread before the script's process is copied, and left when the call
# ends. It may add to the search's extensions, callbacks and notices, or refuse the run.
Prepared = AbstractContextManager[HookMaker | None]
