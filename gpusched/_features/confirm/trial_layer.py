"""Gives each repeat of a trial a copy-on-write layer of its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpusched._model.assignment import assignment
from gpusched._record.folder import RunFolder
from gpusched._tracing import layer

_WRITTEN = "written-files"


def written_by(folder: RunFolder, number: int) -> Path:
    """The folder of a kept layer. Its `files` has what was written below the working folder."""
    return _beside(folder.checkpoint(number))


def _beside(checkpoint: Path) -> Path:
    """A replacement shares its predecessor's checkpoint, and so its layer."""
    return checkpoint.resolve().with_name(_WRITTEN)


@dataclass(frozen=True)
class TrialLayer:
    """Enters the layer in a repeat's process. With `keep`, it stays there: see `written_by`."""

    keep: bool

    @contextmanager
    def around(self, trial: object) -> Iterator[None]:
        given = assignment()
        assert given is not None
        folder, trials = _beside(Path(given.checkpoint_dir)), os.path.dirname(given.dir)
        layer.enter_own(str(folder), os.path.dirname(trials), given.checkpoint_dir, self.keep)
        yield
