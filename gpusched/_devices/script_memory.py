"""The GPU memory that the script itself holds. It is never given up, so nothing waits for it."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gpusched._model.devices import Gpu, GpuProcess
from gpusched._model.outcome import Outcome
from gpusched._model.units import show_size
from gpusched._placement.occupancy import SANDBOX_PID, distinct, used_memory

REMEDY = (
    "Move the script's own GPU work into the objective, or keep it on the CPU: what it takes "
    "before the search stays taken."
)


class ScriptMemory:
    """Lists the script's memory under the script's own pid, whatever NVML calls it."""

    def __init__(
        self,
        pid: int = -1,
        gpus: Sequence[Gpu] = (),
        *,
        helpers: Collection[int] = (),
        contexts: Collection[str] = (),
        local: Collection[int] = (),
    ) -> None:
        """`contexts` are the GPUs that the script may be on; `local` are this namespace's pids."""
        self._pid, self._helpers = pid, set(helpers)
        self._at_start = {gpu.uuid: used_memory(gpu) for gpu in gpus if gpu.uuid in contexts}
        listed = {p.pid for gpu in gpus if gpu.uuid in contexts for p in _computing(gpu)}
        self._aliases = set() if pid in listed else listed - (set(local) - {SANDBOX_PID})
        self._unlisted = set() if listed else set(contexts)

    def named_in(self, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
        held: dict[int, int] = {}
        for process in (p for gpu in gpus for p in _computing(gpu) if p.pid in self._aliases):
            held[process.pid] = held.get(process.pid, 0) + (process.memory or 0)
        # One of these pids is the script. Choosing the smallest cannot hide somebody else's job.
        alias = min(held, key=lambda pid: (held[pid], pid), default=None)
        return tuple(self._named(gpu, alias) for gpu in gpus)

    def _named(self, gpu: Gpu, alias: int | None) -> Gpu:
        own = [p for p in _computing(gpu) if p.pid in (self._pid, alias, *self._helpers)]
        at_start = min(self._at_start.get(gpu.uuid, 0), used_memory(gpu))
        if not own and not (gpu.uuid in self._unlisted and at_start):
            return gpu
        rest = [p for p in gpu.processes or () if p.pid not in {mine.pid for mine in own}]
        memory = sum(process.memory or 0 for process in own)
        if not memory and all(process.kind == "graphics" for process in rest):
            memory = at_start
        if alias == SANDBOX_PID:  # which stands for the trials too
            memory = at_start
            if (trials := used_memory(gpu) - at_start) > 0:
                rest.append(GpuProcess(SANDBOX_PID, "compute", trials))
        return replace(gpu, processes=(*rest, GpuProcess(self._pid, "compute", memory or None)))

    def ambiguity(self) -> str | None:
        if len(self._aliases) < 2:
            return None
        pids = ", ".join(map(str, sorted(self._aliases)))
        return (
            f"The script is on a GPU, and NVML does not say which of processes {pids} it is. "
            "If the run waits for the script's own memory, add --use-busy-gpus."
        )

    def on(self, gpu: Gpu) -> GpuProcess | None:
        """The script's entry on a GPU that `named_in` has returned, if it has one."""
        return next((process for process in _computing(gpu) if process.pid == self._pid), None)

    def obstacle(self, gpu: Gpu, need: int) -> str | None:
        """Why no trial could ever start on the GPU."""
        if not (script := self.on(gpu)):
            return None
        if gpu.exclusive:
            return "it admits one process at a time, and the script itself is on it"
        if gpu.capacity and need > gpu.capacity - (script.memory or 0):
            return f"the script itself holds {show_size(script.memory)}, too much for --gpu-memory"
        return None

    def explain(self, outcome: Outcome, gpus: Sequence[Gpu]) -> Outcome:
        """Names the script in an out-of-memory error, if it holds over a tenth of the GPU."""
        for gpu in gpus if outcome.cause == "gpu-oom" else ():
            memory = script.memory if (script := self.on(gpu)) else None
            if memory and gpu.capacity and memory > gpu.capacity // 10:
                fact = f"script itself holds {show_size(memory)} of {show_size(gpu.capacity)}"
                rest = f" Or: {outcome.advice}" if memory < gpu.capacity // 2 else ""
                return replace(
                    outcome,
                    message=f"{outcome.message} (the {fact} on {gpu.label})",
                    advice=f"The {fact}. {REMEDY}{rest}",
                )
        return outcome


def _computing(gpu: Gpu) -> list[GpuProcess]:
    return [process for process in distinct(gpu.processes) if process.kind != "graphics"]
