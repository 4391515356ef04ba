"""The few things that only CUDA's driver knows."""

import ctypes
import uuid
from collections.abc import Sequence
from contextlib import suppress

from gpusched._model.devices import Gpu
from gpusched._worker.start.forking import cuda_has_started

_LIBRARY = "libcuda.so.1"


def visible_to_cuda() -> tuple[str, ...] | None:
    """The UUIDs that CUDA shows under the inherited mask. This starts the CUDA driver."""
    try:
        cuda = ctypes.CDLL(_LIBRARY)
        return None if cuda.cuInit(0) else tuple(_devices(cuda).values())
    except (OSError, AttributeError):
        return None


def with_own_context(gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs on which this process may hold memory. This does not start CUDA."""
    if not cuda_has_started():
        return []
    with suppress(OSError, AttributeError):
        cuda = ctypes.CDLL(_LIBRARY)
        if devices := _devices(cuda):
            active = [name for device, name in devices.items() if _has_context(cuda, device)]
            # Of a MIG instance, CUDA gives its parent's UUID.
            return [g for g in gpus if any(name in (g.old_name or g.uuid) for name in active)]
    return [gpu for gpu in gpus if gpu.processes]


def _devices(cuda: ctypes.CDLL) -> dict[int, str]:
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    _check(cuda.cuDeviceGetCount(ctypes.byref(count)))
    found = {}
    for ordinal in range(count.value):
        _check(cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid(raw, device))
        found[device.value] = f"GPU-{uuid.UUID(bytes=raw.raw)}"
    return found


def _has_context(cuda: ctypes.CDLL, device: int) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    _check(cuda.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)))
    return bool(active.value)


def _check(status: int) -> None:
    if status:
        raise OSError(f"CUDA error {status}")
