"""The part that runs in every trial's process."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpusched._worker import patches


class PatchLibraries:
    @contextmanager
    def around(self, trial: object) -> Iterator[None]:
        patches.enable("trackers")
        yield
