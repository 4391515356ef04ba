"""Grid and brute-force samplers repeat points when they are asked for more than is left."""

import enum
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BruteForceSampler, GridSampler
from optuna.trial import FrozenTrial, TrialState

from gpusched._study.marks import was_cut_short


class Supply(enum.Enum):
    READY = enum.auto()
    LATER = enum.auto()  # it depends on what running trials do next
    SPENT = enum.auto()


def core_sampler(study: optuna.Study) -> Any:
    return getattr(study.sampler, "_base_sampler", study.sampler)


def is_exhaustive(study: optuna.Study) -> bool:
    return isinstance(core_sampler(study), GridSampler | BruteForceSampler)


def is_brute_force(study: optuna.Study) -> bool:
    return isinstance(core_sampler(study), BruteForceSampler)


def grid_size(study: optuna.Study) -> int | None:
    sampler = core_sampler(study)
    return len(sampler._all_grids) if isinstance(sampler, GridSampler) else None


def supply(study: optuna.Study, ours: Collection[int]) -> Supply:
    """Whether the sampler has a point that no trial has taken. `ours` are running here."""
    if not is_exhaustive(study):
        return Supply.READY
    trials = study.get_trials(deepcopy=False)
    if any(trial.state == TrialState.WAITING for trial in trials):
        return Supply.READY
    if is_brute_force(study):
        return _tree_supply([trial for trial in trials if not was_cut_short(trial)], ours)
    grid = core_sampler(study)
    taken = {
        trial.system_attrs["grid_id"]
        for trial in trials
        if "grid_id" in trial.system_attrs
        and grid._same_search_space(trial.system_attrs["search_space"])
    }
    if len(taken) < len(grid._all_grids):
        return Supply.READY
    return Supply.LATER if ours else Supply.SPENT  # a running trial may yet enqueue another


@dataclass
class _Node:
    width: float = 0  # how many values the next parameter has; 0 if no trial has asked for one
    children: dict[float, "_Node"] = field(default_factory=dict)

    def untaken(self) -> float:
        """A lower bound: a value that nobody has drawn may hide a whole subtree."""
        own = max(0, self.width - len(self.children))
        return own + sum(child.untaken() for child in self.children.values())


def _width(distribution: BaseDistribution) -> float:
    span: Any = distribution
    if hasattr(span, "choices"):
        return len(span.choices)
    return round((span.high - span.low) / span.step) + 1 if span.step else math.inf


def _tree_supply(trials: list[FrozenTrial], ours: Collection[int]) -> Supply:
    root, positions = _Node(), []
    for trial in trials:
        node = root
        for name, distribution in trial.distributions.items():
            node.width = _width(distribution)
            key = round(distribution.to_internal_repr(trial.params[name]), 12)
            node = node.children.setdefault(key, _Node())
        if trial.number in ours:
            positions.append(node)
    if not trials:
        return Supply.READY
    # A running trial that stands above known parameters is still going to draw them.
    drawing = [node for node in positions if node.width]
    room = min(node.untaken() for node in [root, *drawing])
    if room > len(drawing):
        return Supply.READY
    return Supply.LATER if ours else Supply.SPENT
