"""Optuna's `WeightsAndBiasesCallback`, which expects one trial at a time in its own process."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.assignment import FOLLOWER, assignment
from gpusched._record.folder import RunFolder
from gpusched._worker.objective import Work

_LOGGED = "wandb-logged"  # in a trial's folder: the callback has been called in its process


def is_wandb_callback(callback: object) -> bool:
    return any(kind.__name__ == "WeightsAndBiasesCallback" for kind in type(callback).__mro__)


@dataclass
class CallbackInTrial:
    """With `as_multirun`, the callback completes the run that the objective has left open."""

    callback: Any
    work: Work

    @contextmanager
    def around(self, trial: optuna.Trial) -> Iterator[None]:
        objective, returned = self.work.objective, []

        def noting_value(trial: optuna.Trial) -> Any:
            returned.append(objective(trial))
            return returned[0]

        self.work.objective = noting_value
        try:
            yield
        except Exception:
            self._call(trial, None)
            raise
        else:
            self._call(trial, _as_values(returned[0]))
        finally:
            self.work.objective = objective

    def _call(self, trial: optuna.Trial, values: list[float] | None) -> None:
        given = assignment()
        if given and not os.environ.get(FOLLOWER) and getattr(sys.modules["wandb"], "run", None):
            ended = SimpleNamespace(number=trial.number, params=trial.params, values=values)
            self.callback(trial.study, ended)
            Path(given.dir, _LOGGED).touch()


def _as_values(returned: Any) -> list[float] | None:
    with suppress(TypeError, ValueError):
        return [*map(float, returned if isinstance(returned, list | tuple) else [returned])]
    return None


def unless_called_in_trial(callback: Any, folder: RunFolder) -> Callable[..., None]:
    def call(study: optuna.Study, trial: FrozenTrial) -> None:
        if not (folder.trial(trial.number) / _LOGGED).exists():
            callback(study, trial)

    return call


class InOrder:
    """One run has a step for each trial, and wandb drops a step that comes after a higher one."""

    def __init__(self, callback: Any, has_started: Callable[[int], bool]) -> None:
        self._callback, self._has_started = callback, has_started
        self._held: dict[int, tuple[optuna.Study, FrozenTrial]] = {}

    def __call__(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._held[trial.number] = study, trial
        running = study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        ours = (each.number for each in running if self._has_started(each.number))
        self.release(below=min(ours, default=sys.maxsize))

    def release(self, below: int = sys.maxsize) -> None:
        for number in sorted(number for number in self._held if number < below):
            self._callback(*self._held.pop(number))
