"""Fetches the checkpoint of a trial that this run takes over from another."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import IO

import anyio
from optuna.trial import FrozenTrial

from gpusched._engine.attempt import Attempt
from gpusched._engine.protocols import Hook
from gpusched._model.errors import one_line
from gpusched._record import checkpoints
from gpusched._record.folder import RunFolder
from gpusched._record.recorder import Recorder
from gpusched._study import system_attrs

OpenPacked = Callable[[str, int], IO[bytes] | None]
"""Opens a checkpoint in the artifact store, by its run's id and its trial's number."""

_PAUSES = (1, 2, 4, 8, 15, None)


class Takeover(Hook):
    def __init__(
        self,
        recorder: Recorder,
        predecessors: Callable[[int], list[FrozenTrial]],
        open_packed: OpenPacked | None,
    ) -> None:
        self._recorder, self._predecessors, self._open_packed = recorder, predecessors, open_packed

    async def before_attempt(self, attempt: Attempt) -> None:
        """Copies the checkpoint. A link is unsafe: a node that seemed dead may still write."""
        recorder, number = self._recorder, attempt.number
        origin = recorder.summary.trials[recorder.summary.origin_of(number)]
        target = recorder.folder.checkpoint(origin.number)
        if attempt.index or origin.replaces is None or checkpoints.fingerprint(target):
            return
        work = (self._predecessors(number), target, self._open_packed, recorder)
        for pause in _PAUSES:
            try:
                await anyio.to_thread.run_sync(_fetch, *work, abandon_on_cancel=True)
                return
            except Exception as error:
                then = "Trying again." if pause else f"Trial {number} starts without it."
                recorder.warn(
                    f"The checkpoint of trial {origin.replaces} cannot be fetched "
                    f"({one_line(error)}). {then}"
                )
                await anyio.sleep(pause or 0)


def _fetch(
    predecessors: list[FrozenTrial],
    target: Path,
    open_packed: OpenPacked | None,
    recorder: Recorder,
) -> None:
    """Fetches the checkpoint of the latest predecessor that has one."""
    for old in predecessors:
        folders = _folders_of(old, recorder.folder)
        if source := next(filter(checkpoints.fingerprint, folders), None):
            checkpoints.copy(source, target)
            return
        if open_packed and (packed := open_packed(str(system_attrs.run_of(old)), old.number)):
            with closing(packed), checkpoints.filling(target) as scratch:
                left_out = checkpoints.unpack(packed, scratch)
            if left_out:
                recorder.warn(
                    f"Left out of trial {old.number}'s checkpoint, as no plain file within its "
                    f"folder: {', '.join(left_out[:10])}."
                )
            return
        if not (folders or open_packed):
            recorder.warn(
                f"The run folder of {system_attrs.host_of(old)} cannot be read here, so the "
                "checkpoints made there are out of reach. Use a shared file system, or --artifacts."
            )


def _folders_of(old: FrozenTrial, own: RunFolder) -> list[Path]:
    """Where the trial's checkpoint is on this machine."""
    owner, runs = system_attrs.owner_of(old), [own]
    try:  # the same path on another machine's disk may hold quite another run
        with open(owner["log"], "rb") as log:
            if owner["run"].encode() in log.readline():
                runs.append(RunFolder(Path(owner["folder"])))
    except (KeyError, OSError):
        pass
    return [run.checkpoint(old.number) for run in runs if run.trial(old.number).is_dir()]
