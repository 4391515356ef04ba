"""Which of a machine's GPUs a run may use, or why its request can never be met."""

from collections.abc import Sequence

from gpusched._values.devices import Gpu
from gpusched._values.errors import SetupError
from gpusched._values.units import GpuChoice, counted


def why_unusable(gpu: Gpu, visible: Sequence[Gpu], mask: str | None) -> str | None:
    if gpu.problem or gpu in visible:
        return gpu.problem
    return f"hidden by CUDA_VISIBLE_DEVICES={mask!r}"


def select_gpus(
    choice: GpuChoice, gpus: Sequence[Gpu], visible: Sequence[Gpu], mask: str | None
) -> list[Gpu]:
    if isinstance(choice, tuple):
        named = [find_gpu(entry, gpus) for entry in choice]
        for gpu in named:
            if reason := why_unusable(gpu, visible, mask):
                raise SetupError(f"{gpu.label} cannot be used: {reason}.")
            if named.count(gpu) > 1:
                raise SetupError(f"{gpu.label} is listed twice.")
        return named
    usable = [gpu for gpu in visible if not gpu.problem]
    wanted = len(usable) if choice == "all" else choice
    if not usable or wanted > len(usable):
        left_out = "".join(
            f"\n  {gpu.label}: {why_unusable(gpu, visible, mask)}"
            for gpu in gpus
            if gpu not in usable
        )
        raise SetupError(_shortage(wanted, len(usable), len(gpus)) + left_out)
    return usable[:wanted]


def _shortage(wanted: int, usable: int, present: int) -> str:
    if not usable:
        found = f"None of the {counted(present, 'GPU')} here is usable"
        found = found if present else "The NVIDIA driver reports no GPU"
        return f"{found}. To run without one, use --cpu-slots N (cpu_slots=N)."
    hint = f" For the GPU numbered {wanted}, write `{wanted},`." if wanted < present else ""
    return f"{wanted} GPUs were asked for, but only {usable} of {present} can be used here.{hint}"


def find_gpu(entry: int | str, gpus: Sequence[Gpu]) -> Gpu:
    if isinstance(entry, int):
        matches = [gpu for gpu in gpus if gpu.index == entry]
    else:
        matches = [gpu for gpu in gpus if gpu.uuid.lower().startswith(entry.lower())]
    if len(matches) == 1:
        return matches[0]
    known = "".join(f"\n  {gpu.label}: {gpu.uuid or gpu.problem}" for gpu in gpus) or " none."
    fault = f"{entry} fits more than one GPU" if matches else f"There is no GPU {entry}"
    raise SetupError(f"{fault}. This machine has:{known}")
