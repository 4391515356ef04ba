"""Stops trials with `--early-stop`, and without it says what that would have saved."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._engine.protocols import Hook
    from gpusched._record.folder import RunFolder
    from gpusched._study.parts import Parts, Prepared


def prepare(search: "Search", folder: "RunFolder") -> "Prepared | None":
    if not search.settings.early_stop:
        return None
    from gpusched._features.early_stop.setup import early_stopping

    return early_stopping(search, search.settings.early_stop)


def make_hook(parts: "Parts") -> "Hook | None":
    from gpusched._features.early_stop.hint import SavingsHint

    return None if parts.settings.early_stop else SavingsHint(parts.recorder, parts.disk_thread)
