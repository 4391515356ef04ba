"""CUDA_VISIBLE_DEVICES, read and written as CUDA does. NVML itself ignores the variable."""

import os
import re
from collections.abc import Mapping, Sequence

from gpusched._model.assignment import MASK, ORDER
from gpusched._model.devices import Gpu


def in_bus_order(gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that CUDA numbers, in the order of CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    numbered = [gpu for gpu in gpus if not gpu.forbidden and gpu.instance is None]
    if all(gpu.pci_bus_id for gpu in numbered):
        numbered.sort(key=lambda gpu: (gpu.pci_bus_id or "").upper())
    return numbered


def order_is_unknown(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> bool:
    """Whether the inherited mask counts unlike GPUs fastest first, which NVML cannot follow."""
    models = {(gpu.name, gpu.total_memory) for gpu in gpus if gpu.name and gpu.instance is None}
    by_index = re.match(r"\s*\+?\d", environment.get(MASK, ""))
    return bool(by_index) and len(models) > 1 and environment.get(ORDER) != "PCI_BUS_ID"


def with_instances(chosen: Sequence[Gpu], gpus: Sequence[Gpu]) -> list[Gpu]:
    """Replaces each GPU that is split by MIG with its instances."""
    found: list[Gpu] = []
    for gpu in chosen:
        parts = [part for part in gpus if part.index == gpu.index and part.instance is not None]
        found += parts if parts and gpu.instance is None else [gpu]
    return found


def visible(gpus: Sequence[Gpu], mask: str) -> list[Gpu]:
    """The GPUs that a mask shows. An invalid entry ends the list, and a repeat empties it."""
    numbered = in_bus_order(gpus)
    by_uuid = mask.lstrip().startswith(("GPU-", "MIG-"))
    chosen: list[Gpu] = []
    for entry in map(str.strip, mask.split(",")):
        if by_uuid:
            matches = [
                g for g in gpus if entry == g.old_name or (entry and g.uuid.startswith(entry))
            ]
        else:
            digits = re.match(r"\+?(\d+)", entry)
            matches = list(numbered[int(digits[1]) :][:1]) if digits else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return list(dict.fromkeys(with_instances(chosen, gpus)))


def mps_is_running() -> bool:
    """Whether the user runs NVIDIA's Multi-Process Service. gpusched never starts it."""
    folder = os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"
    return os.path.exists(os.path.join(folder, "control"))


def indices_are_safe(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> bool:
    """Whether nvidia-smi's numbers mean the same to CUDA. Some libraries accept only numbers."""
    return (
        all(gpu.uuid and gpu.pci_bus_id and not gpu.mig_enabled for gpu in gpus)
        and not any(gpu.problem for gpu in gpus)
        and in_bus_order(gpus) == list(gpus)
        and "CUDA_MPS_PIPE_DIRECTORY" not in environment
        and not any(process.kind == "mps" for gpu in gpus for process in gpu.processes or ())
    )


def variables_for(uuids: Sequence[str], gpus: Sequence[Gpu], by_index: bool) -> dict[str, str]:
    """The variables that show a trial exactly these GPUs."""
    if not by_index or any(uuid.startswith("MIG-") for uuid in uuids):
        return {MASK: ",".join(uuids)}
    numbers = {gpu.uuid: number for number, gpu in enumerate(in_bus_order(gpus))}
    return {MASK: ",".join(str(numbers[uuid]) for uuid in uuids), ORDER: "PCI_BUS_ID"}
