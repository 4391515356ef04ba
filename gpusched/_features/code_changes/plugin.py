"""Joins every run."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched._engine.protocols import Hook
    from gpusched._study.parts import Parts


def make_hook(parts: "Parts") -> "Hook":
    from gpusched._features.code_changes.hook import CodeChanges

    return CodeChanges(parts)
