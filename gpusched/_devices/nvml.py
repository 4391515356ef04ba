"""Every NVML call. Runs in a process of its own, which answers one line with one line.

A failing GPU can hang NVML for good, and only a process can be abandoned. It also keeps the
driver's threads and descriptors out of the snapshot that trials are forked from.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

import msgspec
import pynvml
from msgspec.structs import replace

from gpusched._devices.cuda import visible_to_cuda
from gpusched._devices.host import user_name
from gpusched._devices.mask import mps_is_running
from gpusched._devices.probe import Answer
from gpusched._model.devices import Gpu, GpuProcess, Inventory

_FATAL = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "NVML says the GPU is lost; it needs a reset or a reboot",
    pynvml.NVML_ERROR_RESET_REQUIRED: "NVML says the GPU requires a reset",
}
_PROBLEMS = _FATAL | {
    pynvml.NVML_ERROR_NO_PERMISSION: "NVML says this user has no permission to use it"
}
# NVIDIA's Xid catalogue answers these with a reset or a restart (48 and 74 as a rule). It lists 109
# too, but a program's endless kernel causes that one, and NVIDIA's Kubernetes plugin passes it.
_FATAL_XIDS = {46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}
_NVML_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)


def _optional(query: Callable[..., Any], *args: object) -> Any:
    try:
        return query(*args)
    except _NVML_ERRORS:
        return None


def _processes(handle: object) -> tuple[GpuProcess, ...] | None:
    found: list[GpuProcess] = []
    for kind, word in [("compute", "Compute"), ("graphics", "Graphics"), ("mps", "MPSCompute")]:
        name = f"nvmlDeviceGet{word}RunningProcesses"
        rows = _optional(getattr(pynvml, name), handle)
        if rows is None and hasattr(pynvml, f"{name}_v2"):
            rows = _optional(getattr(pynvml, f"{name}_v2"), handle)
        if rows is None and kind == "compute":
            return None
        found += [GpuProcess(r.pid, kind, r.usedGpuMemory, _owner(r.pid)) for r in rows or ()]
    return tuple(found)


def _owner(pid: int) -> str | None:
    try:
        return user_name(os.stat(f"/proc/{pid}").st_uid)
    except OSError:
        return None


def _with_readings(gpu: Gpu, handle: object) -> Gpu:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    detail = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return replace(
        gpu,
        total_memory=memory.total if memory and memory.total else None,
        free_memory=memory.free if memory and memory.total else None,
        reserved_memory=detail.reserved if detail else None,
        utilization=rates.gpu if rates else None,
        energy=_optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle),
        processes=_processes(handle),
    )


def _instances(parent: Gpu, handle: object) -> Iterator[Gpu]:
    """Lists the MIG instances anew each time, since their handles go stale after a change."""
    for number in range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        part = _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, number)
        if part is None or not (own_uuid := _optional(pynvml.nvmlDeviceGetUUID, part)):
            continue
        gi = _optional(pynvml.nvmlDeviceGetGpuInstanceId, part)
        ci = _optional(pynvml.nvmlDeviceGetComputeInstanceId, part)
        known = Gpu(
            parent.index,
            own_uuid,
            _optional(pynvml.nvmlDeviceGetName, part) or parent.name,
            parent.pci_bus_id,
            problem=parent.problem,
            fatal=parent.fatal,
            instance=number,
            old_name=f"MIG-{parent.uuid}/{gi}/{ci}",
        )
        yield _with_readings(known, part)


def _distance(first: object, second: object) -> int | None:
    """-1 for NVLink, or else NVML's level: board, PCIe switch, host bridge, NUMA node, machine."""
    link = _optional(
        pynvml.nvmlDeviceGetP2PStatus, first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    )
    if link == pynvml.NVML_P2P_STATUS_OK:
        return -1
    level: int | None = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, first, second)
    return level


class Driver:
    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._version = _optional(pynvml.nvmlSystemGetDriverVersion)
        # Kept from the start: a look-up can fail for every GPU once one of them is lost.
        self._handles: dict[int, Any] = {}
        self._known = [Gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        self._events = _optional(pynvml.nvmlEventSetCreate)
        self._faults: dict[str, str] = {}
        self._distances: dict[str, dict[str, int]] | None = None

    def inventory(self) -> Inventory:
        self._collect_xids()
        gpus = []
        for gpu in map(self._sample, range(len(self._known))):
            parts = list(_instances(gpu, self._handles[gpu.index])) if gpu.mig_enabled else []
            if gpu.mig_enabled and not (parts or gpu.problem):
                gpu = replace(gpu, problem="MIG is on, and it has no instance that we may use")
            gpus += [gpu, *parts]
        if self._distances is None:
            self._distances = self._measure_distances()
        return Inventory(self._version, tuple(gpus), self._distances)

    def _measure_distances(self) -> dict[str, dict[str, int]]:
        handles = {self._known[index].uuid: handle for index, handle in self._handles.items()}
        distances: dict[str, dict[str, int]] = {name: {} for name in handles}
        for first, second in combinations(handles, 2):
            if (distance := _distance(handles[first], handles[second])) is not None:
                distances[first][second] = distances[second][first] = distance
        return distances

    def _open(self, index: int) -> None:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
        mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
        self._known[index] = Gpu(
            index,
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            name=_optional(pynvml.nvmlDeviceGetName, handle),
            pci_bus_id=os.fsdecode(pci.busId) if pci else None,
            mig_enabled=bool(mig and mig[0]),
        )
        self._handles[index] = handle
        if self._events is not None:
            xid = pynvml.nvmlEventTypeXidCriticalError
            _optional(pynvml.nvmlDeviceRegisterEvents, handle, xid, self._events)

    def _sample(self, index: int) -> Gpu:
        try:
            if index not in self._handles:
                self._open(index)
            mode = self._compute_mode(self._handles[index])
        except pynvml.NVMLError as error:
            return replace(
                self._known[index],
                problem=_PROBLEMS.get(error.value, f"NVML cannot reach it: {error}"),
                fatal=error.value in _FATAL,
                forbidden=error.value == pynvml.NVML_ERROR_NO_PERMISSION,
            )
        gpu, handle = self._known[index], self._handles[index]
        prohibited = mode == pynvml.NVML_COMPUTEMODE_PROHIBITED
        return replace(
            _with_readings(gpu, handle),
            # Under MPS the one process is its server, which takes any number of clients.
            exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and not mps_is_running(),
            problem="its compute mode is Prohibited" if prohibited else self._faults.get(gpu.uuid),
            fatal=gpu.uuid in self._faults,
        )

    @staticmethod
    def _compute_mode(handle: object) -> int | None:
        """Reads the compute mode. This is also the health check: it raises for a failed GPU."""
        try:
            return int(pynvml.nvmlDeviceGetComputeMode(handle))
        except pynvml.NVMLError as error:
            if error.value in (*_PROBLEMS, pynvml.NVML_ERROR_UNKNOWN):
                raise
            return None

    def _collect_xids(self) -> None:
        while self._events is not None and (
            event := _optional(pynvml.nvmlEventSetWait, self._events, 0)
        ):
            if event.eventData in _FATAL_XIDS:
                gpu = _optional(pynvml.nvmlDeviceGetUUID, event.device)
                self._faults[gpu] = f"NVML reported the hardware error Xid {event.eventData}"


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm and systemd signal every process
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # the driver prints some of its warnings
    driver = None
    for question in sys.stdin:
        try:
            if question.strip() == "cuda":
                answer = Answer(cuda_uuids=visible_to_cuda())
            else:
                driver = driver or Driver()
                answer = Answer(inventory=driver.inventory())
        except _NVML_ERRORS as error:
            answer = Answer(error_code=getattr(error, "value", None), error=str(error))
        answers.write(msgspec.json.encode(answer) + b"\n")
