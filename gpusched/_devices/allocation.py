"""What the batch job around a run allows it."""

import os
from collections.abc import Callable, Sequence

from gpusched._model import features
from gpusched._model.assignment import MASK
from gpusched._model.devices import Gpu


class Allocation:
    """The limits outside any batch job, which are none. A batch system has a subclass."""

    job_kind, gpu_request = "job", "the batch system's options"  # for messages
    gpu_numbers: str | None = None  # as a mask in bus order: "" for no GPU, None for no limit
    cpus: int | None = None
    is_requeued = False  # the job has run before, and runs its script again from the top
    repeats_term = False  # TERM comes more than once, so a second one does not mean "at once"

    def gpus_among(self, gpus: Sequence[Gpu]) -> list[Gpu] | None:
        """The GPUs that the job was given. None if it may use all that it sees."""
        return None

    def why_hidden(self) -> str:
        """Why a run cannot see one of the machine's GPUs."""
        if MASK in os.environ:
            return f"hidden by {MASK}={os.environ[MASK]!r}"
        return f"not given to this {self.job_kind} (ask for GPUs with {self.gpu_request})"

    def trial_variables(self, width: int) -> dict[str, str]:
        """For the environment of a trial with so many GPUs."""
        return {}

    def hide_tasks_until(self, is_over: Callable[[], bool]) -> None:
        """Keep a script's libraries from taking the job's tasks for the ranks of a trial."""


def current_allocation() -> Allocation:
    return features.call_first("plugin", "find_allocation") or Allocation()
