"""What the engine needs of a study. It keeps Optuna out of the engine."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from gpusched._model.messages import Call, Reply, Report
from gpusched._model.outcome import Outcome, Supply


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
        """Stores a trial's outcome. It is called once for each trial."""

    # These four are called from other threads.

    def may_have_work(self, budget_left: bool) -> bool: ...

    @property
    def replacements_left(self) -> int: ...

    def sync(self) -> None:
        """Make what has been told survive a power cut."""

    def give_up(self) -> None:
        """The run is being stopped: wait no longer for a storage that does not answer."""
