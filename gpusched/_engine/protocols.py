"""The points in a run at which the engine calls features."""

from contextlib import AbstractContextManager, nullcontext

from gpusched._engine.attempt import Attempt
from gpusched._model.outcome import Outcome


class Hook:
    """A feature's part in a run. It overrides what it needs. All is called on the event loop."""

    async def during_run(self) -> None:
        """Runs beside the trials, and is cancelled when the last has ended."""

    def on_demand(self, to_come: int | None) -> None:
        """Before each placement: how many trials have yet to start, if that is known."""

    def holds_back_trials(self) -> bool:
        """Whether the next trial must wait until one of those that are running has ended."""
        return False

    async def before_attempt(self, attempt: Attempt) -> None:
        """It has its GPUs, but no process yet. Cancelled if the attempt is halted.

        This is the time to add to its `variables` and `watchers`.
        """

    def on_result(self, attempt: Attempt) -> None:
        """Its objective has ended. This is the last time to make it `provisional`."""

    async def validate(self, attempt: Attempt, outcome: Outcome) -> None:
        """It is to be the trial's last, and its tree is dead. Cancelled if it is discarded.

        This is the time to discard it, or to wait for other trials, through `Isolation`.
        """

    async def accept(self, attempt: Attempt, outcome: Outcome) -> None:
        """It is valid, and its result is about to be recorded. One attempt is here at a time."""

    async def on_discard(self, attempt: Attempt) -> None:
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
