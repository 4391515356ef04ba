"""A repeat's seed, inside its processes. A sweep's Python, which loads this, may lack Optuna."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpusched._model.assignment import FOLLOWER, assignment
from gpusched._worker.patches import enable_in_children, on_import

TORCH_SEED = "gpusched:torch_seed"  # a repeat's user attribute
_SEEDED = "GPUSCHED_SEEDED"


class TorchSeedNote:
    """On a GPU, repeats differ a little even if the objective fixes its seed, which hides that."""

    @contextmanager
    def around(self, trial: Any) -> Iterator[None]:
        yield
        initial_seed = getattr(sys.modules.get("torch"), "initial_seed", None)
        if initial_seed and not os.environ.get(FOLLOWER):
            trial.set_user_attr(TORCH_SEED, initial_seed())


class CommandSeeds:
    """Seeds a sweep's command if it is a Python program."""

    @contextmanager
    def around(self, trial: object) -> Iterator[None]:
        enable_in_children("seeds")
        yield


def seed_program() -> None:
    """Not in the program's own workers, which would then all draw the same numbers."""
    if (given := assignment()) is None or _SEEDED in os.environ:
        return
    os.environ[_SEEDED], seed = "1", given.seed
    on_import("random", lambda random: random.seed(seed))
    on_import("numpy.random", lambda random: random.seed(seed))
    on_import("torch", lambda torch: torch.manual_seed(seed))
    on_import("tensorflow", lambda tensorflow: tensorflow.random.set_seed(seed))
