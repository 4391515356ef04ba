"""Gives trial N the same parameters in every run on several slots, whatever the timing.

Optuna's random, QMC and brute-force samplers hand out their values in the order in which they are
asked. Here each value follows from the sampler's seed, the trial's number and the parameter alone.
A `GridSampler` needs nothing, since it picks a trial's point when the trial is made.
"""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, BruteForceSampler, QMCSampler, RandomSampler
from optuna.trial import FrozenTrial, TrialState

from gpusched._study import compat, system_attrs
from gpusched._study.sampling import grid_order
from gpusched._study.sampling.exhaustive import with_points

# Taken when a sampler is first met, since a resume reseeds it.
_seeds: WeakKeyDictionary[BaseSampler, int] = WeakKeyDictionary()


def numbered_draws(study: optuna.Study) -> "Draws | None":
    """Makes the draws for a sampler that does not learn from results. Its state stays as it is."""
    sampler = compat.core_sampler(study)
    if type(sampler) is RandomSampler:
        return _RandomDraws(study, sampler)
    if type(sampler) is QMCSampler and compat.random_generators(sampler):
        return _QmcDraws(study, sampler)
    # A fixed order of grid points can cost a wait, which an unseeded search need not pay.
    if type(sampler) is BruteForceSampler and compat.has_generator(sampler):
        return _GridDraws(study, sampler)
    return None


def _mixed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big")


class Draws(ABC):
    def __init__(self, study: optuna.Study, sampler: Any) -> None:
        self._study, self._sampler = study, sampler
        generator = copy.deepcopy(compat.random_generators(sampler)[0])
        self._random = RandomSampler()
        (self._generator,) = compat.random_generators(self._random)
        self._seed = _seeds.setdefault(sampler, _mixed(generator.bytes(16)))

    @property
    def is_current(self) -> bool:
        """False once a callback has given the study another sampler."""
        return compat.core_sampler(self._study) is self._sampler

    def reserve(self, read_trials: Callable[[], list[FrozenTrial]]) -> dict[str, Any] | None:
        """Gives the next trial's system attributes, or None if it must wait for a running one."""
        return {}

    def after_trial(self, trial: FrozenTrial) -> None:
        """Brings the study up to date with a trial that has finished."""
        return

    @abstractmethod
    def draw(self, trial: FrozenTrial, number: int, name: str, span: BaseDistribution) -> Any:
        """Gives a parameter's value. `number` is the trial's, or that of the one it replaces."""

    def _at_random(self, trial: FrozenTrial, number: int, name: str, span: BaseDistribution) -> Any:
        self._generator.seed(_mixed(self._seed, number, name))  # far quicker than a new sampler
        return self._random.sample_independent(self._study, trial, name, span)

    @contextmanager
    def in_place_of_sampler(self, number: int) -> Iterator[None]:
        """Answers for the innermost sampler, so that those which wrap it still have their say."""
        own = vars(self._sampler)
        own["sample_independent"] = lambda _, trial, *asked: self.draw(trial, number, *asked)
        try:
            yield
        finally:
            del own["sample_independent"]


class _RandomDraws(Draws):
    def draw(self, trial: FrozenTrial, number: int, name: str, span: BaseDistribution) -> Any:
        return self._at_random(trial, number, name, span)


class _QmcDraws(Draws):
    """Trial N gets point N - 1, as in Optuna. Its k-th parameter gets the k-th coordinate."""

    _counted = -1  # the last point that the sampler's own count in the study is known to cover

    def draw(self, trial: FrozenTrial, number: int, name: str, span: BaseDistribution) -> Any:
        from scipy.stats import qmc

        if number == 0:
            return self._at_random(trial, number, name, span)
        kind, scramble, seed = compat.qmc_settings(self._sampler)
        axis = len(trial.params)
        engine_class = qmc.Sobol if kind == "sobol" else qmc.Halton
        engine = engine_class(axis + 1, scramble=scramble, seed=_mixed(seed, axis))
        if number > 1:
            engine.fast_forward(number - 1)
        share = float(engine.random(1)[0, axis])
        if isinstance(span, CategoricalDistribution):
            return span.choices[int(share * len(span.choices))]
        return compat.value_at(share, span)

    def after_trial(self, trial: FrozenTrial) -> None:
        """Advances the sampler's count, so that a later serial run repeats no point."""
        compat.forget_cached_trials(self._study)
        if self._study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED)):
            space = self._study.sampler.infer_relative_search_space(self._study, trial)
            while self._counted < trial.number - 1:
                self._counted = compat.next_qmc_point(self._sampler, self._study, space)


class _GridDraws(Draws):
    def reserve(self, read_trials: Callable[[], list[FrozenTrial]]) -> dict[str, Any] | None:
        index = grid_order.first_free(with_points(read_trials()), self._seed, self._index_of)
        if index == grid_order.UNKNOWN:
            return None
        return {} if index is None else {system_attrs.GRID_INDEX: [self._seed, index]}

    def _index_of(self, trial: FrozenTrial) -> int | None:
        seed, index = trial.system_attrs.get(system_attrs.GRID_INDEX, (None, None))
        return int(index) if seed == self._seed else None

    def draw(self, trial: FrozenTrial, number: int, name: str, span: BaseDistribution) -> Any:
        index = self._index_of(trial)
        if index is None or not grid_order.is_finite(span):  # the sampler explains the latter
            sample = BruteForceSampler.sample_independent
            return sample(self._sampler, self._study, trial, name, span)
        return grid_order.value_for(trial, index, span, self._seed)


class NumberedTrial(optuna.Trial):
    """A trial in the scheduler that takes each value from `Draws`, as if it had been enqueued."""

    draws: Draws
    drawn_as: int

    def fix_by_number(self, name: str, span: BaseDistribution) -> None:
        fixed, frozen = compat.fixed_params(self), compat.cached_trial(self)
        if name not in fixed and name not in frozen.params and not span.single():
            with self.draws.in_place_of_sampler(self.drawn_as):
                value = self.study.sampler.sample_independent(self.study, frozen, name, span)
            compat.set_fixed_params(self, fixed | {name: value})


compat.before_each_suggestion(NumberedTrial, "fix_by_number")
