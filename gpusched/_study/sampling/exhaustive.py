"""Grid and brute-force samplers repeat points when they are asked for more than is left.

A brute-force search is a tree with a level for each parameter, and trials draw one at a time. The
sampler does not see that a trial which is half-way down a branch will need one of its points, and
would send another after the same one.
"""

import copy
import math
from collections.abc import Collection
from functools import partial
from typing import Any

import optuna
from msgspec import Struct
from optuna.distributions import BaseDistribution
from optuna.samplers import BruteForceSampler, GridSampler, QMCSampler
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.outcome import Supply
from gpusched._study import compat
from gpusched._study.compat import core_sampler
from gpusched._study.system_attrs import REPLACES, orphans, was_cut_short


def is_exhaustive(study: optuna.Study) -> bool:
    return isinstance(core_sampler(study), GridSampler | BruteForceSampler)


def is_brute_force(study: optuna.Study) -> bool:
    return isinstance(core_sampler(study), BruteForceSampler)


def took_no_point(trial: FrozenTrial) -> bool:
    """Whether a trial ended early. The sampler would take its few parameters for a whole point."""
    return was_cut_short(trial) or (trial.state == TrialState.FAIL and not trial.params)


def draws_by_turns(study: optuna.Study) -> bool:
    """Whether two nodes that asked the sampler at the same moment could get the same point."""
    return isinstance(core_sampler(study), BruteForceSampler | QMCSampler)


def with_points(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """Shows each replacement with the old trial's parameters, even before it has drawn them."""
    by_number: dict[int, FrozenTrial] = {}
    for trial in trials:
        old = by_number.get(trial.system_attrs.get(REPLACES, -1))
        is_open = not trial.state.is_finished() or was_cut_short(trial)
        if old and is_open and len(old.params) > len(trial.params):
            trial = copy.copy(trial)
            trial.params, trial.distributions = old.params, old.distributions
        by_number[trial.number] = trial
    return [trial for trial in by_number.values() if not took_no_point(trial)]


def with_points_kept(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """Also shows a trial that some node will run again as running, so that it keeps its point."""
    kept = {trial.number: copy.copy(trial) for trial in orphans(trials)}
    for trial in kept.values():
        trial.state = TrialState.RUNNING
    return with_points([kept.get(trial.number, trial) for trial in trials])


def abandoned_grid_points(study: optuna.Study, trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """The trials of earlier runs that were cut short, whose points the sampler counts as done."""
    if grid_size(study) is None:
        return []
    trials = _on_this_grid(study, trials)
    done = {trial.system_attrs["grid_id"] for trial in trials if not was_cut_short(trial)}
    last = {trial.system_attrs["grid_id"]: trial for trial in trials}
    return [trial for point, trial in last.items() if point not in done]


def _on_this_grid(study: optuna.Study, trials: list[FrozenTrial]) -> list[FrozenTrial]:
    same = partial(compat.is_same_grid, core_sampler(study))
    return [
        t for t in trials if "grid_id" in t.system_attrs and same(t.system_attrs["search_space"])
    ]


def grid_size(study: optuna.Study) -> int | None:
    sampler = core_sampler(study)
    return compat.grid_size(sampler) if isinstance(sampler, GridSampler) else None


def supply(study: optuna.Study, ours: Collection[int], trials: list[FrozenTrial]) -> Supply:
    """Whether the sampler has a point that no trial has taken. `ours` are known to be running."""
    if not is_exhaustive(study):
        return Supply.READY
    if any(trial.state == TrialState.WAITING for trial in trials):
        return Supply.READY
    if is_brute_force(study):
        points = with_points(trials)
        has_room = not points or _grow(points, ours)[0].has_room()
    else:
        taken = {trial.system_attrs["grid_id"] for trial in _on_this_grid(study, trials)}
        if tried_earlier := getattr(core_sampler(study), "tried_earlier", None):  # a sweep's
            taken |= tried_earlier(trials)
        has_room = len(taken) < compat.grid_size(core_sampler(study))
    if has_room:
        return Supply.READY
    return Supply.LATER if ours else Supply.SPENT  # a running trial may yet enqueue another


class _Node(Struct):
    width: float = 0  # how many values the next parameter has; 0 if no trial has asked for one
    children: dict[float, "_Node"] = {}
    running: int = 0  # trials that stand here

    def untaken(self) -> float:
        """A lower bound: a value that nobody has drawn may hide a whole subtree."""
        own = max(0, self.width - len(self.children))
        return own + sum(child.untaken() for child in self.children.values())

    def drawing(self) -> int:
        """The running trials that stand above known parameters, and so have yet to draw them."""
        own = self.running if self.width else 0
        return own + sum(child.drawing() for child in self.children.values())

    def has_room(self) -> bool:
        return self.untaken() > self.drawing()


def with_full_branches_closed(trials: list[FrozenTrial], asking: int) -> list[FrozenTrial]:
    """For the sampler: a branch whose points are all taken appears as one finished point."""
    running = {t.number: len(t.params) for t in trials if t.state == TrialState.RUNNING}
    depth = running.get(asking)
    if depth is None or depth == max(running.values()):
        return trials
    _, paths = _grow(trials, running)
    fork = paths[asking][-1]
    full = {id(child) for child in fork.children.values() if not child.has_room()}
    if len(full) >= fork.width:
        return trials
    return [
        _cut(trial, depth + 1) if full.intersection(map(id, paths[trial.number])) else trial
        for trial in trials
    ]


def _grow(
    trials: list[FrozenTrial], running: Collection[int]
) -> tuple[_Node, dict[int, list[_Node]]]:
    """The root, and each trial's way down from it."""
    root, paths = _Node(), {}
    for trial in trials:
        path = paths[trial.number] = [root]
        for name, distribution in trial.distributions.items():
            path[-1].width = width(distribution)
            key = round(distribution.to_internal_repr(trial.params[name]), 12)
            path.append(path[-1].children.setdefault(key, _Node()))
        path[-1].running += trial.number in running
    return root, paths


def width(distribution: BaseDistribution) -> float:
    span: Any = distribution
    if hasattr(span, "choices"):
        return len(span.choices)
    return round((span.high - span.low) / span.step) + 1 if span.step else math.inf


def _cut(trial: FrozenTrial, depth: int) -> FrozenTrial:
    cut = copy.copy(trial)
    cut.distributions = dict(list(trial.distributions.items())[:depth])
    cut.params = {name: trial.params[name] for name in cut.distributions}
    cut.state = TrialState.FAIL
    return cut
