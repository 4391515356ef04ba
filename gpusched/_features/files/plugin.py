"""Joins every search."""

from typing import TYPE_CHECKING

from gpusched._tracing import layer

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._record.folder import RunFolder
    from gpusched._study.parts import Prepared


def prepare(search: "Search", folder: "RunFolder") -> "Prepared | None":
    from gpusched._features.files.feature import shared_files

    return None if layer.is_active() else shared_files(search)  # Repeats have a layer each.
