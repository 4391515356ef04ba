"""What runs next: a replacement for an earlier trial, a new trial, or nothing."""

import math
from collections.abc import Collection, Sequence

import optuna
from msgspec import Struct
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.outcome import Supply
from gpusched._study import system_attrs
from gpusched._study.sampling.exhaustive import grid_size, is_exhaustive, supply


class Budget(Struct, frozen=True):
    left: bool  # of this run's own
    total: int | None
    is_open: bool  # this run has no number of trials of its own

    def room(self, trials: list[FrozenTrial]) -> float:
        """For how many more trials the total has room."""
        return math.inf if self.total is None else self.total - system_attrs.counted_trials(trials)

    def is_common(self, study: optuna.Study) -> bool:
        """Whether a trial that another run starts leaves one less for this run."""
        return self.total is not None or is_exhaustive(study)


class Plan(Struct, frozen=True):
    supply: Supply  # READY if a trial is to start
    seen: list[FrozenTrial]  # the trials that it is based on
    replaces: FrozenTrial | None = None


def plan_next(
    study: optuna.Study,
    trials: list[FrozenTrial],
    budget: Budget,
    redo: Sequence[FrozenTrial],
    running: Collection[int],
    met: Collection[str] | None,
) -> Plan:
    """Replacements come first, and those in `redo` cost nothing of the run's own budget.

    `running` are this run's trials. `met` are the nodes that were alive beside it, or None where
    no other process can reach the study. Of the study, only the sampler is read.
    """
    if redo:
        return Plan(Supply.READY, trials, redo[0])
    if not budget.left:
        return Plan(Supply.SPENT, trials)
    room, live = budget.room(trials), set(running)
    if met is not None:
        takes_any = budget.is_common(study) or budget.is_open
        for orphan in system_attrs.orphans(trials) if room > 0 else ():
            if takes_any or system_attrs.node_of(orphan) in met:
                return Plan(Supply.READY, trials, orphan)
        unfinished = (trial for trial in trials if trial.state == TrialState.RUNNING)
        live = {trial.number for trial in unfinished if system_attrs.node_of(trial)}
    state = supply(study, live, trials) if room > 0 else Supply.SPENT
    if state is Supply.LATER and grid_size(study) and not running:
        state = Supply.SPENT
    # Others may be at work on a larger total, as in the script's next call of optimize.
    others = len(live.difference(running))
    if state is Supply.SPENT and others and room + others > 0:
        state = Supply.STANDBY
    return Plan(state, trials)


def still_due(
    redo: Sequence[FrozenTrial], trials: list[FrozenTrial], budget: Budget
) -> list[FrozenTrial]:
    """Drops the trials that another run has replaced, or whose place in the total it has used."""
    has_room, replaced = budget.room(trials) > 0, system_attrs.replaced_numbers(trials)
    return [
        old
        for old in redo
        if old.number not in replaced
        and system_attrs.SURPLUS not in old.system_attrs
        and (has_room or not system_attrs.was_cut_short(old))
    ]
