"""Joins the run of a Python objective, unless it has `--discard-state`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._record.folder import RunFolder
    from gpusched._study.parts import Prepared


def prepare(search: "Search", folder: "RunFolder") -> "Prepared | None":
    if search.settings.discard_state or search.runs_commands:
        return None
    from gpusched._features.state.hook import tracking_variables

    return tracking_variables(search)


def restore_call(search: "Search", folder: "RunFolder", call: int, is_done: bool) -> None:
    if not (search.settings.discard_state or search.runs_commands):
        from gpusched._features.state.results import restore

        work = search.work
        restore(work.objective, work.study, search.hooks.callbacks, folder, call, is_done)
