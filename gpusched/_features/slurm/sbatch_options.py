"""The options that sbatch is given, and how they stand to the user's SBATCH_ variables.

sbatch lets a variable beat an #SBATCH line, and its command line beat both. So the options go on
the command line as well as into the job script.
"""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpusched._features.slurm.flags import SlurmFlags
from gpusched._model.errors import SetupError
from gpusched._model.settings import Settings

GPU_OPTIONS = "--gres -G --gpus --gpus-per-node --gpus-per-task --gpus-per-socket"
_CPU_OPTIONS = "-c --cpus-per-task --cpus-per-gpu --exclusive"
_SECONDS_TO_CLOSE = 20  # after the trials' grace: to store their states and requeue the job
_LATEST_SIGNAL = 65_535

# These would add to our options or clash with them, so sbatch gets them only as options.
_GPU_VARIABLES = {
    "SBATCH_GRES": "--gres",
    "SBATCH_GPUS": "--gpus",
    "SBATCH_GPUS_PER_NODE": "--gpus-per-node",
    "SBATCH_GPUS_PER_TASK": "--gpus-per-task",
    "SBATCH_GPUS_PER_SOCKET": "--gpus-per-socket",
}
_CPUS_PER_GPU = "SBATCH_CPUS_PER_GPU"


def options_from_variables(
    slurm: SlurmFlags, flags: Mapping[str, object], environment: Mapping[str, str]
) -> list[str]:
    """The GPUs and CPUs that variables ask for, where the command's own flags do not."""
    clusters = environment.get("SBATCH_CLUSTERS")
    if clusters and clusters != environment.get("SLURM_CLUSTERS"):
        raise SetupError(
            "SBATCH_CLUSTERS is set. Set SLURM_CLUSTERS instead, so that every command finds the "
            "jobs."
        )
    if "cpu_slots" in flags:
        return []
    options = []
    if "gpus" not in flags and not slurm.has_option(GPU_OPTIONS):
        asked = _gpu_variables(environment)
        options += [f"{_GPU_VARIABLES[name]}={environment[name]}" for name in asked]
    if environment.get(_CPUS_PER_GPU) and not slurm.has_option(_CPU_OPTIONS):
        options.append(f"--cpus-per-gpu={environment[_CPUS_PER_GPU]}")
    return options


def without_clashing_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Leaves out the variables that no option on sbatch's command line could undo."""
    clashing = {*_gpu_variables(environment), _CPUS_PER_GPU, "SBATCH_WAIT"}
    return {name: value for name, value in environment.items() if name not in clashing}


def _gpu_variables(environment: Mapping[str, str]) -> list[str]:
    names = [name for name in _GPU_VARIABLES if environment.get(name)]
    return [name for name in names if name != "SBATCH_GRES" or "gpu" in environment[name]]


def resources(slurm: SlurmFlags, settings: Settings) -> list[str]:
    """The GPUs and CPUs that each job asks for, unless --sbatch does."""
    asked, slots = [], settings.cpu_slots or 1
    if not settings.cpu_slots and not slurm.has_option(GPU_OPTIONS):
        if not isinstance(settings.gpus, int):
            raise SetupError("With --slurm-nodes, --gpus is a count for each node, as in --gpus 8.")
        asked.append(f"--gres=gpu:{settings.gpus}")
    if isinstance(settings.gpus, int):
        slots = settings.gpus * (settings.per_gpu if isinstance(settings.per_gpu, int) else 1)
    return asked if slurm.has_option(_CPU_OPTIONS) else [*asked, f"--cpus-per-task={slots}"]


def warning_seconds(settings: Settings) -> int:
    """How long before its time limit a node is told to stop."""
    return min(math.ceil(settings.grace) + _SECONDS_TO_CLOSE, _LATEST_SIGNAL)


def sbatch_options(
    folder: Path, slurm: SlurmFlags, settings: Settings, indices: Sequence[int]
) -> list[tuple[str, ...]]:
    """The words of each #SBATCH line. The user's come last, since the later of two wins."""
    whole = list(indices) == list(range(slurm.slurm_nodes))
    own = [
        "--job-name=" + re.sub(r"[^\w.-]+", "-", folder.name, flags=re.ASCII),
        "--array=" + (f"0-{slurm.slurm_nodes - 1}" if whole else ",".join(map(str, indices))),
        "--nodes=1",
        *resources(slurm, settings),
        "--requeue",
        f"--signal=B:USR1@{warning_seconds(settings)}",
        "--export=ALL",
        "--output=/dev/null",
    ]
    return [*((option,) for option in own), *slurm.sbatch]
