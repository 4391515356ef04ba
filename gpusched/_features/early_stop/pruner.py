"""The rule as an Optuna pruner."""

from typing import Literal

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from gpusched._features.early_stop.decision import decide
from gpusched._features.early_stop.direction import find_direction
from gpusched._features.early_stop.history import History, points_of

# A failed trial sets no standard, and an interrupted one runs again under a new number.
RIVAL_STATES = (TrialState.RUNNING, TrialState.COMPLETE, TrialState.PRUNED)


class EarlyStopPruner(optuna.pruners.BasePruner):
    """Prunes a trial that too many others are ahead of, from the first trials on.

    It compares with running trials too, and needs no number of steps. `direction` is that of the
    reported values. Without it, the pruner finds it from the trials.
    """

    def __init__(self, direction: Literal["minimize", "maximize"] | None = None) -> None:
        if direction not in (None, "minimize", "maximize"):
            raise ValueError(f"direction={direction!r} is neither 'minimize' nor 'maximize'.")
        self._sign = {"minimize": 1, "maximize": -1}.get(direction or "")
        self._running: dict[object, History] = {}
        self._finished: dict[object, History] = {}

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        if not trial.intermediate_values:
            return False
        own = self._history_of(trial)
        others = (t for t in study.get_trials(False, RIVAL_STATES) if t.number != trial.number)
        rivals = [self._history_of(other) for other in others if other.intermediate_values]
        sign = self._sign or find_direction([own, *rivals], sign_of(study), None)
        return decide(own, rivals, sign) is not None

    def _history_of(self, trial: FrozenTrial) -> History:
        key = trial.number, trial.datetime_start  # A pruner may serve several studies.
        if key in self._finished:
            return self._finished[key]
        history = self._running.pop(key, None) or History(trial.number)
        points, is_stopped = points_of(trial.intermediate_values), trial.state == TrialState.PRUNED
        history = history.updated(points, result_of(trial), is_stopped)
        (self._finished if trial.state.is_finished() else self._running)[key] = history
        return history


def sign_of(study: optuna.Study) -> int:
    """The sign that makes the objective a loss."""
    return -1 if study.direction == StudyDirection.MAXIMIZE else 1


def result_of(trial: FrozenTrial) -> float | None:
    return trial.value if trial.state == TrialState.COMPLETE else None
