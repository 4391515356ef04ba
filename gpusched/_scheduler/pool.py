"""The run's devices: who holds which, and which have failed."""

import dataclasses
import time
from collections.abc import Callable

import anyio

from gpusched._gpus.discovery import Devices, discover
from gpusched._gpus.probe import Probe, ProbeError
from gpusched._logic.health import Health
from gpusched._logic.placement import Lease, Request, Wait
from gpusched._logic.selection import find_gpu
from gpusched._record.recorder import Recorder
from gpusched._scheduler.threads import Bell, Helper
from gpusched._values.devices import Gpu, Usage
from gpusched._values.errors import RunFailed
from gpusched._values.events import Event, GpuAdded, GpusSampled, GpuWithdrawn, Waiting
from gpusched._values.outcome import Outcome
from gpusched._values.settings import Settings

_POLL_SECONDS = 0.5
_LOG_SECONDS = 5.0
_CHECK_LIMIT = 2.0


class Pool:
    def __init__(
        self, devices: Devices, settings: Settings, probe: Probe, nvml: Helper, recorder: Recorder
    ) -> None:
        self.devices = devices
        self.changed = Bell()
        self.on_fault: Callable[[str, str], None] = lambda uuid, reason: None
        self.on_give_up: Callable[[RunFailed], None] = lambda error: None
        self._settings = settings
        self._retired: set[str] = set()
        self._probe, self._nvml, self._recorder = probe, nvml, recorder
        self._gpus = {gpu.uuid: gpu for gpu in devices.chosen}
        self._faults: dict[str, str] = {}
        self._health = Health()
        self._held: list[Lease] = []
        self._reasons: dict[str, str] = {}
        self._log_at = 0.0

    def emit(self, event: Event) -> None:
        """Record an event, and let the policy learn from it."""
        self._recorder.write(event)
        self.devices.policy.observe(event)

    def take(self, request: Request) -> Lease | None:
        usable = [
            gpu for uuid, gpu in self._gpus.items() if uuid not in {*self._faults, *self._retired}
        ]
        resting = self._health.suspects(usable)
        offered = [gpu for gpu in usable if gpu not in resting]
        decision = self.devices.policy.place(request, offered, self._held)
        if isinstance(decision, Wait):
            doubt = "its trials keep failing with CUDA errors; waiting to see how others fare"
            self._explain(decision.reasons | {gpu.label: doubt for gpu in resting})
            return None
        self._explain({})
        self._held.append(decision)
        return decision

    def started(self, lease: Lease, number: int, pid: int) -> None:
        """The attempt on this lease has its process."""

    def usage_of(self, lease: Lease) -> Usage | None:
        """Asked once, when the attempt on this lease has ended."""
        return None

    def finish(self) -> None:
        """The last trial has ended."""

    def retire(self, entry: int | str) -> Gpu:
        """Start nothing more on this GPU. Raises SetupError if it is not in the pool."""
        gpu = find_gpu(entry, list(self._gpus.values()))
        self._retired.add(gpu.uuid)
        self.emit(GpuWithdrawn(gpu.uuid, "given back by the run's owner"))
        return gpu

    async def add(self, entry: int | str) -> Gpu:
        """Take a further GPU into the pool. Raises SetupError if it cannot be used."""
        wanted = dataclasses.replace(self._settings, gpus=(entry,))
        (gpu,) = (await self._nvml.call(discover, wanted, self._probe)).chosen
        self._gpus[gpu.uuid] = gpu
        self._retired.discard(gpu.uuid)
        self.emit(GpuAdded(gpu))
        self.changed.ring()
        return gpu

    def give_back(self, lease: Lease) -> None:
        self._held.remove(lease)
        self.changed.ring()

    def judge(self, lease: Lease, outcome: Outcome) -> None:
        for uuid, reason in self._health.record(lease.gpus, outcome).items():
            self.withdraw(uuid, reason)

    def withdraw(self, uuid: str, reason: str) -> None:
        if uuid not in self._faults:
            self._faults[uuid] = reason
            self.emit(GpuWithdrawn(uuid, reason))
            self.on_fault(uuid, f"{self._gpus[uuid].label} was withdrawn: {reason}")
            self.changed.ring()

    def why_none_is_left(self) -> str | None:
        if not self._gpus or self._faults.keys() < self._gpus.keys():
            return None
        faults = (f"{self._gpus[uuid].label}: {reason}" for uuid, reason in self._faults.items())
        return f"No GPU is left. {'; '.join(faults)}."

    async def watch(self) -> None:
        while self._gpus:
            await self._look()
            await anyio.sleep(_POLL_SECONDS)

    async def check_now(self) -> None:
        """After a failure, which may be the first sign of a lost GPU."""
        if self._gpus:
            with anyio.move_on_after(_CHECK_LIMIT):
                await self._look()

    async def _look(self) -> None:
        try:
            inventory = await self._nvml.call(self._probe.inventory)
        except ProbeError as error:
            self._recorder.warn(f"{error} The run goes on with what it last saw.")
            return
        for uuid, known in self._gpus.items():
            gpu = _same_gpu(known, inventory.gpus)
            if gpu is None or gpu.problem:
                self.withdraw(uuid, gpu.problem if gpu and gpu.problem else "NVML has lost it")
            else:
                self._gpus[uuid] = gpu
        sample = GpusSampled(tuple(self._gpus.values()), time=time.time())
        self.devices.policy.observe(sample)
        if time.monotonic() >= self._log_at:
            self._log_at = time.monotonic() + _LOG_SECONDS
            self._recorder.write(sample)
        self.changed.ring()

    def _explain(self, reasons: dict[str, str]) -> None:
        if reasons != self._reasons:
            self._reasons = reasons
            self._recorder.write(Waiting(reasons))


def _same_gpu(known: Gpu, gpus: tuple[Gpu, ...]) -> Gpu | None:
    """A GPU that was lost before the NVML process started has only its number."""
    matches = (g for g in gpus if g.uuid == known.uuid or (not g.uuid and g.index == known.index))
    return next(matches, None)
