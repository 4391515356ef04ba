"""What a run has once it has started, for features to make their hooks from."""

import optuna
from msgspec import Struct

from gpusched._engine.isolation import Isolation
from gpusched._engine.mailbox import SerialThread
from gpusched._engine.pool import Pool
from gpusched._engine.scheduler import Scheduler
from gpusched._model.settings import Settings
from gpusched._record.recorder import Recorder
from gpusched._study.source import StudySource


class Parts(Struct, frozen=True):
    settings: Settings
    recorder: Recorder
    pool: Pool
    study: optuna.Study
    source: StudySource
    study_thread: SerialThread
    disk_thread: SerialThread
    isolation: Isolation
    scheduler: Scheduler
