"""Gives attempts their grants, learns from how they end, and keeps looking at the machine."""

import dataclasses
import os
import time
from collections.abc import Callable, Sequence

import anyio
from msgspec.structs import replace

from gpusched._devices.discovery import Devices, discover
from gpusched._devices.host import HostProbe, parent_of
from gpusched._devices.probe import Probe, ProbeError
from gpusched._devices.wrong_gpu import WrongGpuCheck
from gpusched._engine.mailbox import Notifier, SerialThread
from gpusched._engine.pool_gpus import GIVEN_BACK, PoolGpus, Waits
from gpusched._engine.retry import PastAttempt, lacked_room
from gpusched._model import events as ev
from gpusched._model.devices import Gpu, Inventory, Usage
from gpusched._model.errors import RunFailed, SetupError
from gpusched._model.messages import Ended
from gpusched._model.outcome import Outcome
from gpusched._model.settings import Settings
from gpusched._model.units import ONE_GPU, show_duration
from gpusched._placement.allocator import Allocator
from gpusched._placement.occupancy import Idleness
from gpusched._placement.policy import GpuState, Grant, Host, Policy, Request, Wait
from gpusched._record.recorder import Recorder

_POLL_SECONDS = 0.5
_LOG_SECONDS = 5.0
_CHECK_LIMIT = 2.0


class Pool:
    def __init__(
        self,
        devices: Devices,
        settings: Settings,
        probe: Probe,
        nvml: SerialThread,
        recorder: Recorder,
    ) -> None:
        self.devices = devices
        self.changed = Notifier()
        self.on_give_up: Callable[[RunFailed], None] = lambda error: None
        self._settings = settings
        self._probe, self._nvml, self._recorder = probe, nvml, recorder
        self._allocator = Allocator(
            devices.policy, use_busy=settings.use_busy_gpus, caller=os.getpid()
        )
        self._waits = Waits()
        self.gpus = PoolGpus(
            devices, settings, probe.limit, self._allocator, self._waits, recorder, self.changed
        )
        self._outages = self.gpus.outages
        self._testing_gpu: set[int] = set()  # trials whose next attempt is a test of their last GPU
        self._supervisors: dict[int, int] = {}
        self._numbers: dict[int, int] = {}  # of the trials, by slot
        self._host = HostProbe(devices.allocation.cpus, reads_masks=bool(devices.chosen))
        self._looking, self._wrong_gpu = anyio.Lock(), WrongGpuCheck(devices.machine)
        self._idleness = Idleness()
        self._said: dict[str, str] = {}
        self._log_at = 0.0

    def use_policy(self, policy: Policy) -> None:
        """Replaces the placement policy. Call it before the first trial."""
        self.devices.policy = self._allocator.policy = policy

    # ---- grants ----

    def take(self, request: Request, ahead: Sequence[Request] = ()) -> Grant | None:
        """Grants a place if there is one. `ahead` are the older requests that still wait."""
        while True:
            self.gpus.swap_in_spares()
            decision = self._decide(request, ahead)
            if isinstance(decision, Wait):
                self._wait(decision)
                return None
            if all(map(self.gpus.claim, decision.gpus)):
                self._allocator.grant(decision, time.time())
                self._waits.granted(self.gpus.get(uuid).label for uuid in decision.gpus)
                self._explain()
                return decision

    def _decide(self, request: Request, ahead: Sequence[Request]) -> Grant | Wait:
        in_service = [self.gpus.get(uuid) for uuid in self.gpus.in_service()]
        self._outages.readmit(everyone=not self.gpus.could_host(in_service))
        if request.number is None:
            request = replace(request, barred=self._outages.resting(ahead))
        offer = self.gpus.offer()
        decision = self._allocator.decide(self._steered(request), map(self._steered, ahead), offer)
        if (
            isinstance(decision, Wait)
            and request.most_on_gpu
            and not (ahead or self._allocator.held)
        ):
            return self._allocator.decide(request, (), offer)  # only the barred GPU is large enough
        return decision

    def _steered(self, request: Request) -> Request:
        if request.number is None or request.number not in self._testing_gpu:
            return request
        allowed = self._gpus_to_retry_on(request.number)
        barred = dict.fromkeys(uuid for uuid in self.gpus.uuids if uuid not in allowed)
        return replace(request, barred=barred) if allowed else request

    def _gpus_to_retry_on(self, number: int) -> list[str]:
        """Where the trial can show whether its GPU was at fault. Empty if nowhere."""
        evidence = self._outages.evidence
        # The retry waits for a GPU that others hold only if its own is known to be faulty.
        patient = evidence.met_faulty_gpu(number)
        gpus = [uuid for uuid in self.gpus.in_service() if patient or not self.gpus.is_taken(uuid)]
        found = evidence.gpus_to_retry_on(number, gpus, self._settings.gpus_per_trial.least)
        return found if self.gpus.could_host(list(map(self.gpus.get, found))) else []

    def started(self, grant: Grant, number: int, pid: int) -> None:
        """Notes the process of the attempt on this grant, so that its tree can be measured."""
        self._supervisors[grant.slot] = parent_of(pid) or pid
        self._numbers[grant.slot] = number

    def states(self) -> list[GpuState]:
        return self._allocator.states(self.gpus.offer())

    def usage_of(self, grant: Grant) -> Usage:
        """Returns what the attempt on this grant has used, once it has ended."""
        usage = self._allocator.usage_of(grant, time.time())
        return replace(usage, gpu_in_doubt=self._numbers.get(grant.slot) in self._testing_gpu)

    def give_back(self, grant: Grant) -> None:
        self._allocator.give_back(grant)
        self._supervisors.pop(grant.slot, None)
        self._numbers.pop(grant.slot, None)
        self.gpus.release_idle([uuid for uuid in grant.gpus if uuid in self.gpus.retired])
        self.changed.notify()

    def finish(self) -> None:
        """Releases the GPUs after the last trial, and says so if sharing them would have paid."""
        self.devices.claims.close()
        run = self._recorder.summary
        could_share = len(run.trials) > len(self.gpus.uuids) and not run.calls[-1].is_serial
        if could_share and (advice := self._idleness.advice(self._settings)):
            self._recorder.write(ev.Notice(advice))

    def _wait(self, wait: Wait) -> None:
        reasons = wait.reasons
        if not self.gpus.in_service():
            reasons = {self.gpus.get(uuid).label: GIVEN_BACK for uuid in sorted(self.gpus.retired)}
        waited = self._waits.refused(reasons, time.monotonic(), idle=not self._allocator.held)
        self._explain()
        if (limit := self._settings.wait_timeout) and waited >= limit:
            why = "; ".join(f"{label}: {reason}" for label, reason in self._said.items())
            message = f"No GPU came free in {show_duration(limit)} (--wait-timeout). {why}."
            self.on_give_up(RunFailed(message))

    def _explain(self) -> None:
        if self._waits.reasons != self._said:
            self._said = dict(self._waits.reasons)
            self._recorder.write(ev.Waiting(self._said))

    async def add(self, entry: int | str) -> Gpu:
        """Take a further GPU into the pool. Raises SetupError if it cannot be used."""
        if not self.gpus.uuids:
            raise SetupError("This run is on CPU slots, so it cannot take a GPU.")
        wanted = dataclasses.replace(self._settings, gpus=(entry,), gpus_per_trial=ONE_GPU)
        found = await self._nvml.call(discover, wanted, self._probe, self.devices.allocation)
        gpus: list[Gpu] = found.chosen
        self.gpus.add(gpus)
        return gpus[0]

    # ---- learning from an attempt's end ----

    def judge(self, number: int, grant: Grant, outcome: Outcome, ended: Ended) -> Outcome:
        """Learn from an attempt's end. Returns its outcome, with what only the pool knows."""
        outages = self._outages
        self._testing_gpu.discard(number)
        outages.sent_on.pop(number, None)
        if ended.survivors:
            pids = ", ".join(map(str, ended.survivors))
            self._recorder.warn(f"Process {pids} of trial {number} cannot be killed yet.")
            outages.outlived(number, grant.gpus, ended.survivors)
        usage = self.usage_of(grant)
        if outcome.cause is None:
            outages.succeeded(number, grant.gpus)
        elif lacked_room(PastAttempt(grant, outcome, usage)):
            if not usage.shared:
                outages.sent_on[number] = grant.gpus
        elif grant.gpus and outcome.may_be_gpu_fault:
            return self._judge_cuda_error(number, grant, outcome)
        return self.devices.script.explain(outcome, list(map(self.gpus.get, grant.gpus)))

    def _judge_cuda_error(self, number: int, grant: Grant, outcome: Outcome) -> Outcome:
        for uuid in grant.gpus:
            if (outage := self._outages.of(uuid)) and outage.kind == "unreachable":
                message = f"{self.gpus.get(uuid).label}: {outage.reason} ({outcome.message})"
                return replace(outcome, cause="gpu-lost", message=message, advice="")
        is_suspect = self._outages.evidence.failed(number, grant.gpus, outcome.message)
        if is_suspect and self._gpus_to_retry_on(number):
            self._testing_gpu.add(number)
            self._outages.sent_on[number] = grant.gpus
            text = (
                "Several trials in a row failed on one GPU with CUDA errors. Such trials run once "
                "more, on another GPU, to tell a faulty GPU from faulty parameters."
            )
            self._recorder.write(ev.Notice(text))
        return outcome

    # ---- looking at the machine ----

    async def watch(self) -> None:
        while True:
            await self._look()
            self.changed.notify()
            looked_at = time.monotonic()
            await anyio.sleep(_POLL_SECONDS)
            self._waits.lapse(looked_at)
            self._explain()
            self.gpus.tidy_claims()
            self._idleness.see(self._allocator.gpus.values())

    async def check_now(self) -> None:
        """Samples the GPUs at once, since a failure may come from a lost GPU or a foreign job."""
        if self.gpus.uuids:
            with anyio.move_on_after(_CHECK_LIMIT):
                await self._look()

    async def _look(self) -> None:
        async with self._looking:
            self._allocator.begin_look()
            supervisors = dict(self._supervisors)
            try:
                host, inventory = await self._nvml.call(self._ask_machine, supervisors)
            except ProbeError as error:
                self._recorder.warn(f"{error} The run goes on with what it last saw.")
                self.gpus.look_for_other_runs([])
                return
            trees = {
                s: t for s, t in host.trees.items() if self._supervisors.get(s) == supervisors[s]
            }
            self._take_in(replace(host, trees=trees), inventory)

    def _ask_machine(self, supervisors: dict[int, int]) -> tuple[Host, Inventory]:
        host = self._host.look(supervisors)
        return host, self._probe.inventory() if self.gpus.uuids else Inventory(None, ())

    def _take_in(self, host: Host, inventory: Inventory) -> None:
        gpus = self.devices.script.named_in(inventory.gpus)
        sound = self.gpus.see(gpus)
        for slot, tree in host.trees.items():
            grant = self._allocator.held[slot]
            if text := self._wrong_gpu.warning(self._numbers[slot], grant, tree, gpus):
                self._recorder.warn(text)
        self._allocator.see(sound, host, time.time())
        self.gpus.look_for_other_runs(sound)
        if self.gpus.uuids and time.monotonic() >= self._log_at:
            self._log_at = time.monotonic() + _LOG_SECONDS
            self._recorder.write(ev.GpusSampled(tuple(map(self.gpus.get, self.gpus.uuids))))
