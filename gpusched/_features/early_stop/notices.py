"""Tells the user which direction early stopping has found, and why it holds back."""

import optuna
from optuna.trial import TrialState

from gpusched._engine.mailbox import SerialThread
from gpusched._engine.protocols import Hook
from gpusched._features.early_stop.decision import has_several_fits
from gpusched._features.early_stop.direction import MANY_RESULTS, find_direction
from gpusched._features.early_stop.fits import Fits
from gpusched._features.early_stop.run_pruner import EarlyStop
from gpusched._record.recorder import Recorder

_MOST_CHECKS = 50  # what there is to tell shows in the first complete trials


def goal(sign: int) -> str:
    return "minimize" if sign > 0 else "maximize"


class Notices(Hook):
    def __init__(
        self, pruner: EarlyStop, study: optuna.Study, recorder: Recorder, thread: SerialThread
    ) -> None:
        """`thread` is the study's."""
        self._pruner, self._study, self._recorder, self._thread = pruner, study, recorder, thread
        self._label, self._what = pruner.name or "report", pruner.name or "the reported value"
        self._checks_left = _MOST_CHECKS
        self._first_found: int | None = None
        pruner.on_found = self._on_found

    def _on_found(self, sign: int) -> None:
        self._first_found = self._first_found or sign
        if sign == self._first_found:
            text = f"Early stopping is to {goal(sign)} {self._what}, as the trials have shown."
            self._recorder.say(text, warning=False, topic="early stop found")
        else:
            self._warn_of_opposite(sign)

    def after_tell(self, number: int) -> None:
        if self._checks_left and self._recorder.summary.trials[number].state == "COMPLETE":
            self._checks_left -= 1
            self._thread.post(self._check)

    async def after_run(self) -> None:
        if "storage" not in self._recorder.summary.waiting:
            await self._thread.call(self._check)

    def _check(self) -> None:
        try:
            trials = self._study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))
        except Exception:  # The run itself tells of a storage that is out of reach.
            return
        pruner, histories = self._pruner, self._pruner.histories(trials)
        if has_several_fits(histories):
            if not any(history.fits == Fits.MIXED for history in histories):  # A trial has told.
                self._warn_of_fits()
            return
        shown = find_direction(histories, pruner.objective, pruner.name)
        results = sum(history.result is not None for history in histories)
        if pruner.given and shown == -pruner.given:
            self._warn_of_opposite(shown)
        elif not (pruner.given or shown) and results >= MANY_RESULTS:
            self._recorder.say(
                f"The results do not show whether a lower or a higher value of {self._what} is "
                f"better, so no trial is stopped while that holds. If you know, write "
                f"--early-stop {self._label}:min or :max.",
                warning=True,
                topic="early stop unknown",
            )

    def _warn_of_fits(self) -> None:
        self._recorder.say(
            f"The curve of {self._what} starts again within a trial, as with folds or stages, so "
            "steps cannot be compared and no further trial is stopped. To stop early with folds, "
            "print the mean so far after each fold under a name of its own, and follow that name.",
            warning=True,
            topic="early stop fits",
        )

    def _warn_of_opposite(self, shown: int) -> None:
        self._recorder.say(
            f"Early stopping was to {goal(-shown)} {self._what}, but the trials show the opposite "
            "direction. The best trials may have been stopped. Check the direction, and search "
            f"again with --early-stop {self._label}:{goal(shown)[:3]}.",
            warning=True,
            topic="early stop direction",
        )
