"""What an attempt is told about itself. It travels in the environment, so children have it too."""

import json
import os
from dataclasses import dataclass, field

MASK, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
VARIABLE = "GPUSCHED_TRIAL"
FOLLOWER = "GPUSCHED_FOLLOWER"  # not empty in the ranks after 0 that --ddp starts
SUSPENDABLE = "GPUSCHED_SUSPENDABLE"  # not empty in an attempt that may be resized
# The file of a pickled function of (objective, study), for ranks that run the script again.
RANK_SET_UP = "GPUSCHED_RANK_SET_UP"
SEED_LIMIT = 2**31


@dataclass(frozen=True)
class Assignment:
    number: int
    attempt: int
    gpus: list[str]
    dir: str
    checkpoint_dir: str
    address: str = ""  # of the attempt's pipe; empty in a replay
    seeds: dict[str, int] = field(default_factory=dict)
    entry_script: str | None = None
    ddp: bool = False
    resized_after: int | None = None  # the last step reported before a resize

    @property
    def seed(self) -> int:
        """Of 31 bits, since R, LightGBM and others take no more."""
        return self.seeds.get("random", 0) % SEED_LIMIT

    def to_text(self) -> str:
        return json.dumps(vars(self))


def assignment() -> Assignment | None:
    """The attempt that this process belongs to, if any."""
    text = os.environ.get(VARIABLE)
    return Assignment(**json.loads(text)) if text else None
