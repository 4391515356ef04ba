"""Joins a run that has `--keep-checkpoints`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched._engine.protocols import Hook
    from gpusched._study.parts import Parts


def make_hook(parts: "Parts") -> "Hook | None":
    if (keep := parts.settings.keep_checkpoints) is None:
        return None
    from gpusched._features.retention.hook import Retention

    return Retention(keep, parts.recorder, parts.disk_thread, parts.on_emptied)
