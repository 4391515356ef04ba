"""--keep-checkpoints: empties the checkpoints of the trials outside the best few."""

from collections.abc import Callable, Sequence

from gpusched._engine.mailbox import SerialThread
from gpusched._engine.protocols import Hook
from gpusched._record import checkpoints
from gpusched._record.recorder import Recorder
from gpusched._record.trial_summary import TrialSummary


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

    async def during_run(self, scheduler: object) -> None:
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


def beyond_best(trials: Sequence[TrialSummary], keep: int, directions: Sequence[str]) -> list[int]:
    """The trials outside the best `keep`. With several objectives, the least dominated are best."""
    signs = [-1 if direction == "maximize" else 1 for direction in directions]
    losses = {
        trial.number: [sign * value for sign, value in zip(signs, trial.values, strict=False)]
        for trial in trials
        if trial.values and trial.feasible
    }

    def rank(trial: TrialSummary) -> tuple[bool, bool, int, list[float], int]:
        loss = losses.get(trial.number, [])
        dominated_by = sum(
            other != loss and all(a <= b for a, b in zip(other, loss, strict=False))
            for other in (losses.values() if len(directions) > 1 else ())
        )
        return not trial.is_candidate, not loss, dominated_by, loss, trial.number

    return [trial.number for trial in sorted(trials, key=rank)[keep:]]
