"""The points in a run at which the engine calls features."""

from contextlib import AbstractContextManager, nullcontext

from gpusched._engine.attempt import Attempt
from gpusched._model.outcome import Outcome


class Hook:
    """A feature's part in a run. It overrides what it needs. All is called on the event loop."""

    async def during_run(self) -> None:
        """Runs beside the trials, and is cancelled when the last has ended."""

    def on_demand(self, to_come: int | None) -> None:
        """Is told, before each placement, how many trials have yet to start, if that is known."""

    def holds_back_trials(self) -> bool:
        """Whether the next trial must wait until one of those that are running has ended."""
        return False

    async def before_attempt(self, attempt: Attempt) -> None:
        """Prepares an attempt that has its GPUs but no process. A halt cancels it.

        This is the time to add to its `variables` and `watchers`.
        """

    def on_result(self, attempt: Attempt) -> None:
        """Runs when the objective has ended: the last time to make the attempt `provisional`."""

    async def validate(self, attempt: Attempt, outcome: Outcome) -> None:
        """Checks a trial's last attempt once its tree is dead. Discarding it cancels this.

        This is the time to discard it, or to wait for other trials, through `Isolation`.
        """

    async def accept(self, attempt: Attempt, outcome: Outcome) -> None:
        """Takes in a valid attempt before its result is recorded, one attempt at a time."""

    async def on_discard(self, attempt: Attempt) -> None:
        """Clears up after a discarded attempt. In a serial run, the next one waits for this."""

    async def before_tell(self, number: int, outcome: Outcome) -> None:
        """Runs after a trial's last attempt. If it waits, the next `ask` may go first."""

    def around_tell(self, number: int, outcome: Outcome) -> AbstractContextManager[None]:
        """Wraps the `tell` and the trial's callbacks, in the study's thread."""
        return nullcontext()

    def after_tell(self, number: int) -> None:
        """Runs once the study has the trial's result."""

    def on_halt(self, at_once: bool) -> None:
        """Runs when all trials are told to end."""

    async def after_run(self) -> None:
        """Runs after the last trial has been told, or when the run has broken off."""
