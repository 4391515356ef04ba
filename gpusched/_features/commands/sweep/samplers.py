"""A sweep's samplers: a grid that can grow, and draws that follow a parameter's prior."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from gpusched._features.commands.sweep.priors import Prior
from gpusched._features.commands.sweep.space import Label
from gpusched._study import compat

_QUANTILE = FloatDistribution(0, 1)


class GridSampler(optuna.samplers.GridSampler):
    """Optuna's, but it leaves out the points that the study has tried under an earlier space."""

    def __init__(self, grid: Mapping[str, Sequence[Label]]) -> None:
        super().__init__(grid)
        self._grid = {name: list(grid[name]) for name in sorted(grid)}
        self._ids: dict[str, int] = {}
        self._earlier: dict[str, GridSampler] = {}
        self._own_from = self._own_to = 0  # the trials between these numbers are on this grid

    def _is_own(self, trial: FrozenTrial) -> bool:
        return bool(trial.system_attrs.get("search_space") == self._grid)

    def _point_of(self, trial: FrozenTrial) -> dict[str, Any]:
        """Returns the point of a trial on another grid, even if it has not drawn its parameters."""
        if "grid_id" not in trial.system_attrs or trial.params.keys() == self._grid.keys():
            return trial.params
        space = trial.system_attrs["search_space"]
        if (key := json.dumps(space)) not in self._earlier:
            self._earlier[key] = GridSampler(space)
        point = compat.grid_points(self._earlier[key])[trial.system_attrs["grid_id"]]
        return dict(zip(sorted(space), point, strict=True))

    def tried_earlier(self, trials: Sequence[FrozenTrial]) -> set[int]:
        """Returns the ids of the points that earlier spaces have had, in interrupted trials too."""
        while self._own_to < len(trials):  # so that each is compared with the grid only once
            if self._is_own(trials[self._own_to]):
                self._own_to += 1
            elif self._own_from == self._own_to:
                self._own_from = self._own_to = self._own_to + 1
            else:
                break
        unknown = (*trials[: self._own_from], *trials[self._own_to :])
        others = [trial for trial in unknown if not self._is_own(trial)]
        if others and not self._ids:
            self._ids = {_key(point): n for n, point in enumerate(compat.grid_points(self))}
        points = (p for p in map(self._point_of, others) if p.keys() == self._grid.keys())
        keys = (_key(point[name] for name in self._grid) for point in points)
        return {self._ids[key] for key in keys if key in self._ids}

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        storage, is_fixed = compat.storage_of(study), {"grid_id", "fixed_params"}
        if not is_fixed.isdisjoint(trial.system_attrs):
            return
        trials = storage.get_all_trials(compat.study_id(study), deepcopy=False)
        if not (taken := self.tried_earlier(trials[: trial.number])):
            super().before_trial(study, trial)
            return
        taken |= {t.system_attrs.get("grid_id", -1) for t in trials if self._is_own(t)}
        free = next(n for n in itertools.count() if n not in taken) % compat.grid_size(self)
        storage.set_trial_system_attr(compat.trial_id(trial), "search_space", self._grid)
        storage.set_trial_system_attr(compat.trial_id(trial), "grid_id", free)

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        if "grid_id" in trial.system_attrs and not self._is_own(trial):  # it replaces an old one
            with suppress(KeyError):
                return self._point_of(trial)[param_name]
        return super().sample_independent(study, trial, param_name, param_distribution)


def _key(point: Iterable[Any]) -> str:
    """A range gives 1.0 where a list gave 1, and Optuna's steps leave 0.30000000000000004."""
    return repr([f"{value:.15g}" if type(value) is float else str(value) for value in point])


class WithPriors(optuna.samplers.BaseSampler):
    """Has a sampler choose the quantile of each parameter that has a prior, as W&B does.

    So a random search draws from the prior, and TPE starts from it. The study holds the values.
    """

    def __init__(self, base: optuna.samplers.BaseSampler, priors: Mapping[str, Prior]) -> None:
        self._base_sampler, self._priors = base, priors
        self._in_quantiles: optuna.Study | None = None
        self._copied: set[int] = set()

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        space = self._base_sampler.infer_relative_search_space(study, trial)
        return {name: span for name, span in space.items() if name not in self._priors}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        chosen = self._base_sampler.sample_relative(study, trial, search_space)
        return {name: value for name, value in chosen.items() if name not in self._priors}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        sample = self._base_sampler.sample_independent
        if param_name not in self._priors:
            return sample(study, trial, param_name, param_distribution)
        quantile = sample(self._quantile_study(study), trial, param_name, _QUANTILE)
        return _nearest(self._priors[param_name].value_at(quantile), param_distribution)

    def _quantile_study(self, study: optuna.Study) -> optuna.Study:
        if self._in_quantiles is None:
            self._in_quantiles = optuna.create_study(directions=study.directions)
        for old in study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED)):
            if old.number not in self._copied:
                self._copied.add(old.number)
                self._in_quantiles.add_trial(self._with_quantiles(old))
        compat.forget_cached_trials(self._in_quantiles)
        return self._in_quantiles

    def _with_quantiles(self, trial: FrozenTrial) -> FrozenTrial:
        quantiles = {}
        for name, prior in self._priors.items():
            with suppress(KeyError, TypeError):  # from an earlier space
                quantiles[name] = prior.quantile_of(trial.params[name])
        return optuna.create_trial(
            state=trial.state,
            values=trial.values,
            intermediate_values=trial.intermediate_values,
            params=quantiles,
            distributions=dict.fromkeys(quantiles, _QUANTILE),
        )

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._base_sampler.before_trial(study, trial)

    def after_trial(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        state: TrialState,
        values: Sequence[float] | None,
    ) -> None:
        self._base_sampler.after_trial(study, trial, state, values)

    def reseed_rng(self) -> None:
        self._base_sampler.reseed_rng()


def with_priors(
    base: optuna.samplers.BaseSampler, priors: Mapping[str, Prior]
) -> optuna.samplers.BaseSampler:
    """Wraps a sampler, and keeps its class name, which a run's opening line shows."""
    named: type[WithPriors] = type(type(base).__name__, (WithPriors,), {})
    return named(base, priors)


def _nearest(value: Any, distribution: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return value
    low, step = distribution.low, distribution.step
    value = low + round((value - low) / step) * step if step else value
    return min(max(value, low), distribution.high)
