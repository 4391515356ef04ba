"""The views that follow a run while it lasts."""

from contextlib import AbstractContextManager, closing

from gpusched._record.folder import RunFolder
from gpusched._values.settings import Settings
from gpusched._views.console import Console


def open_views(folder: RunFolder, settings: Settings) -> AbstractContextManager[object]:
    """Entered before the run's first event, and left after its last."""
    return closing(Console(folder))
