"""Which of a machine's GPUs a run may use, or why its request can never be met."""

from collections.abc import Sequence

from gpusched._devices.mask import with_instances
from gpusched._model.devices import Gpu
from gpusched._model.errors import SetupError
from gpusched._model.units import GpuChoice, counted, show_size


def why_unusable(gpu: Gpu, visible: Sequence[Gpu], why_hidden: str) -> str | None:
    return gpu.problem or (None if gpu in visible else why_hidden)


def places_in(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Whole GPUs and MIG instances, without the GPUs that those are parts of."""
    return with_instances([gpu for gpu in gpus if gpu.instance is None], gpus)


def select_gpus(
    choice: GpuChoice, gpus: Sequence[Gpu], visible: Sequence[Gpu], why_hidden: str
) -> list[Gpu]:
    """Returns the GPUs that the choice allows. A count allows every usable one."""
    if isinstance(choice, tuple):
        named = [gpu for entry in choice for gpu in _named(entry, gpus, visible)]
        for gpu in named:
            if reason := why_unusable(gpu, visible, why_hidden):
                raise SetupError(f"{gpu.label} cannot be used: {reason}.")
            if named.count(gpu) > 1:
                raise SetupError(f"{gpu.label} is listed twice.")
        return named
    usable, places = [gpu for gpu in visible if not gpu.problem], places_in(gpus)
    wanted = len(usable) if choice == "all" else choice
    if not usable or wanted > len(usable):
        left_out = "".join(
            f"\n  {gpu.label}: {why_unusable(gpu, visible, why_hidden)}"
            for gpu in places
            if gpu not in usable
        )
        raise SetupError(_shortage(wanted, len(usable), len(places)) + left_out)
    return usable


def _named(entry: int | str, gpus: Sequence[Gpu], visible: Sequence[Gpu]) -> list[Gpu]:
    parts = with_instances([find_gpu(entry, gpus)], gpus)
    return [gpu for gpu in parts if gpu in visible] or parts


def large_enough(gpus: Sequence[Gpu], memory: int, wanted: int) -> list[Gpu]:
    """Returns the GPUs that could hold a trial alone. Raises if there are fewer than `wanted`."""
    fitting = [gpu for gpu in gpus if gpu.capacity is None or gpu.capacity >= memory]
    if len(fitting) >= wanted:
        return fitting
    have = f"only {len(fitting)} of the {wanted} GPUs asked for can" if fitting else "no GPU can"
    sizes = "".join(f"\n  {gpu.label}: {_exactly(gpu.capacity)}" for gpu in gpus)
    raise SetupError(
        f"--gpu-memory asks for {_exactly(memory)}, which {have} ever give. They have:{sizes}"
    )


def _exactly(size: int | None) -> str:
    """Shows a size in MiB too, since a GPU sold as 16 GB has a little less."""
    rounded = show_size(size)
    return f"{rounded} ({size // 2**20} MiB)" if size and size >= 2**30 else rounded


def _shortage(wanted: int, usable: int, present: int) -> str:
    if not usable:
        found = f"None of the {counted(present, 'GPU')} here is usable"
        found = found if present else "The NVIDIA driver reports no GPU"
        return f"{found}. To run without one, use --cpu-slots N (cpu_slots=N)."
    hint = f" For the GPU numbered {wanted}, write `{wanted},`." if wanted < present else ""
    return f"{wanted} GPUs were asked for, but only {usable} of {present} can be used here.{hint}"


def find_gpu(entry: int | str, gpus: Sequence[Gpu]) -> Gpu:
    if isinstance(entry, int):
        matches = [gpu for gpu in gpus if gpu.index == entry and gpu.instance is None]
    else:
        matches = [gpu for gpu in gpus if gpu.uuid.lower().startswith(entry.lower())]
    if len(matches) == 1:
        return matches[0]
    known = "".join(f"\n  {gpu.label}: {gpu.uuid or gpu.problem}" for gpu in gpus) or " none."
    fault = f"{entry} fits more than one GPU" if matches else f"There is no GPU {entry}"
    raise SetupError(f"{fault}. This machine has:{known}")


def find_gpus(entry: int | str, pool: Sequence[Gpu]) -> list[Gpu]:
    """Finds a GPU in a pool, where a number also stands for that GPU's MIG instances."""
    return [gpu for gpu in pool if gpu.index == entry] or [find_gpu(entry, pool)]
