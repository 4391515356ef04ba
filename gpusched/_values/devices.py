"""GPUs as NVML describes them. A field that NVML cannot give is None, never 0."""

from msgspec import Struct


class GpuProcess(Struct, frozen=True, omit_defaults=True):
    pid: int  # may belong to another PID namespace: show it, never signal it
    kind: str  # compute, graphics or mps
    memory: int | None = None


class Gpu(Struct, frozen=True, omit_defaults=True):
    index: int  # as nvidia-smi numbers it
    uuid: str = ""  # empty if the GPU never answered
    name: str | None = None
    pci_bus_id: str | None = None
    total_memory: int | None = None
    free_memory: int | None = None
    utilization: int | None = None  # percent
    processes: tuple[GpuProcess, ...] | None = None
    mig_enabled: bool = False
    forbidden: bool = False  # CUDA gives such a GPU no number
    problem: str | None = None  # why no trial can use it

    @property
    def label(self) -> str:
        return f"GPU {self.index}"


class Usage(Struct, frozen=True, omit_defaults=True):
    """What one attempt used."""

    shared: bool = False  # something else computed on its GPU meanwhile
    peak_gpu_memory: int | None = None
    utilization: float | None = None
    peak_rss: int | None = None
    energy_joules: float | None = None


class Inventory(Struct, frozen=True):
    driver: str | None
    gpus: tuple[Gpu, ...]
