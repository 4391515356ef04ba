"""Packing by what the user declares: trials per GPU, memory per trial, or both."""

from collections.abc import Collection, Iterable, Sequence

from gpusched._model.devices import Gpu
from gpusched._model.events import Event, GpuAdded, GpuWithdrawn
from gpusched._model.units import show_size
from gpusched._placement.policy import GpuState, Grant, Measurement, Request, Wait, free_slot

MOST_BY_MEMORY = 64  # trials on one GPU, however little --gpu-memory asks
_ALIKE = 0.98  # GPUs of one size differ a little in what they report
_FAR_LESS = 0.9


class FixedPacking:
    def __init__(self, gpus: Iterable[Gpu], per_gpu: int | None = None, memory: int = 0) -> None:
        self._gpus = {gpu.uuid: gpu for gpu in gpus}
        self._per_gpu, self._memory = per_gpu, memory

    @property
    def slots(self) -> int:
        return sum(map(self._most_on, self._gpus.values()))

    @property
    def aim(self) -> int:
        return sum(map(self._limit_on, self._gpus.values()))

    def observe(self, event: Event | Measurement) -> None:
        if isinstance(event, GpuAdded):
            self._gpus[event.gpu.uuid] = event.gpu
        elif isinstance(event, GpuWithdrawn):
            self._gpus.pop(event.uuid, None)

    def place(
        self, request: Request, states: Sequence[GpuState], held: Collection[Grant]
    ) -> Grant | Wait:
        largest = _largest(states)
        suitable = [state for state in states if state.space >= request.memory]
        alone = request.most_on_gpu == 1 or (request.memory > 0 and not suitable)
        most_on_gpu, extra = (1, 0) if alone else (request.most_on_gpu, request.memory)
        suitable = _with_most_memory(largest) if alone else suitable
        need = max(extra, self._memory)
        reasons = {state.gpu.label: why for state in suitable if (why := obstacle(state, need))}
        usable = [state for state in suitable if not state.kept and state.gpu.label not in reasons]
        # The GPU with the fewest trials comes first, and then the one with the most memory.
        usable.sort(key=lambda state: (len(state.grants), -state.space))
        for state in usable:
            if not state.grants or self._can_join(state, need, most_on_gpu, held):
                return Grant(
                    free_slot(held),
                    (state.gpu.uuid,),
                    need,
                    most_on_gpu,
                    may_share=self._most_on(state.gpu) > 1,
                    on_largest=any(state is other for other in largest)
                    and not _has_far_less_memory(state, largest),
                )
        if usable and (most_on_gpu or extra):
            aim = "have it alone" if alone else "have more room on it"
            reasons[usable[0].gpu.label] = (
                f"trial {request.number} ran out of memory, and is to {aim}"
            )
        return Wait(reasons, tuple(state.gpu.uuid for state in usable[:1]))

    def _can_join(
        self, state: GpuState, need: int, most_on_gpu: int | None, held: Collection[Grant]
    ) -> bool:
        limits = (most_on_gpu, *(grant.most_on_gpu for grant in state.grants))
        if len(state.grants) >= min([self._limit_on(state.gpu), *filter(None, limits)]):
            return False
        return self._has_room(state, need, held)

    def _has_room(self, state: GpuState, need: int, held: Collection[Grant]) -> bool:
        taken = sum(max(grant.memory, state.peaks.get(grant.slot, 0)) for grant in state.grants)
        return not need or taken + need <= state.space

    def _most_on(self, gpu: Gpu) -> int:
        if gpu.exclusive:
            return 1
        if self._memory and gpu.capacity is not None:
            return min(gpu.capacity // self._memory, self._per_gpu or MOST_BY_MEMORY)
        return self._per_gpu or 1

    def _limit_on(self, gpu: Gpu) -> int:
        """The most trials that may start on it now, which a subclass may keep below `_most_on`."""
        return self._most_on(gpu)


def _largest(states: Sequence[GpuState]) -> list[GpuState]:
    most = max((state.gpu.total_memory or 0 for state in states), default=0)
    return [state for state in states if (state.gpu.total_memory or most) >= most * _ALIKE]


def _has_far_less_memory(state: GpuState, states: Sequence[GpuState]) -> bool:
    """Whether other processes, the script included, leave it far less memory than another GPU."""
    return any(not other.blocked and state.space < other.space * _FAR_LESS for other in states)


def _with_most_memory(states: list[GpuState]) -> list[GpuState]:
    most = max((state.space for state in states if not state.blocked), default=0)
    return [state for state in states if state.blocked or state.space >= most * _ALIKE]


def obstacle(state: GpuState, need: int) -> str | None:
    """What keeps a trial off this GPU even when none of ours is on it."""
    if state.blocked or need <= state.space:
        return state.blocked
    short = f"a trial needs {show_size(need)}, and {show_size(int(state.space))} is to be had"
    return f"{short}: {state.holders}" if state.holders else short
