"""Keeps track of grants, and asks the policy for new ones. The pool and the simulator use it."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpusched._model.devices import Gpu, Usage
from gpusched._model.settings import Settings
from gpusched._placement.fixed_packing import FixedPacking
from gpusched._placement.multi_gpu import Distances, MultiGpuPlacement
from gpusched._placement.occupancy import Occupancy
from gpusched._placement.policy import GpuState, Grant, Host, Measurement, Policy, Request, Wait


def policy_for(
    settings: Settings, gpus: Sequence[Gpu], distances: Distances | None = None
) -> Policy:
    width, memory = settings.gpus_per_trial, settings.gpu_memory or 0
    if settings.per_gpu == "auto":
        from gpusched._placement.auto_packing import AutoPacking  # most runs need not load it

        return AutoPacking(gpus, memory)
    if width.most > 1:
        return MultiGpuPlacement(gpus, width.least, distances or {}, settings.per_gpu, memory)
    return FixedPacking(gpus, settings.per_gpu, memory)


class Allocator:
    def __init__(self, policy: Policy, *, use_busy: bool = False, caller: int = -1) -> None:
        self.policy = policy
        self.held: dict[int, Grant] = {}
        self.gpus: dict[str, Occupancy] = {}
        self._use_busy, self._caller = use_busy, caller
        self._peak_rss: dict[int, int] = {}

    def watch(self, gpu: Gpu) -> None:
        if gpu.uuid not in self.gpus:
            self.gpus[gpu.uuid] = Occupancy(gpu, self._caller)

    def state(self, uuid: str) -> GpuState:
        return self.gpus[uuid].state(self._use_busy)

    def states(self, offered: Mapping[str, str | None]) -> list[GpuState]:
        """The state of each offered GPU. `offered` also gives any reason not to use one now."""
        states = [self.state(uuid) for uuid in offered]
        for state, reason in zip(states, offered.values(), strict=True):
            state.blocked = reason or state.blocked
        return states

    def decide(
        self, request: Request, ahead: Iterable[Request], offered: Mapping[str, str | None]
    ) -> Grant | Wait:
        """Places a request on the GPUs that no older request, in `ahead`, is waiting for."""
        listed, held = self.states(offered), self.held.values()
        states = dict(zip(offered, listed, strict=True))
        for older in ahead:
            if not states:  # CPU slots are all alike, so the oldest goes first
                return Wait()
            for uuid in self.policy.place(older, _open_to(older, listed), held).gpus:
                states[uuid].kept = True
        return self.policy.place(request, _open_to(request, listed), held)

    def grant(self, grant: Grant, now: float) -> None:
        self.held[grant.slot] = grant
        for uuid in grant.gpus:
            self.gpus[uuid].enter(grant, now)

    def give_back(self, grant: Grant) -> None:
        del self.held[grant.slot]
        self._peak_rss.pop(grant.slot, None)
        for uuid in grant.gpus:
            self.gpus[uuid].leave(grant)

    def usage_of(self, grant: Grant, now: float) -> Usage:
        peak_rss = self._peak_rss.get(grant.slot) or None
        if not grant.gpus:
            return Usage(peak_rss=peak_rss)
        each = [self.gpus[uuid].attempts[grant.slot].usage(now, peak_rss) for uuid in grant.gpus]
        return each[0] if len(each) == 1 else _together(each)

    def begin_look(self) -> None:
        """Marks the start of a sample, since attempts may end before NVML has answered."""
        for occupancy in self.gpus.values():
            occupancy.begin_look()

    def see(self, gpus: Iterable[Gpu], host: Host, now: float) -> None:
        peaks: dict[int, int] = {}
        guessed: set[int] = set()
        for gpu in gpus:
            self.gpus[gpu.uuid].see(gpu, host.trees, now)
            peaks |= self.gpus[gpu.uuid].peaks
            guessed |= self.gpus[gpu.uuid].guessed
        for slot, tree in host.trees.items():
            self._peak_rss[slot] = max(self._peak_rss.get(slot, 0), tree.rss)
        self.policy.observe(Measurement(now, host, peaks, guessed))


def _open_to(request: Request, states: list[GpuState]) -> list[GpuState]:
    barred = request.barred
    return [
        replace(state, kept=True, blocked=state.blocked or barred[state.gpu.uuid])
        if state.gpu.uuid in barred
        else state
        for state in states
    ]


def _together(each: Sequence[Usage]) -> Usage:
    """Combines a trial's GPUs: the highest peak, the mean load and the total energy."""
    loads = [usage.utilization for usage in each if usage.utilization is not None]
    joules = [usage.energy_joules for usage in each if usage.energy_joules is not None]
    return Usage(
        shared=any(usage.shared for usage in each),
        peak_gpu_memory=max(usage.peak_gpu_memory or 0 for usage in each) or None,
        utilization=round(sum(loads) / len(loads), 1) if loads else None,
        peak_rss=each[0].peak_rss,
        energy_joules=round(sum(joules), 1) if len(joules) == len(each) else None,
    )
