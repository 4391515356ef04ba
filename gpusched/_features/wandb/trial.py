"""In a trial's process: gives the command what wandb's agent would, and follows its runs."""

import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from gpusched._features.wandb.listener import WandbListener
from gpusched._features.wandb.patches import CONFIG_WORD, NEEDS_CONFIG, SWEEP_ID
from gpusched._metrics.progress import Progress, Unreadable
from gpusched._metrics.reading import Metric
from gpusched._worker import patches
from gpusched._worker.context import current

_REMEDY = "so it ran without the trial's parameters; add ${args} to the space file's command"


class WandbTrial:
    """Sets the variables for the command when it is made."""

    def __init__(
        self,
        progress: Progress,
        metrics: Sequence[Metric],
        config: Mapping[str, Any] | None,
        needs_config: bool,
        defaults: Mapping[str, str],
    ) -> None:
        self._needs_config = needs_config
        self._config_events: set[bytes] = set()
        variables = {name: text for name, text in defaults.items() if not os.environ.get(name)}
        if config is not None:
            variables |= _as_under_agent(config)
        if needs_config:
            variables[NEEDS_CONFIG] = "1"
        os.environ.update(variables)
        patches.enable_in_children("wandb")
        progress.listeners[CONFIG_WORD.encode()] = self._config_events.add
        self._listener = WandbListener(progress, metrics, offline="WANDB_MODE" in variables)

    def names_seen(self) -> list[str]:
        return self._listener.names_seen()

    def conclude(self) -> None:
        """Raises Unreadable if the command's result cannot be that of the trial."""
        self._listener.conclude()
        if self._needs_config and not self._listener.was_used():
            raise Unreadable(f"the command never called wandb.init, {_REMEDY}")
        if self._config_events == {b"given"}:
            raise Unreadable(f"the command never read wandb.config, {_REMEDY}")


def _as_under_agent(config: Mapping[str, Any]) -> dict[str, str]:
    """Writes the configuration into the trial's folder, and returns the agent's variables."""
    file = Path(current().dir, "wandb-config.yaml")
    entries = {name: {"value": value} for name, value in config.items()}
    file.write_text(yaml.safe_dump({"wandb_version": 1, **entries}, sort_keys=False))
    return {
        "WANDB_SWEEP_PARAM_PATH": str(file),
        "WANDB_SWEEP_ID": SWEEP_ID,
        "WANDB_RUN_ID": secrets.token_hex(4),
    }
