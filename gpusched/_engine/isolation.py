"""Keeps trials that share variables or files from seeing one another's unfinished work.

An attempt is an optimistic transaction. Hooks validate it when it has ended, and discard it if it
conflicts with another. Everything here is called on the event loop.
"""

from collections.abc import Callable

import anyio
from msgspec import Struct, field

from gpusched._engine.mailbox import Notifier
from gpusched._model.events import Notice
from gpusched._record.recorder import Recorder


class Transaction(Struct):
    """One attempt, from its start until it is accepted or discarded."""

    halt: Callable[[str], None]  # ends its process
    vacate: Callable[[], None]  # gives up its GPUs, once its process has ended
    is_running: bool = True
    is_accepted: bool = False
    conflict: str | None = None
    validation: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class Isolation:
    def __init__(self, recorder: Recorder, changed: Notifier) -> None:
        self.open_trials: set[int] = set()  # those that have been asked for, and not yet told
        self.transactions: dict[int, Transaction] = {}
        self.more_to_come = True
        self.may_discard_lone_attempts = False  # Then even their files must be observed.
        self.record_holders: dict[str, int] = {}
        """For each variable that is kept as a record, the trial whose value stands."""
        self._recorder, self._changed = recorder, changed
        self._is_serialized = False
        self._expected: dict[str, bool] = {}  # for each change, whether trials run alone until then

    @property
    def is_serial(self) -> bool:
        """Whether no attempt will ever run beside another."""
        return self._is_serialized or self._recorder.summary.calls[-1].started.slots == 1

    def is_first(self, number: int) -> bool:
        """Whether all trials with lower numbers have been told."""
        return number == min(self.open_trials)

    def is_last(self, number: int) -> bool:
        """Whether no trial with a higher number is open or still to come."""
        return not self.more_to_come and number == max(self.open_trials)

    def admits(self, number: int | None) -> bool:
        """Whether an attempt of this trial may start now. None stands for a new trial."""
        if not (self._is_serialized or any(self._expected.values())):
            return True
        return not self.transactions and number == min(self.open_trials, default=None)

    def discard(self, number: int, reason: str) -> None:
        """Ends the trial's attempt, unless it has been accepted. It runs again, at no cost."""
        transaction = self.transactions.get(number)
        if transaction and not (transaction.conflict or transaction.is_accepted):
            transaction.conflict = reason
            transaction.validation.cancel()
            if transaction.is_running:
                transaction.halt(reason)

    def serialize(self, text: str) -> None:
        """Runs one trial at a time from now on, and says why once.

        The attempts of all open trials but the lowest are discarded.
        """
        if self.is_serial:
            return
        self._is_serialized = True
        self._recorder.write(Notice(text, warning=True, serial=True))
        for number in [*self.transactions]:
            if not self.is_first(number):
                self.discard(number, "trials must run one at a time")

    def expect(self, change: str, alone: bool = False) -> None:
        """Says that an open trial may yet change something that later ones have read.

        With `alone`, that is so likely that no attempt should start beside another.
        """
        self._expected[change] = alone

    def settle(self, change: str) -> None:
        """Says that the change has been made, or is no longer expected."""
        if self._expected.pop(change, False):
            self.notify()

    @property
    def keeps_order(self) -> bool:
        """Whether an attempt that has ended must wait for its `turn`: a change is expected."""
        return bool(self._expected)

    async def turn(self, number: int) -> None:
        """Waits until all trials with lower numbers have been told."""
        await self.wait(number, lambda: self.is_first(number))

    async def wait(self, number: int, condition: Callable[[], bool]) -> None:
        """Waits until the condition holds. An attempt that has ended gives up its GPUs first."""
        while not condition():
            if (transaction := self.transactions.get(number)) and not transaction.is_running:
                transaction.vacate()
            await self._changed.next_notice().wait()

    def notify(self) -> None:
        """Wakes the tasks in `wait`, so that they check their conditions again."""
        self._changed.notify()
