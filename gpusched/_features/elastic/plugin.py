"""Joins a run whose `--gpus-per-trial` is a range."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched._engine.protocols import Hook
    from gpusched._study.parts import Parts


def make_hook(parts: "Parts") -> "Hook | None":
    if not (parts.settings.gpus_per_trial.elastic and parts.pool.devices.chosen):
        return None
    from gpusched._features.elastic.hook import Elastic

    return Elastic(parts.settings, parts.recorder, parts.pool, parts.disk_thread)
