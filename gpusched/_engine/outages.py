"""The GPUs that are out of service, why, and which of them may come back."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from msgspec import Struct

from gpusched._devices.faulty_gpus import FaultEvidence
from gpusched._devices.host import is_gone
from gpusched._model.devices import Gpu
from gpusched._placement.policy import Request

_MOST_SENT_ON = 3  # trials that may wait for another GPU before the one they failed on rests
_RESTS = "trials that failed on it wait to be tried on another GPU"

Kind = Literal[
    "fatal",  # for the rest of the run
    "unreachable",  # NVML gives an error, which may pass; its trials run on
    "down",  # that error has lasted
    "failing",  # trials that fail on it succeed elsewhere
    "occupied",  # by a killed process that has yet to go
]


class Outage(Struct, frozen=True):
    kind: Kind
    reason: str
    since: float = 0.0

    @property
    def withdraws(self) -> bool:
        """Whether the GPU leaves the pool. Otherwise trials wait for it."""
        return self.kind in ("fatal", "down", "failing")

    @property
    def ends_trials(self) -> bool:
        return self.kind in ("fatal", "down")


def after_look(
    outage: Outage | None, problem: str | None, fatal: bool, now: float, patience: float
) -> Outage | None:
    """A GPU's outage, given what NVML now says is wrong with it."""
    if outage and outage.kind == "fatal":
        return outage
    if problem is None:
        return None
    if fatal:
        return Outage("fatal", problem)
    since = outage.since if outage else now
    return Outage("down" if now - since >= patience else "unreachable", problem, since)


class Outages:
    """Takes GPUs out of service, and brings them back."""

    def __init__(
        self, patience: float, on_change: Callable[[str, Outage | None, Outage | None], None]
    ) -> None:
        """`patience` is how long an NVML error may last before its GPU is withdrawn."""
        self.evidence = FaultEvidence()
        self.sent_on: dict[int, tuple[str, ...]] = {}  # by trial: the GPUs that it has to leave
        self._patience, self._on_change = patience, on_change
        self._by_nvml: dict[str, Outage | None] = {}
        self._failing: dict[str, Outage] = {}
        self._survivors: dict[str, dict[int, int]] = {}  # trial numbers, by GPU and pid
        self._outages: dict[str, Outage | None] = {}

    def of(self, uuid: str) -> Outage | None:
        return self._outages.get(uuid)

    def see(self, uuid: str, gpu: Gpu | None) -> None:
        """Take in what NVML says of it now."""
        problem, fatal = (gpu.problem, gpu.fatal) if gpu else ("NVML has lost it", False)
        self._by_nvml[uuid] = after_look(
            self._by_nvml.get(uuid), problem, fatal, time.monotonic(), self._patience
        )
        survivors = self._survivors.get(uuid, {})
        self._survivors[uuid] = {pid: n for pid, n in survivors.items() if not is_gone(pid)}
        self._update(uuid)

    def outlived(self, number: int, gpus: Sequence[str], pids: Collection[int]) -> None:
        for uuid in gpus:
            self._survivors.setdefault(uuid, {}).update(dict.fromkeys(pids, number))
            self._update(uuid)

    def succeeded(self, number: int, gpus: Sequence[str]) -> None:
        for uuid, reason in self.evidence.succeeded(number, gpus, time.monotonic()).items():
            self._failing[uuid] = Outage("failing", reason)
            self._update(uuid)

    def readmit(self, *, everyone: bool) -> None:
        for uuid in self.evidence.readmit(time.monotonic(), everyone=everyone):
            del self._failing[uuid]
            self._update(uuid)

    def resting(self, waiting: Sequence[Request]) -> dict[str, str]:
        """Returns the GPUs to get no new trial, since their quick failures would use the budget."""
        numbers = (request.number for request in waiting if request.number is not None)
        counts = Counter(uuid for number in numbers for uuid in self.sent_on.get(number, ()))
        return {uuid: _RESTS for uuid, count in counts.items() if count >= _MOST_SENT_ON}

    def _update(self, uuid: str) -> None:
        occupied = [
            Outage("occupied", f"process {pid} of trial {number} was killed, and has yet to go")
            for pid, number in self._survivors.get(uuid, {}).items()
        ]
        causes = filter(None, [self._by_nvml.get(uuid), self._failing.get(uuid), *occupied])
        before = self._outages.get(uuid)
        now = max(causes, key=lambda outage: (outage.ends_trials, outage.withdraws), default=None)
        if now != before:
            self._outages[uuid] = now
            self._on_change(uuid, before, now)
