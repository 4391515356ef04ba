"""Makes `accelerate launch` use the trial's port and GPUs. This runs in the command's Python.

No variable can do that: accelerate ignores MASTER_PORT, and a configuration's `gpu_ids` replaces
CUDA_VISIBLE_DEVICES.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def keep_to_trial(launch: Any) -> None:
    """`launch` is accelerate.utils.launch, whose functions turn the options into variables."""
    for name in (
        "prepare_simple_launcher_cmd_env",
        "prepare_multi_gpu_env",
        "prepare_deepspeed_cmd_env",
    ):
        setattr(launch, name, _with_trials_options(getattr(launch, name)))


def _with_trials_options(prepare: Any) -> Any:
    def prepare_for_trial(args: Any) -> Any:
        args.gpu_ids = "all"
        if (args.num_machines or 1) == 1 and "MASTER_PORT" in os.environ:
            args.main_process_port = int(os.environ["MASTER_PORT"])
        return prepare(args)

    return prepare_for_trial
