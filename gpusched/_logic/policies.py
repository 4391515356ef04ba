"""From the settings to the policy that places a run's trials on GPUs."""

from collections.abc import Sequence

from gpusched._logic.declared import DeclaredPacking
from gpusched._logic.measured import MeasuredPacking
from gpusched._logic.placement import Policy
from gpusched._values.devices import Gpu
from gpusched._values.settings import Settings


def policy_for(settings: Settings, gpus: Sequence[Gpu]) -> Policy:
    if settings.per_gpu == "auto":
        return MeasuredPacking(gpus, settings.gpu_memory or 0)
    return DeclaredPacking(gpus, settings.per_gpu, settings.gpu_memory or 0)
