"""Has Hydra make the sweeper that was chosen, although the configuration names another's class.

Most configurations for the Optuna sweeper repeat its `_target_`, which would replace gpusched's.
"""

from typing import Any

from omegaconf import read_write

from gpusched._features.hydra.config import SWEEPER


def make_chosen_sweeper(plugins: Any) -> None:
    """`plugins` is hydra.core.plugins. The patch undoes itself when it is first called."""
    instantiate_sweeper = plugins.Plugins.instantiate_sweeper

    def instantiate_chosen(self: Any, *, config: Any, **others: Any) -> Any:
        plugins.Plugins.instantiate_sweeper = instantiate_sweeper
        if config.hydra.runtime.choices.get("hydra/sweeper") == "gpusched":
            with read_write(config.hydra.sweeper):
                config.hydra.sweeper["_target_"] = SWEEPER
        return instantiate_sweeper(self, config=config, **others)

    plugins.Plugins.instantiate_sweeper = instantiate_chosen
