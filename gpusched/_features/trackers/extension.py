"""The part that runs in every trial's process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from gpusched._worker import patches


class PatchLibraries:
    @contextmanager
    def around(self, trial: object) -> Iterator[None]:
        if "SLURM_PROCID" in os.environ:  # Libraries take srun's number of the task for a rank.
            os.environ["SLURM_PROCID"] = os.environ.get("RANK", "0")
        patches.enable("trackers")
        yield
