"""What a placement policy is asked, and what it answers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from gpusched._model import events as ev
from gpusched._model.devices import Gpu
from gpusched._model.events import Event

POLICY_EVENTS = (
    *(ev.AttemptStarted, ev.Reported, ev.Logged, ev.AttemptEnded),
    *(ev.GpuAdded, ev.GpuWithdrawn),
)
"""What a policy observes. The event loop alone writes these, so a policy needs no lock."""


class Request(Struct, frozen=True):
    """What an attempt needs. A trial that the study has yet to create has no number."""

    number: int | None = None
    memory: int = 0  # beyond what the policy gives any trial
    most_on_gpu: int | None = None  # trials on its GPU; 1 also asks for the largest GPU
    # The GPUs that it must not get, each with any reason that the user should see.
    barred: Mapping[str, str | None] = {}


class Grant(Struct, frozen=True):
    """A place for one attempt, handed back when its whole process tree is dead."""

    slot: int  # no two grants held at once have the same
    gpus: tuple[str, ...] = ()
    memory: int = 0  # reserved for it, whether or not it has allocated yet
    most_on_gpu: int | None = None  # as requested
    may_share: bool = False
    on_largest: bool = True  # no GPU of the pool had more memory available


class Wait(Struct, frozen=True):
    """The answer when there is no place yet. It has no reasons if our trials fill the pool."""

    reasons: dict[str, str] = {}  # by GPU label
    gpus: tuple[str, ...] = ()  # to be kept from younger requests, so that this one gets its turn


class GpuState(Struct):
    """A GPU of the pool, as placement sees it."""

    gpu: Gpu
    grants: Sequence[Grant] = ()
    peaks: Mapping[int, int] = {}  # memory so far, by slot
    others: int = 0  # memory held by what is not a trial of this run
    holders: str = ""  # says who holds that memory
    blocked: str | None = None  # why nothing may start on it
    kept: bool = False  # it is reserved for an older request

    @property
    def space(self) -> float:
        """The memory that this run's trials can have between them."""
        capacity = self.gpu.capacity
        return float("inf") if capacity is None else max(0, capacity - self.others)


class Tree(Struct, frozen=True):
    """The live processes of an attempt."""

    pids: frozenset[int]
    rss: int = 0
    cores: float | None = None  # recent CPU seconds per second
    # The CUDA variables of the programs that it has started, by pid, where they have a mask.
    masks: Mapping[int, Mapping[str, str]] = {}


class Host(Struct, frozen=True):
    cpus: int
    free_memory: int
    trees: Mapping[int, Tree] = {}  # by slot, once it has a process


class Measurement(Struct, frozen=True):
    """One sample of the machine. Samples are too frequent for the event log."""

    time: float
    host: Host
    peaks: Mapping[int, int]  # GPU memory so far, by slot
    guessed: Collection[int] = ()  # the slots whose share of a GPU's memory NVML does not tell


class Policy(Protocol):
    @property
    def slots(self) -> int:
        """The most attempts that can run at once."""

    @property
    def aim(self) -> int:
        """How many attempts it means to run at once, for now."""

    def observe(self, event: Event | Measurement) -> None:
        """Learn from the run. Time reaches a policy only through events."""

    def place(
        self, request: Request, states: Sequence[GpuState], held: Collection[Grant]
    ) -> Grant | Wait:
        """Choose among the pool's GPUs. Changes nothing."""


def free_slot(held: Collection[Grant]) -> int:
    taken = {grant.slot for grant in held}
    return next(slot for slot in range(len(taken) + 1) if slot not in taken)


class CpuSlots(Struct, frozen=True):
    slots: int

    @property
    def aim(self) -> int:
        return self.slots

    def observe(self, event: Event | Measurement) -> None:
        pass

    def place(
        self, request: Request, states: Sequence[GpuState], held: Collection[Grant]
    ) -> Grant | Wait:
        return Grant(free_slot(held)) if len(held) < self.slots else Wait()
