"""How the engine meets what it does not know: where trials come from, and the features."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Protocol

from gpusched._model.events import Logged, Reported
from gpusched._model.messages import Call, Reply, Report
from gpusched._model.outcome import Outcome, Supply

if TYPE_CHECKING:
    from gpusched._engine.attempt import Attempt
    from gpusched._engine.scheduler import Scheduler


class TrialSource(Protocol):
    """Makes trials and takes their results. Its calls may block, so they get the study's thread."""

    on_lost: Callable[[int], None]
    """Set by the scheduler. Called in any thread with a running trial that is no longer ours."""

    def ask(self, budget_left: bool) -> int | Supply:
        """A new trial's number, or why there is none."""

    def answer(self, number: int, call: Call) -> Reply:
        """What a running trial asks, such as a parameter's value."""

    def store_reports(self, number: int, reports: deque[Report]) -> None:
        """Takes at least one report from the front."""

    def tell(self, number: int, outcome: Outcome) -> None:
        """Once for each trial."""

    # These four are called from other threads.

    def may_have_work(self, budget_left: bool) -> bool: ...

    @property
    def replacements_left(self) -> int: ...

    def sync(self) -> None:
        """Make what has been told survive a power cut."""

    def give_up(self) -> None:
        """The run is being stopped: wait no longer for a storage that does not answer."""


class Hook:
    """A feature's part in a run. It overrides what it needs. All is called on the event loop."""

    async def during_run(self, scheduler: "Scheduler") -> None:
        """Runs beside the trials, and is cancelled when the last has ended."""

    def on_demand(self, to_come: int | None) -> None:
        """Before each placement: how many trials have yet to start, if that is known."""

    def holds_back_trials(self) -> bool:
        """Whether the next trial must wait until one of those that are running has ended."""
        return False

    async def before_attempt(self, attempt: "Attempt") -> None:
        """It has its GPUs, but no process yet. Cancelled if the attempt is halted.

        This is the time to add to its `variables`.
        """

    async def during_attempt(self, attempt: "Attempt") -> None:
        """Runs beside its process, and is cancelled when the whole tree is dead."""

    def keeps_report(self, attempt: "Attempt", report: Reported) -> bool:
        return True

    def on_log(self, attempt: "Attempt", logged: Logged) -> None:
        """It has logged further metrics, and they are in the event log."""

    async def on_message(self, attempt: "Attempt", topic: str, data: bytes) -> None:
        """One of its processes has called `send_to_hooks`. Its next message waits for this."""

    async def suspends(self, attempt: "Attempt", after_report: bool) -> bool:
        """Whether it must end now, and go on later. Asked only of a `suspendable` attempt."""
        return False

    async def on_failure(self, attempt: "Attempt") -> None:
        """It has failed, and its cause is about to be decided."""

    def on_result(self, attempt: "Attempt") -> None:
        """Its objective has ended. This is the last time to make it `provisional`."""

    async def validate(self, attempt: "Attempt", outcome: Outcome) -> None:
        """It is to be the trial's last, and its tree is dead. Cancelled if it is discarded.

        This is the time to discard it, or to wait for other trials, through `Isolation`.
        """

    async def accept(self, attempt: "Attempt", outcome: Outcome) -> None:
        """It is valid, and its result is about to be recorded. One attempt is here at a time."""

    async def on_discard(self, attempt: "Attempt") -> None:
        """It has been discarded, and its tree is dead. In a serial run, the next waits for this."""

    async def before_tell(self, number: int, outcome: Outcome) -> None:
        """The trial has had its last attempt. Waiting here lets the next `ask` go first."""

    def around_tell(self, number: int, outcome: Outcome) -> AbstractContextManager[None]:
        """In the study's thread, around the `tell` and the trial's callbacks."""
        return nullcontext()

    def after_tell(self, number: int) -> None:
        """The study has the trial's result."""

    def on_halt(self, at_once: bool) -> None:
        """All trials are being ended."""

    async def after_run(self) -> None:
        """The last trial has been told, or the run has broken off."""
