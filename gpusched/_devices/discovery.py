"""Finds the devices of a run, from its settings and this machine."""

import os
from collections.abc import Iterator

import psutil
from msgspec import Struct, field
from msgspec.structs import replace

from gpusched._devices import mask
from gpusched._devices.allocation import Allocation
from gpusched._devices.claims import Claims, holder_of
from gpusched._devices.cuda import with_own_context
from gpusched._devices.mask import mps_is_running
from gpusched._devices.probe import NoDriver, Probe
from gpusched._devices.script_memory import REMEDY, ScriptMemory
from gpusched._devices.selection import large_enough, places_in, select_gpus
from gpusched._model.assignment import MASK, ORDER
from gpusched._model.devices import Gpu, Inventory
from gpusched._model.errors import SetupError
from gpusched._model.events import Notice
from gpusched._model.settings import Settings
from gpusched._model.units import counted, show_size
from gpusched._placement.allocator import policy_for
from gpusched._placement.multi_gpu import Distances, check_width, in_groups, widest
from gpusched._placement.occupancy import on_idle
from gpusched._placement.policy import CpuSlots, Grant, Policy
from gpusched._worker.thread_pools import usable_cpus


class Devices(Struct):
    policy: Policy
    allocation: Allocation
    chosen: list[Gpu] = []
    machine: tuple[Gpu, ...] = ()
    by_index: bool = False
    notices: list[Notice] = []
    spares: list[Gpu] = []  # can replace the chosen under --gpus N
    claims: Claims = field(default_factory=Claims)
    script: ScriptMemory = field(default_factory=ScriptMemory)
    distances: Distances = {}

    def close(self) -> None:
        self.claims.close()

    def variables(self, grant: Grant) -> dict[str, str]:
        """What a trial's environment needs to hold for it to keep to its grant."""
        return mask.variables_for(grant.gpus, self.machine, self.by_index)


def within_mask(
    inventory: Inventory, probe: Probe, allocation: Allocation
) -> tuple[list[Gpu], list[Notice]]:
    """The GPUs that the allocation and the inherited CUDA_VISIBLE_DEVICES leave."""
    given = allocation.gpus_among(inventory.gpus)
    if given is None:
        return _unmasked(inventory.gpus, probe)
    if os.environ.get(MASK) in (None, allocation.gpu_numbers):
        return given, []  # the job's mask is in bus order, whatever order CUDA has
    visible, notices = _unmasked(inventory.gpus, probe)
    return [gpu for gpu in visible if gpu in given], notices


def _unmasked(gpus: tuple[Gpu, ...], probe: Probe) -> tuple[list[Gpu], list[Notice]]:
    inherited = os.environ.get(MASK)
    if inherited is None:
        return places_in(gpus), []
    notices = []
    if mask.order_is_unknown(gpus, os.environ):
        if (uuids := probe.visible_to_cuda()) is not None:
            shown = [gpu for uuid in uuids for gpu in gpus if gpu.uuid == uuid]
            return mask.with_instances(shown, gpus), []
        text = (
            f"The GPUs differ and CUDA could not be asked for its order, so {MASK}="
            f"{inherited} is read in PCI bus order. Set {ORDER}=PCI_BUS_ID, or use UUIDs."
        )
        notices.append(Notice(text, warning=True))
    return mask.visible(gpus, inherited), notices


def discover(settings: Settings, probe: Probe, allocation: Allocation) -> Devices:
    """Chooses the run's devices. It claims none: that is done when a trial is placed."""
    width = settings.gpus_per_trial
    if settings.cpu_slots:
        if settings.per_gpu not in (None, 1) or settings.gpu_memory:
            option = "--gpu-memory (gpu_memory=)" if settings.gpu_memory else "--per-gpu (per_gpu=)"
            raise SetupError(f"{option} shares GPUs, and --cpu-slots uses none. Give one of them.")
        return Devices(CpuSlots(settings.cpu_slots), allocation)
    needs_gpus = settings.gpus is not None or settings.gpu_memory or width.least > 1
    if allocation.gpu_numbers == "" and not needs_gpus:
        return _on_cpus(f"This {allocation.job_kind} was given no GPU", allocation)
    try:
        inventory = probe.inventory()
    except NoDriver:
        if needs_gpus or allocation.gpu_numbers:
            raise
        return _on_cpus("This machine has no NVIDIA driver", allocation)
    script = _script_memory(inventory.gpus)
    inventory = replace(inventory, gpus=script.named_in(inventory.gpus))
    visible, notices = within_mask(inventory, probe, allocation)
    allowed = select_gpus(settings.gpus or "all", inventory.gpus, visible, allocation.why_hidden())
    if not isinstance(settings.gpus, tuple):
        notices += [_left_out(gpu, gpu.problem) for gpu in visible if gpu.problem]
    count = settings.gpus if isinstance(settings.gpus, int) else None
    fitting = large_enough(allowed, settings.gpu_memory or 0, count or 1)
    notices += [
        _left_out(gpu, f"its {show_size(gpu.capacity)} is less than --gpu-memory")
        for gpu in allowed
        if gpu not in fitting and not count
    ]
    unclaimed = [gpu for gpu in fitting if not holder_of(gpu.uuid)]  # by another of its runs
    held = {g: why for g in unclaimed if (why := script.obstacle(g, settings.gpu_memory or 0))}
    fitting = [gpu for gpu in fitting if gpu not in held]
    if held and len(fitting) < (count or 1):
        causes = "; ".join(f"{gpu.label} cannot be used: {why}" for gpu, why in held.items())
        raise SetupError(f"{causes}. {REMEDY}")
    notices += [_left_out(gpu, why) for gpu, why in held.items() if not count]
    if ambiguity := script.ambiguity():
        notices.append(Notice(ambiguity))
    freest = _freest(fitting, count, width.most, inventory) if count else fitting
    chosen = [gpu for gpu in fitting if gpu in freest]
    if remark := check_width(width, chosen):
        notices.append(Notice(remark))
    by_index = settings.gpu_ids == "index" or (
        settings.gpu_ids == "auto"
        and mask.indices_are_safe(inventory.gpus, os.environ)
        and not mps_is_running()
    )
    notices += _packing_notices(settings, chosen)
    spares = [gpu for gpu in fitting if gpu not in freest]
    if width.most > 1:
        spares = [spare for spare in spares if all(spare.name == gpu.name for gpu in chosen)]
    policy = policy_for(settings, chosen, inventory.distances)
    return Devices(
        policy,
        allocation,
        chosen,
        inventory.gpus,
        by_index,
        notices,
        spares,
        script=script,
        distances=inventory.distances,
    )


def _script_memory(gpus: tuple[Gpu, ...]) -> ScriptMemory:
    return ScriptMemory(
        os.getpid(),
        gpus,
        helpers=[child.pid for child in psutil.Process().children(recursive=True)],
        contexts=[gpu.uuid for gpu in with_own_context(gpus)],
        local=psutil.pids(),
    )


def _on_cpus(why: str, allocation: Allocation) -> Devices:
    slots = usable_cpus(allocation.cpus)
    text = f"{why}, so trials run on {counted(slots, 'CPU slot')}."
    return Devices(CpuSlots(slots), allocation, notices=[Notice(text)])


def _freest(gpus: list[Gpu], count: int, width: int, inventory: Inventory) -> list[Gpu]:
    taken = {gpu.uuid: _how_taken(gpu) for gpu in gpus}
    ranked, width = sorted(gpus, key=lambda gpu: taken[gpu.uuid]), min(width, count)
    if width == 1:
        return ranked[:count]
    free = [gpu for gpu in ranked if not taken[gpu.uuid][0]]
    enough = len(free) >= count and widest(free) >= width
    return in_groups(free if enough else ranked, count, width, inventory.distances)


def _left_out(gpu: Gpu, reason: str) -> Notice:
    return Notice(f"{gpu.label} is left out: {reason}.", warning=True)


def _how_taken(gpu: Gpu) -> tuple[bool, int]:
    """A key that sorts the freest GPU first. A few MiB more or less do not change the order."""
    others = on_idle(gpu, os.getpid())
    taken = others.busy or (gpu.exclusive and others.computing) or bool(holder_of(gpu.uuid))
    return taken, -round((gpu.free_memory or 0) / 2**28)


def _packing_notices(settings: Settings, gpus: list[Gpu]) -> Iterator[Notice]:
    if settings.per_gpu == "auto":
        yield Notice("--per-gpu auto starts with one trial a GPU, and adds more while that pays.")
    if settings.per_gpu == 1 or not (settings.per_gpu or settings.gpu_memory):
        return
    for gpu in gpus:
        if gpu.exclusive:
            yield Notice(f"{gpu.label} runs one trial at a time: it is in exclusive-process mode.")
        elif settings.gpu_memory and gpu.capacity is None:
            text = f"{gpu.label} does not tell its memory, so only --per-gpu can pack it."
            yield Notice(text, warning=True)
