"""Lightning takes its rank, and the name of a log folder, from the job that the script runs in."""

from typing import Any


def use_trials_rank(module: Any) -> None:
    """The rank is read once, at import, which may have been in the script's process."""
    module.rank_zero_only.rank = module._get_rank() or 0


def ignore_job_id(module: Any) -> None:
    """The default logger would write to `version_<job id>` in every trial."""
    module.SLURMEnvironment.job_id = staticmethod(lambda: None)
