"""Answers what a running trial asks of its study."""

import copy
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from gpusched._model.errors import StorageFailed, one_line
from gpusched._model.events import Range, RangeSeen, Suggested
from gpusched._model.messages import MAX_MESSAGE, Call, Reply
from gpusched._model.settings import MOST_GRID_POINTS
from gpusched._model.text import as_json, describe, is_plain
from gpusched._record.recorder import Recorder
from gpusched._study import compat
from gpusched._study.choices import among, has_objects, known_twin
from gpusched._study.reports import Reports
from gpusched._study.sampling.exhaustive import is_brute_force, width
from gpusched._study.system_attrs import SHOWN_NUMBER
from gpusched._worker.pickling import dumps
from gpusched._worker.remote import STORAGE_METHODS, Choice, facts_of


class Requests:
    def __init__(self, study: optuna.Study, recorder: Recorder, reports: Reports) -> None:
        self._study, self._recorder = study, recorder
        self.space_check = SpaceCheck(study)
        self.storage_calls: dict[str, Callable[..., object]] = {}
        self._object_choices: dict[str, Any] = {}
        self._ranges: dict[str, Range] = {}
        self._methods: dict[str, Callable[..., object]] = {
            "join": self._join,
            "study_facts": lambda _: facts_of(study),
            "suggest": self._suggest,
            "should_prune": reports.should_prune,
            "set_user_attr": optuna.Trial.set_user_attr,
            "attribute": getattr,
            "storage": self._call_storage,
            "pickled_storage": lambda _: dumps(compat.storage_of(study)),
            "stop": lambda _: study.stop(),
            "flush": lambda _: None,
        }

    def answer(self, trial: optuna.Trial, call: Call) -> Reply:
        """Runs the call. Its exception goes to the trial, as it would under plain Optuna."""
        try:
            args, kwargs = pickle.loads(call.arguments)
            value = dumps(self._methods[call.method](trial, *args, **kwargs))
            if len(value) > MAX_MESSAGE - 100:
                raise ValueError("the answer is larger than a trial's pipe allows")
        except Exception as error:
            return Reply(False, _pickled_error(error))
        return Reply(True, value)

    def _join(self, trial: optuna.Trial) -> FrozenTrial:
        frozen = copy.copy(compat.cached_trial(trial))
        frozen.number = frozen.system_attrs.get(SHOWN_NUMBER, frozen.number)
        frozen.intermediate_values = {}  # a further attempt reports its steps again
        if len(self._recorder.summary.trials[trial.number].attempts) > 1:  # for its constraints
            storage = compat.storage_of(self._study)
            frozen.system_attrs = storage.get_trial_system_attrs(compat.trial_id(trial))
        return frozen

    def _call_storage(
        self, trial: optuna.Trial, method: str, *args: object, **kwargs: object
    ) -> Any:
        if method not in STORAGE_METHODS:
            raise AttributeError(method)
        if answer := self.storage_calls.get(method):
            return answer(trial.number, *args, **kwargs)
        return getattr(compat.storage_of(self._study), method)(*args, **kwargs)

    def _suggest(self, trial: optuna.Trial, name: str, distribution: BaseDistribution) -> object:
        if objects := has_objects(distribution):
            distribution = self._own_objects(trial, name, distribution)
        is_new = str(name) not in self._recorder.summary.trials[trial.number].params
        with self.space_check.watching(trial.number, name, distribution):
            value = compat.suggest(trial, name, distribution)
        by_place = objects and not is_plain(value)
        index = int(distribution.to_internal_repr(value)) if by_place else None
        if is_new:
            if self._ranges.get(name) != (drawn_from := _range_of(distribution)):
                self._ranges[name] = drawn_from
                self._recorder.write(RangeSeen(str(name), drawn_from))
            self._recorder.write(Suggested(trial.number, str(name), as_json(value), index))
        return value if index is None else Choice(index)

    def _own_objects(self, trial: optuna.Trial, name: str, copied: Any) -> BaseDistribution:
        if name not in self._object_choices:
            earlier = (t.distributions.get(name) for t in self._study.get_trials(deepcopy=False))
            self._object_choices[name] = next((d for d in earlier if d is not None), None)
        grid = compat.search_space(compat.core_sampler(self._study))
        candidates = [getattr(self._object_choices[name], "choices", ())]
        if isinstance(grid, dict) and isinstance(grid.get(name), list):
            candidates.insert(0, grid[name])
        twin = self._object_choices[name] = known_twin(copied, candidates)
        if name in (fixed := compat.fixed_params(trial)):
            compat.set_fixed_params(trial, fixed | {name: among(fixed[name], twin)})
        return twin


class SpaceCheck:
    """Finds search spaces that no trial can get past: the run stops once, and spends no budget."""

    def __init__(self, study: optuna.Study) -> None:
        self._study = study
        self._earlier: dict[str, BaseDistribution] = {}
        self.refused: dict[int, str] = {}  # why, by trial

    def begin(self, trials: list[FrozenTrial]) -> None:
        for trial in trials:
            self._earlier.update(trial.distributions)

    @contextmanager
    def watching(self, number: int, name: str, distribution: BaseDistribution) -> Iterator[None]:
        """Wraps a suggestion, and notes if it fails for a reason that every trial would meet."""
        is_stepped = getattr(distribution, "step", None) is not None
        if is_stepped and is_brute_force(self._study) and width(distribution) > MOST_GRID_POINTS:
            reason = (
                f"The grid has more than {MOST_GRID_POINTS:,} points: {name} alone has "
                f"{width(distribution):,} values. Give it a step, or use --sampler random or tpe."
            )
            raise self._refusal(number, reason)
        try:
            yield
        except Exception as error:
            earlier = self._earlier.get(name, distribution)
            if earlier == distribution or isinstance(error, StorageFailed):
                raise
            reason = (
                f"The parameter {name} is now {describe(distribution)}, but the study's trials "
                f"have {describe(earlier)}, and Optuna refuses that change ({one_line(error)}). "
                "Undo it or give the parameter a new name, and resume; or start a new study."
            )
            raise self._refusal(number, reason) from None

    def _refusal(self, number: int, reason: str) -> ValueError:
        self.refused[number] = reason
        return ValueError(reason)


def _range_of(distribution: Any) -> Range:
    if hasattr(distribution, "choices"):
        return Range(choices=tuple(as_json(distribution.choices)))
    step = as_json(distribution.step)
    return Range(distribution.low, distribution.high, bool(distribution.log), step)


def _pickled_error(error: Exception) -> bytes:
    try:
        pickle.loads(pickled := dumps(error))
    except Exception:
        return dumps(RuntimeError(one_line(error)))
    return pickled
