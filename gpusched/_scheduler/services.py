"""What the scheduler and its attempts work with."""

from dataclasses import dataclass

from gpusched._process.launcher import Launcher
from gpusched._record.recorder import Recorder
from gpusched._scheduler.environment import Environments
from gpusched._scheduler.pool import Pool
from gpusched._scheduler.threads import Helper
from gpusched._scheduler.uploads import Uploads
from gpusched._study.adapter import StudyAdapter
from gpusched._values.settings import Settings


@dataclass(frozen=True)
class Services:
    settings: Settings
    recorder: Recorder
    pool: Pool
    launcher: Launcher
    environments: Environments
    study: StudyAdapter
    study_thread: Helper
    disk_thread: Helper
    uploads: Uploads
