"""A run inside a Slurm job. Without cgroups, only the job's variables keep it to its share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpusched._devices.allocation import Allocation
from gpusched._devices.mask import in_bus_order
from gpusched._model.assignment import MASK
from gpusched._model.devices import Gpu
from gpusched._worker import patches

# Slurm sets these in whatever it starts. A login by ssh to a job's node gets SLURM_JOB_ID alone.
_STARTED_BY_SLURM = {"SLURM_CPUS_ON_NODE", "SLURM_JOB_NODELIST", "SLURM_JOB_NAME", "SLURM_STEP_ID"}

_hiding_ends: list[Callable[[], bool]] = []


class SlurmAllocation(Allocation):
    job_kind, gpu_request = "Slurm job", "--gres=gpu:N"

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._tasks = environment.get("SLURM_NTASKS")
        self.is_requeued = environment.get("SLURM_RESTART_COUNT", "0") != "0"
        if "SLURM_JOB_ID" in environment:
            self.gpu_numbers, self.cpus = _gpu_numbers(environment), _cpus(environment)
            self.repeats_term = True

    def gpus_among(self, gpus: Sequence[Gpu]) -> list[Gpu] | None:
        if not self.gpu_numbers:
            return None if self.gpu_numbers is None else []
        wanted, present = set(map(int, self.gpu_numbers.split(","))), in_bus_order(gpus)
        cgroups_hide_others = len(present) <= len(wanted) or max(wanted) >= len(present)
        if cgroups_hide_others or any(gpu.mig_enabled for gpu in gpus):  # Slurm numbers MIG too
            return None
        return [gpu for number, gpu in enumerate(present) if number in wanted]

    def trial_variables(self, width: int) -> dict[str, str]:
        """Lightning takes a trial for one of srun's ranks, except in a job with this name."""
        is_misled = self._tasks is not None and (self._tasks != "1" or width > 1)
        return {"SLURM_JOB_NAME": "interactive"} if is_misled else {}

    def hide_tasks_until(self, is_over: Callable[[], bool]) -> None:
        """A Trainer made for the trials must start its own ranks, and not wait for srun's."""
        if self._tasks is not None:
            _hiding_ends[:] = [is_over]
            patches.enable_here("slurm")


def hide_tasks(module: Any) -> None:
    """Patches Lightning in the script's process, until its search begins."""
    environment, detect = module.SLURMEnvironment, module.SLURMEnvironment.detect
    environment.detect = staticmethod(lambda: _hiding_ends[0]() and detect())


def _gpu_numbers(environment: Mapping[str, str]) -> str | None:
    """The node's own numbers for the GPUs of this step or job."""
    numbers = environment.get("SLURM_STEP_GPUS") or environment.get("SLURM_JOB_GPUS")
    if numbers and all(number.isdigit() for number in numbers.split(",")):
        return numbers
    has_gpus = numbers or MASK in environment or "SLURM_GPUS_ON_NODE" in environment
    return None if has_gpus or _STARTED_BY_SLURM.isdisjoint(environment) else ""


def _cpus(environment: Mapping[str, str]) -> int | None:
    """A batch script has all of the job's CPUs on its node, and a step's task has its own."""
    names = ["SLURM_CPUS_PER_TASK"] * ("SLURM_STEP_ID" in environment) + ["SLURM_CPUS_ON_NODE"]
    counts = (environment.get(name, "") for name in [*names, "SLURM_CPUS_PER_TASK"])
    return next((int(count) for count in counts if count.isdecimal() and int(count)), None)
