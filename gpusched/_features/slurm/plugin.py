"""Keeps a run inside a Slurm job to the job's share of the machine."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched._devices.allocation import Allocation


def find_allocation() -> "Allocation | None":
    if not any(name.startswith("SLURM_") for name in os.environ):
        return None
    from gpusched._features.slurm.allocation import SlurmAllocation

    return SlurmAllocation(os.environ)
