"""Joins a run that has `--private`."""

from typing import TYPE_CHECKING

from gpusched._tracing import layer

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._model.settings import Settings
    from gpusched._record.folder import RunFolder
    from gpusched._study.parts import Prepared


def prepare(search: "Search", folder: "RunFolder") -> "Prepared | None":
    if not search.settings.private or layer.is_active():  # Repeats have a layer each.
        return None
    from gpusched._features.files.private.feature import private_paths

    return private_paths(search, folder)


def before_repeats(settings: "Settings", folder: "RunFolder", call: int) -> None:
    """Lets a repeat start as the search's trials did, not from the winner's version."""
    if settings.private:
        from gpusched._features.files.private.feature import restore_originals

        restore_originals(settings.private, folder, call)
