"""How a trial's parameters reach `wandb.config`: by the file and variable of wandb's own agent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from gpusched._worker import patches


@dataclass(frozen=True)
class WandbSetup:
    gives_config: bool = False
    needs_config: bool = False  # the command has no other way to get the parameters
    defaults: Mapping[str, str] = field(default_factory=dict)  # the user's own variables win

    def variables(
        self, inherited: Mapping[str, str], config: Mapping[str, Any], folder: str
    ) -> dict[str, str]:
        """To add to those inherited. Writes the trial's configuration into its folder."""
        variables = {name: text for name, text in self.defaults.items() if not inherited.get(name)}
        patches.enable_in_children("wandb")
        if self.gives_config:
            file = Path(folder, "wandb-config.yaml")
            entries = {name: {"value": value} for name, value in config.items()}
            file.write_text(yaml.safe_dump({"wandb_version": 1, **entries}, sort_keys=False))
            variables["WANDB_SWEEP_PARAM_PATH"] = str(file)
        return variables
