"""--keep-checkpoints: empties the checkpoints of the trials outside the best few."""

from collections.abc import Callable

from gpusched._engine.mailbox import SerialThread
from gpusched._engine.protocols import Hook
from gpusched._record import checkpoints
from gpusched._record.recorder import Recorder
from gpusched._record.trial_summary import TrialSummary, beyond_best


class Retention(Hook):
    """Failed and interrupted trials keep theirs: resume may need them."""

    def __init__(
        self,
        keep: int,
        recorder: Recorder,
        disk_thread: SerialThread,
        on_emptied: Callable[[int], None],
    ) -> None:
        self._keep, self._recorder, self._disk_thread = keep, recorder, disk_thread
        self._on_emptied = on_emptied
        self._kept: dict[int, TrialSummary] = {}

    async def during_run(self) -> None:
        self._consider(*self._recorder.summary.trials.values())

    def after_tell(self, number: int) -> None:
        self._consider(self._recorder.summary.trials[number])

    def _consider(self, *trials: TrialSummary) -> None:
        self._kept |= {t.number: t for t in trials if t.state in ("COMPLETE", "PRUNED")}
        directions = self._recorder.summary.calls[-1].started.directions
        for number in beyond_best([*self._kept.values()], self._keep, directions):
            del self._kept[number]
            self._disk_thread.submit(self._empty, number)

    def _empty(self, number: int) -> None:
        folder = self._recorder.folder.checkpoint(number)
        try:
            if not (folder.exists() and any(folder.iterdir())):
                return
            checkpoints.discard(folder)
            if left := next(folder.iterdir(), None):
                raise OSError(f"{left} cannot be removed")
        except OSError as error:
            text = f"--keep-checkpoints could not empty the checkpoint of trial {number}: {error}"
            self._recorder.say(text, warning=True, topic="discard")
        else:
            self._on_emptied(number)
