"""Fake GPUs for black-box tests: drives fake_nvml.c. Linux, standard library only.

In a test::

    env = fake_gpu.build(tmp_path)
    fake_gpu.write_state(env["FAKE_NVML_STATE"], [Gpu(16000), Gpu(8000)])
    subprocess.run([sys.executable, "sweep.py"], env={**os.environ, **env})

In a trial::

    fake_gpu.visible()       # the UUIDs that CUDA would show this process
    fake_gpu.allocate(6000)  # held until free() or the end of the process
    fake_gpu.compute(0.01)   # a kernel: the GPU runs one at a time

The loader reads LD_LIBRARY_PATH when a process starts, so the code under test
must run in a child process.
"""

from __future__ import annotations

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple
from uuid import UUID

# NVML error codes, for Gpu.error and init_error.
NO_PERMISSION = 4
DRIVER_NOT_LOADED = 9
GPU_IS_LOST = 15
RESET_REQUIRED = 16
LIB_RM_VERSION_MISMATCH = 18
UNKNOWN = 999

# Compute modes.
DEFAULT = 0
PROHIBITED = 2
EXCLUSIVE_PROCESS = 3

_HERE = Path(__file__).resolve().parent
_LINE = 24  # characters in each line of a GPU's queue


class OutOfMemoryError(RuntimeError):
    """The allocation does not fit on the fake GPU."""


@dataclass(frozen=True)
class Gpu:
    """One GPU. An empty uuid or pci_bus_id is derived from its place in the list."""

    total_mib: int = 16384
    name: str = "Fake GPU"
    uuid: str = ""
    pci_bus_id: str = ""
    compute_mode: int = DEFAULT
    error: int = 0  # returned by every call on this GPU, handle look-ups included
    memory_unsupported: bool = False  # as on GB10; allocate() still enforces total_mib
    process_memory_unknown: bool = False  # as on WSL: usedGpuMemory is None
    reserved_mib: int = 0  # kept by the driver: part of v1 `used`, apart in v2
    speed: int = 0  # CUDA numbers faster GPUs first unless CUDA_DEVICE_ORDER=PCI_BUS_ID
    mig: tuple[int, ...] = ()  # the MiB of each MIG instance

    @property
    def instances(self) -> list[Gpu]:
        return [
            Gpu(mib, uuid=f"MIG-{number:x}{self.uuid[5:]}", error=self.error)
            for number, mib in enumerate(self.mig)
        ]


class Foreign(NamedTuple):
    """Someone else's process; listed whether or not that pid exists."""

    gpu: int | str  # NVML index or UUID
    pid: int
    mib: int
    kind: Literal["compute", "graphics", "mps"] = "compute"


def build(dir: str | os.PathLike[str]) -> dict[str, str]:
    """Compile the driver into dir; return the variables to lay over os.environ.

    The machine starts with no GPUs. Stubs come from the pynvml that this
    interpreter would import; a symbol it does not name gives FUNCTION_NOT_FOUND.
    """
    root = Path(dir).resolve()
    (root / "allocs").mkdir(parents=True, exist_ok=True)
    spec = importlib.util.find_spec("pynvml")
    bindings = Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""
    names = set(re.findall(r"""GetFunctionPointer\(\s*["'](nvml\w+)""", bindings))
    stubs = root / "stubs.c"
    stubs.write_text(  # weak, so that the definitions in fake_nvml.c win
        "int fake_nvml_unsupported(const char *);\n"
        "static int stub(const char *first) { return fake_nvml_unsupported(first); }\n"
        + "".join(
            f'int {name}(const char *) __attribute__((weak, alias("stub")));\n'
            for name in sorted(names)
        )
    )
    library, source = root / "libnvidia-ml.so.1", _HERE / "fake_nvml.c"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-pthread", "-o", library, source, stubs], check=True
    )
    write_state(root / "state", [])

    def prepend(variable: str, path: Path) -> str:
        return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))

    return {
        "LD_LIBRARY_PATH": prepend("LD_LIBRARY_PATH", root),
        "PYTHONPATH": prepend("PYTHONPATH", _HERE),
        "FAKE_NVML_STATE": str(root / "state"),
        "FAKE_NVML_ALLOCS": str(root / "allocs"),
    }


def write_state(
    path: str | os.PathLike[str],
    gpus: Iterable[Gpu],
    foreign: Iterable[Foreign | tuple[int | str, int, int]] = (),
    init_error: int = 0,
    *,
    pid_offset: int = 0,
    one_pid: int = 0,
    xids: Iterable[tuple[int, int]] = (),
    hang: bool = False,
) -> list[Gpu]:
    """Replace the machine atomically; return the GPUs with their ids filled in.

    To change one GPU later, pass that list back with dataclasses.replace().
    pid_offset shifts the pids reported for allocations, like a PID namespace.
    one_pid is reported for them all instead, as under gVisor.
    xids are (GPU index, Xid) events; hang makes every NVML call block.
    """
    filled = [
        replace(
            gpu,
            uuid=gpu.uuid or f"GPU-{UUID(bytes=hashlib.sha256(b'%d' % i).digest()[:16])}",
            pci_bus_id=gpu.pci_bus_id or f"00000000:{i + 1:02X}:00.0",
        )
        for i, gpu in enumerate(gpus)
    ]
    uuids = [gpu.uuid for gpu in filled]
    if len(uuids) > 64 or len(set(uuids)) != len(uuids):
        raise ValueError("need at most 64 GPUs, each with its own UUID")
    lines = [
        f"init {init_error}",
        f"pid_offset {pid_offset}",
        f"one_pid {one_pid}",
        *["hang"] * hang,
    ]
    lines += [f"xid {uuids[index]} {xid:d}" for index, xid in xids]
    for g in filled:
        if not (
            re.fullmatch(r"[\w-]{1,95}", g.uuid)
            and re.fullmatch(r"[0-9a-fA-F]{1,8}(:[0-9a-fA-F]{2}){2}\.0", g.pci_bus_id)
            and re.fullmatch(r"[!-~][ -~]{0,94}", g.name)
            and 0 <= g.reserved_mib <= g.total_mib
        ):
            raise ValueError(f"bad uuid, pci_bus_id, name or size: {g}")
        lines.append(
            f"gpu {g.uuid} {g.pci_bus_id} {g.total_mib:d} {g.reserved_mib:d} {g.compute_mode:d}"
            f" {g.error:d} {g.memory_unsupported:d} {g.process_memory_unknown:d}"
            f" {g.speed:d} {g.name}"
        )
    for g in filled:
        lines += [f"mig {g.uuid} {part.uuid} {part.total_mib:d}" for part in g.instances]
        uuids += [part.uuid for part in g.instances]
    for p in (Foreign(*row) for row in foreign):
        uuid = uuids[p.gpu] if isinstance(p.gpu, int) else p.gpu
        if uuid not in uuids or p.mib < 0 or p.kind not in ("compute", "graphics", "mps"):
            raise ValueError(f"bad foreign process: {p}")
        lines.append(f"proc {uuid} {p.pid:d} {p.mib:d} {p.kind}")
    _write(Path(path), "\n".join(lines) + "\n")
    return filled


def visible() -> list[str]:
    """The UUIDs that CUDA would show this process, in device order.

    Indices count only GPUs the process may open, so NO_PERMISSION ones take no
    number. The list ends at the first invalid entry; a repeat empties it.
    A process sees one MIG instance at most: the one named, or its GPU's first.
    """
    gpus = [g for g in _read_state()[0] if g.error != NO_PERMISSION]
    gpus.sort(key=lambda g: [int(part, 16) for part in re.split("[:.]", g.pci_bus_id)])
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        gpus.sort(key=lambda g: -g.speed)
    uuids = [(g.instances or [g])[0].uuid for g in gpus]
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    if value and value.startswith("MIG-"):
        return [p.uuid for g in gpus for p in g.instances if p.uuid == value.split(",")[0]]
    if value is None:
        return uuids
    chosen: list[str] = []
    for entry in value.split(","):
        if value.startswith("GPU-"):  # the first entry fixes the form of the rest
            matches = [u for u in uuids if entry.startswith("GPU-") and u.startswith(entry)]
        else:
            digits = re.match(r"\s*\+?([0-9]+)", entry)
            matches = uuids[int(digits[1]) :][:1] if digits else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def allocate(mib: int, device: int = 0) -> str:
    """Take mib more MiB on visible()[device], and return that GPU's UUID.

    Raises OutOfMemoryError if it does not fit, and a plain RuntimeError if the
    GPU is missing, has an error set, or its compute mode keeps this process out.
    """
    if mib < 0:
        raise ValueError("mib must not be negative")
    _start_cuda()
    with _locked() as folder:
        uuid = _device(device)
        gpus, foreign = _read_state()
        gpu = next((p for g in gpus for p in g.instances or [g] if p.uuid == uuid), None)
        if gpu is None or gpu.error:
            raise RuntimeError("CUDA error: unspecified launch failure")
        held = _held(folder, uuid)
        mine = held.pop(os.getpid(), 0)
        others = [p for p in foreign if p.gpu == uuid]
        shared = bool(held) or any(p.kind != "graphics" for p in others)
        if gpu.compute_mode == PROHIBITED or (gpu.compute_mode == EXCLUSIVE_PROCESS and shared):
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        used = gpu.reserved_mib + mine + sum(held.values()) + sum(p.mib for p in others)
        room = max(gpu.total_mib - used, 0)
        if mib > room:
            raise OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {mib:.2f} MiB. GPU {device} has a total"
                f" capacity of {gpu.total_mib:.2f} MiB of which {room:.2f} MiB is free."
            )
        _write(folder / f"{os.getpid()}.{uuid}", f"{mine + mib:d} {_start_time(os.getpid())}\n")
    return uuid


def compute(seconds: float, device: int = 0) -> None:
    """Have the GPU for so long, after the kernels that other processes launched earlier."""
    path = Path(os.environ["FAKE_NVML_ALLOCS"], f".busy-until.{_device(device)}")
    with open(path, "a+") as queue:  # appended to, so that it is no file that trials clash over
        fcntl.flock(queue, fcntl.LOCK_EX)
        queue.seek(max(0, queue.seek(0, os.SEEK_END) - _LINE))
        done = max(time.monotonic(), float(queue.read() or 0)) + seconds
        queue.write(f"{done:{_LINE - 1}f}\n")
    time.sleep(max(0.0, done - time.monotonic()))


def free(device: int = 0) -> None:
    """Give back all that this process holds on visible()[device]."""
    with _locked() as folder:
        (folder / f"{os.getpid()}.{_device(device)}").unlink(missing_ok=True)


def _start_cuda() -> None:
    """Only the stand-in for libcuda, where one lies beside the stand-in for NVML."""
    folder = Path(os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)[0])
    if (folder / "stubs.c").exists() and (folder / "libcuda.so.1").exists():
        ctypes.CDLL("libcuda.so.1").cuInit(0)


def _device(device: int) -> str:
    uuids = visible()
    if not uuids:
        raise RuntimeError("No CUDA GPUs are available")
    if not 0 <= device < len(uuids):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return uuids[device]


def _read_state() -> tuple[list[Gpu], list[Foreign]]:
    gpus: list[Gpu] = []
    foreign: list[Foreign] = []
    for line in Path(os.environ["FAKE_NVML_STATE"]).read_text().splitlines():
        match line.split(maxsplit=10):
            case ["gpu", uuid, pci, *numbers, name] if len(numbers) == 7:
                total, reserved, mode, error, no_memory, unknown, speed = map(int, numbers)
                flags = bool(no_memory), bool(unknown)
                gpus.append(Gpu(total, name, uuid, pci, mode, error, *flags, reserved, speed))
            case ["mig", parent, _, mib]:
                gpus = [replace(g, mig=(*g.mig, int(mib))) if g.uuid == parent else g for g in gpus]
            case ["proc", uuid, pid, mib, ("compute" | "graphics" | "mps") as kind]:
                foreign.append(Foreign(uuid, int(pid), int(mib), kind))
    return gpus, foreign


def _held(folder: Path, uuid: str) -> dict[int, int]:
    """MiB by live pid. The files of the dead stay: to remove another trial's file is a clash."""
    held = {}
    for file in folder.glob(f"[0-9]*.{uuid}"):
        pid = int(file.name.partition(".")[0])
        if started := _start_time(pid):
            mib, *recorded = file.read_text().split()
            if recorded in ([], [started]):  # or else the pid has been used again
                held[pid] = int(mib)
    return held


def _start_time(pid: int) -> str | None:
    """In clock ticks since boot, or None if the process has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].decode().split()
    except OSError:
        return None
    return fields[19] if fields and fields[0] not in "ZX" else None


@contextmanager
def _locked() -> Iterator[Path]:
    folder = Path(os.environ["FAKE_NVML_ALLOCS"])
    with open(folder / ".lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def _write(path: Path, text: str) -> None:
    """Readers take no lock, so they must never see half a file."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".tmp")
    with os.fdopen(descriptor, "w") as file:
        file.write(text)
    os.chmod(temporary, 0o644)
    os.replace(temporary, path)
