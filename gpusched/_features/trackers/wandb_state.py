"""Attaches a trial to the Weights & Biases run that the script has started."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from gpusched._model.errors import one_line
from gpusched._worker import patches
from gpusched._worker.client import remark

_OWN_RUN = "For a run in each trial, call wandb.init() in the objective and not at top level."

_scripts_runs: set[str] = set()  # their ids


@dataclass(frozen=True)
class WandbState:
    run_id: str
    config_if_disabled: dict[str, Any] | None

    @classmethod
    def of_script(cls) -> "WandbState | None":
        run = getattr(sys.modules.get("wandb"), "run", None)
        if not type(run).__module__.startswith("wandb."):
            return None
        assert run is not None
        return cls(run.id, dict(run.config) if run.disabled else None)

    @contextmanager
    def around(self, trial: object) -> Iterator[None]:
        wandb = import_module("wandb")
        if self.config_if_disabled is not None:
            if wandb.run is None:
                wandb.init(mode="disabled", id=self.run_id, config=self.config_if_disabled)
        else:
            _scripts_runs.add(self.run_id)
            patches.enable_here("shared wandb run")
            try:
                wandb._attach(run_id=self.run_id)
            except wandb.Error as error:  # the objective may start a run of its own
                remark(f"Trials cannot join the script's wandb run: {one_line(error)}. {_OWN_RUN}")
        yield


def keep_scripts_run_open(wandb: Any) -> None:
    """The other trials, and the script, are still logging to it."""
    finish = wandb.Run._finish

    def _finish(run: Any, *args: Any, **kwargs: Any) -> None:
        if run.id in _scripts_runs:
            remark(f"A trial's finish() leaves the script's wandb run open. {_OWN_RUN}")
        else:
            finish(run, *args, **kwargs)

    wandb.Run._finish = _finish
