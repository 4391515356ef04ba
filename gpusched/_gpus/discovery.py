"""From the settings and this machine to the devices of a run."""

import os
from dataclasses import dataclass, field

from gpusched._gpus.probe import NoDriver, Probe
from gpusched._logic import mask
from gpusched._logic.placement import CpuSlots, Lease, Policy, WholeGpus
from gpusched._logic.selection import select_gpus
from gpusched._values.devices import Gpu, Inventory
from gpusched._values.events import Notice
from gpusched._values.settings import Settings
from gpusched._values.units import counted
from gpusched._worker.threads import usable_cpus


@dataclass
class Devices:
    policy: Policy
    chosen: list[Gpu] = field(default_factory=list)
    machine: tuple[Gpu, ...] = ()
    by_index: bool = False
    notices: list[Notice] = field(default_factory=list)

    def close(self) -> None:
        """The run is over."""

    def variables(self, lease: Lease) -> dict[str, str]:
        """What a trial's environment needs to hold for it to keep to its lease."""
        return mask.variables_for(lease.gpus, self.machine, self.by_index)


def within_mask(inventory: Inventory, probe: Probe) -> tuple[list[Gpu], list[Notice]]:
    """The GPUs that the inherited CUDA_VISIBLE_DEVICES leaves."""
    gpus, inherited = inventory.gpus, os.environ.get(mask.MASK)
    if inherited is None:
        return list(gpus), []
    notices = []
    if mask.order_is_unknown(gpus, os.environ):
        if (uuids := probe.visible_to_cuda()) is not None:
            return [gpu for uuid in uuids for gpu in gpus if gpu.uuid == uuid], []
        text = (
            f"The GPUs differ and CUDA could not be asked for its order, so {mask.MASK}="
            f"{inherited} is read in PCI bus order. Set {mask.ORDER}=PCI_BUS_ID, or use UUIDs."
        )
        notices.append(Notice(text, warning=True))
    return mask.visible(mask.in_bus_order(gpus), inherited), notices


def discover(settings: Settings, probe: Probe) -> Devices:
    if settings.cpu_slots:
        return Devices(CpuSlots(settings.cpu_slots))
    try:
        inventory = probe.inventory()
    except NoDriver:
        if settings.gpus is not None:
            raise
        slots = usable_cpus()
        text = f"This machine has no NVIDIA driver, so trials run on {counted(slots, 'CPU slot')}."
        return Devices(CpuSlots(slots), notices=[Notice(text)])
    visible, notices = within_mask(inventory, probe)
    chosen = select_gpus(settings.gpus or "all", inventory.gpus, visible, os.environ.get(mask.MASK))
    if not isinstance(settings.gpus, tuple):
        notices += [
            Notice(f"{gpu.label} is left out: {gpu.problem}.", warning=True)
            for gpu in visible
            if gpu.problem
        ]
    by_index = settings.gpu_ids == "index" or (
        settings.gpu_ids == "auto" and mask.indices_are_safe(inventory.gpus, os.environ)
    )
    return Devices(WholeGpus(len(chosen)), chosen, inventory.gpus, by_index, notices)
