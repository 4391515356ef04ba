"""Which GPUs the pool has now: less those that have failed, been given back or been claimed."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from gpusched._devices.claims import holder_of
from gpusched._devices.discovery import Devices
from gpusched._engine.mailbox import Notifier
from gpusched._engine.outages import Outage, Outages
from gpusched._model import events as ev
from gpusched._model.devices import Gpu
from gpusched._model.errors import SetupError
from gpusched._model.settings import Settings
from gpusched._placement.allocator import Allocator
from gpusched._placement.multi_gpu import widest
from gpusched._record.recorder import Recorder

GIVEN_BACK = "given back by the run's owner"


_LAPSES_AFTER = 2.0  # seconds in which no request met the reason
_REWORDED_AFTER = 30.0  # the amounts in a reason change all the time


class Waits:
    """Why the run waits for each GPU. It is asked many times a second, and must not flicker."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        self._worded: dict[str, float] = {}
        self._met: dict[str, float] = {}
        self._idle_since: float | None = None

    def refused(self, reasons: Mapping[str, str], now: float, *, idle: bool) -> float:
        """Returns for how long the run has been waiting with nothing running."""
        for label, reason in reasons.items():
            self._met[label] = now
            if label not in self.reasons or now - self._worded[label] >= _REWORDED_AFTER:
                self.reasons[label], self._worded[label] = reason, now
        if not (idle and self.reasons):
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = now
        return 0.0 if self._idle_since is None else now - self._idle_since

    def granted(self, labels: Iterable[str]) -> None:
        self._idle_since = None
        for label in labels:
            self.reasons.pop(label, None)

    def lapse(self, now: float) -> None:
        """Forgets the reasons that no request has met lately."""
        self.reasons = {
            label: reason
            for label, reason in self.reasons.items()
            if now - self._met[label] < _LAPSES_AFTER
        }
        if not self.reasons:
            self._idle_since = None


class PoolGpus:
    def __init__(
        self,
        devices: Devices,
        settings: Settings,
        patience: float,
        allocator: Allocator,
        waits: Waits,
        recorder: Recorder,
        changed: Notifier,
    ) -> None:
        self.uuids = [gpu.uuid for gpu in devices.chosen]  # none on CPU slots
        self.retired: set[str] = set()
        self.outages = Outages(patience, self._outage_changed)
        self.on_fault: Callable[[str, str], None] = lambda uuid, reason: None
        self._settings, self._claims, self._allocator = settings, devices.claims, allocator
        self._waits, self._recorder, self._changed = waits, recorder, changed
        self._spares = [gpu.uuid for gpu in devices.spares]
        self._other_runs: dict[str, str] = {}  # that hold GPUs, until the next look
        for gpu in (*devices.chosen, *devices.spares):
            allocator.watch(gpu)

    def get(self, uuid: str) -> Gpu:
        return self._allocator.gpus[uuid].gpu

    def in_service(self) -> list[str]:
        return [u for u in self.uuids if not self._is_withdrawn(u) and u not in self.retired]

    def _is_withdrawn(self, uuid: str) -> bool:
        outage = self.outages.of(uuid)
        return outage is not None and outage.withdraws

    def offer(self) -> dict[str, str | None]:
        return {
            uuid: outage.reason if (outage := self.outages.of(uuid)) else self._other_run_on(uuid)
            for uuid in self.in_service()
        }

    def could_host(self, gpus: Sequence[Gpu]) -> bool:
        return widest(gpus) >= self._settings.gpus_per_trial.least

    # ---- GPUs that come and go ----

    def retire(self, uuid: str) -> None:
        """Start nothing more on this GPU."""
        self.retired.add(uuid)
        self.release_idle([uuid])
        self._withdraw(uuid, GIVEN_BACK)
        self._changed.notify()

    def _withdraw(self, uuid: str, reason: str) -> None:
        self._waits.granted([self.get(uuid).label])
        self._recorder.write(ev.GpuWithdrawn(uuid, reason))

    def add(self, gpus: Sequence[Gpu]) -> None:
        for gpu in gpus:
            if (outage := self.outages.of(gpu.uuid)) and outage.withdraws:
                raise SetupError(f"{gpu.label} was withdrawn: {outage.reason}.")
        for gpu in gpus:
            self._allocator.watch(gpu)
            self.uuids = list(dict.fromkeys([*self.uuids, gpu.uuid]))
            self._spares = [uuid for uuid in self._spares if uuid != gpu.uuid]
            self.retired.discard(gpu.uuid)
            self._recorder.write(ev.GpuAdded(gpu))
        self._changed.notify()

    def see(self, machine: tuple[Gpu, ...]) -> list[Gpu]:
        """Take in what NVML says. Returns those, spares included, that have no problem."""
        sound = []
        for uuid in (*self.uuids, *self._spares):
            gpu = _same_gpu(self.get(uuid), machine)
            self.outages.see(uuid, gpu)
            if gpu and not gpu.problem:
                sound.append(gpu)
        return sound

    def _outage_changed(self, uuid: str, before: Outage | None, now: Outage | None) -> None:
        if uuid not in self.uuids:
            return
        gpu, was_out = self.get(uuid), before is not None and before.withdraws
        if now and now.withdraws and not was_out:
            self._withdraw(uuid, now.reason)
        elif was_out and uuid in self.in_service():
            self._recorder.write(ev.GpuAdded(gpu))
        if now and now.ends_trials:
            self.on_fault(uuid, f"{gpu.label} was withdrawn: {now.reason}")
        self._changed.notify()

    def why_none_is_left(self) -> str | None:
        outages = {uuid: self.outages.of(uuid) for uuid in self.uuids}
        lost = {uuid: out.reason for uuid, out in outages.items() if out and out.ends_trials}
        sound = [self.get(uuid) for uuid in self.uuids if uuid not in lost]
        if not self.uuids or self.could_host(sound):
            return None
        faults = (f"{self.get(uuid).label}: {reason}" for uuid, reason in lost.items())
        lack = "Too few GPUs are left for --gpus-per-trial" if sound else "No GPU is left"
        return f"{lack}. {'; '.join(faults)}."

    # ---- other runs ----

    def claim(self, uuid: str) -> bool:
        try:
            holder = self._claims.take(uuid)
        except OSError as error:
            self._recorder.warn(f"GPUs cannot be claimed ({error}): another run may take them too.")
            return True
        if holder is None or not self._heeds_claims(uuid):
            return True
        self._other_runs[uuid] = holder
        return False

    def look_for_other_runs(self, sound: Sequence[Gpu]) -> None:
        self._other_runs = {
            gpu.uuid: holder
            for gpu in sound
            if gpu.uuid not in self._claims
            and self._heeds_claims(gpu.uuid)
            and (holder := holder_of(gpu.uuid))
        }

    def tidy_claims(self) -> None:
        self.release_idle([*self.uuids, *self._spares])
        self._claims.tidy()

    def _heeds_claims(self, uuid: str) -> bool:
        """Whether another run's claim bars the GPU. Memory that it has reserved cannot be seen."""
        settings = self._settings
        return not settings.use_busy_gpus or self.get(uuid).exclusive or bool(settings.gpu_memory)

    def _other_run_on(self, uuid: str) -> str | None:
        if uuid not in self._other_runs:
            return None
        holders = self._allocator.gpus[uuid].foreign_processes.text
        return f"{self._other_runs[uuid]} has it" + (f": {holders}" if holders else "")

    def release_idle(self, uuids: Sequence[str]) -> None:
        for uuid in uuids:
            if not self._allocator.gpus[uuid].attempts:
                self._claims.release(uuid)

    def is_taken(self, uuid: str) -> bool:
        state = self._allocator.state(uuid)
        short = state.space < (self._settings.gpu_memory or 0)
        return uuid in self._other_runs or bool(state.blocked or self.outages.of(uuid)) or short

    def swap_in_spares(self) -> None:
        """Under `--gpus N`, swaps each GPU that others hold for a spare one that is free."""
        for uuid in self.in_service() if self._spares else ():
            if self._allocator.gpus[uuid].attempts or not self.is_taken(uuid):
                continue
            if free := [spare for spare in self._spares if not self.is_taken(spare)]:
                spare = max(free, key=lambda spare: self._allocator.state(spare).space)
                self.uuids[self.uuids.index(uuid)] = spare
                self._spares[self._spares.index(spare)] = uuid
                self._recorder.write(ev.GpuAdded(self.get(spare)))
                why = out.reason if (out := self.outages.of(uuid)) else "others are using it"
                self._withdraw(uuid, f"{why}, and {self.get(spare).label} takes its place")


def _same_gpu(known: Gpu, gpus: tuple[Gpu, ...]) -> Gpu | None:
    """Finds a GPU by its UUID, or by its number if it was lost before NVML could name it."""
    matches = (g for g in gpus if g.uuid == known.uuid or (not g.uuid and g.index == known.index))
    return next(matches, None)
