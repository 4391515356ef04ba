"""A repeat's number and seed, inside its processes.

A sweep's Python loads this module too, and may lack Optuna.
"""

import atexit
import hashlib
import os
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpusched._model.assignment import FOLLOWER, VARIABLE, Assignment, assignment
from gpusched._worker.patches import enable_in_children, on_import

_SEEDED = "GPUSCHED_SEEDED"
_DRAWS_FILE = ".draws"


@dataclass(frozen=True)
class Repeat:
    """Gives a repeat's processes its number and seed, and notes what they drew with the seed."""

    runs_command: bool
    draws_attr: str
    torch_seed_attr: str

    @contextmanager
    def around(self, trial: Any) -> Iterator[None]:
        own = assignment()
        assert own is not None
        # After a stop, a repeat gets a new folder. It goes on in the one with its checkpoint.
        folder = Path(own.checkpoint_dir).resolve().parent
        given = replace(own, number=trial.number, dir=str(folder))
        os.environ[VARIABLE] = given.to_text()
        if self.runs_command:
            enable_in_children("seeds")
        try:
            yield
        finally:
            os.environ[VARIABLE] = own.to_text()
        if os.environ.get(FOLLOWER):
            return
        if self.runs_command:
            with suppress(FileNotFoundError):  # the command is no Python program
                trial.set_user_attr(self.draws_attr, Path(given.dir, _DRAWS_FILE).read_text())
                Path(given.dir, _DRAWS_FILE).unlink()
            return
        trial.set_user_attr(self.draws_attr, _digest_of_draws(given.seed))
        if initial_seed := getattr(sys.modules.get("torch"), "initial_seed", None):
            trial.set_user_attr(self.torch_seed_attr, initial_seed())


def _digest_of_draws(seed: int) -> str:
    """Digests the states of the global generators that are no longer as the seed left them.

    Two repeats on different seeds have the same digest only if neither drew from its seed.
    """
    states = [(random.getstate(), random.Random(seed).getstate())]
    if numpy := sys.modules.get("numpy.random"):
        states.append((numpy.get_state(), numpy.RandomState(seed).get_state()))
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        assert torch is not None
        fresh = torch.Generator().manual_seed(seed)
        states.append((torch.get_rng_state().tolist(), fresh.get_state().tolist()))
    used = [now for state, start in states if (now := pickle.dumps(state)) != pickle.dumps(start)]
    return hashlib.sha256(b"".join(used)).hexdigest()[:16]


def seed_program() -> None:
    """Seeds a sweep's Python program, but not its workers, which would all draw alike."""
    if (given := assignment()) is None or _SEEDED in os.environ:
        return
    os.environ[_SEEDED], seed = "1", given.seed
    random.seed(seed)
    on_import("numpy.random", lambda random: random.seed(seed))
    on_import("torch", lambda torch: torch.manual_seed(seed))
    on_import("tensorflow", lambda tensorflow: tensorflow.random.set_seed(seed))
    atexit.register(_note_draws, given)


def _note_draws(given: Assignment) -> None:
    with suppress(OSError), open(Path(given.dir, _DRAWS_FILE), "a") as file:
        file.write(_digest_of_draws(given.seed))
