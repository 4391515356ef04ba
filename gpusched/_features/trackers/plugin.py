"""Joins every run."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._record.folder import RunFolder
    from gpusched._study.parts import Prepared


def prepare(search: "Search", folder: "RunFolder") -> "Prepared":
    from gpusched._features.trackers.feature import trackers

    return trackers(search)
