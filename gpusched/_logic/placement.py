"""Where the next attempt runs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from gpusched._values.devices import Gpu
from gpusched._values.events import Event


@dataclass(frozen=True)
class Request:
    """What an attempt needs. A trial that the study has yet to create has no number."""

    number: int | None = None


@dataclass(frozen=True)
class Lease:
    """A place for one attempt, handed back when its whole process tree is dead."""

    slot: int  # no two leases held at once have the same
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True)
class Wait:
    """No place now. Reasons, by GPU label, are given unless our own trials fill the pool."""

    reasons: dict[str, str] = field(default_factory=dict)


class Policy(Protocol):
    @property
    def slots(self) -> int:
        """The most attempts that can run at once."""

    def observe(self, event: Event) -> None:
        """Learn from the run. Time reaches a policy only through events."""

    def place(self, request: Request, gpus: Sequence[Gpu], held: Collection[Lease]) -> Lease | Wait:
        """Choose among the GPUs that are usable now. Changes nothing."""


def free_slot(held: Collection[Lease]) -> int:
    taken = {lease.slot for lease in held}
    return next(slot for slot in range(len(taken) + 1) if slot not in taken)


@dataclass(frozen=True)
class CpuSlots:
    slots: int

    def observe(self, event: Event) -> None:
        pass

    def place(self, request: Request, gpus: Sequence[Gpu], held: Collection[Lease]) -> Lease | Wait:
        return Lease(free_slot(held)) if len(held) < self.slots else Wait()


@dataclass(frozen=True)
class WholeGpus:
    slots: int

    def observe(self, event: Event) -> None:
        pass

    def place(self, request: Request, gpus: Sequence[Gpu], held: Collection[Lease]) -> Lease | Wait:
        taken = {uuid for lease in held for uuid in lease.gpus}
        for gpu in gpus:
            if gpu.uuid not in taken:
                return Lease(free_slot(held), (gpu.uuid,))
        return Wait()
