"""The system attributes that gpusched puts on trials and studies: part of the stored format."""

import hashlib
import os
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from gpusched._record.folder import RunFolder
from gpusched._record.processes import can_see_process, process_is_dead, process_mark
from gpusched._record.trial_summary import UNFINISHED_CAUSES

OWNER = "gpusched:owner"
CAUSE = "gpusched:cause"
REPLACES = "gpusched:replaces"
DIED = "gpusched:died"  # its node died while it ran
SURPLUS = "gpusched:surplus"  # it was made in vain, and nothing has to take its place
ADDED = "gpusched:added"  # by the script, and which of its additions it is
SEED = "gpusched:seed"  # it was queued with this seed for every library
SHOWN_NUMBER = "gpusched:shown_number"  # a repeat's objective gets this as `trial.number`
GRID_INDEX = "gpusched:grid_index"  # the seed of an order of grid points, and its place in that
CLAIM = "gpusched:claim:"  # followed by the name of a node that is taking it from the queue
# On the study, each followed by a node's name.
LEASE = "gpusched:lease:"
TURN = "gpusched:turn:"


def owner_mark(run_id: str, folder: RunFolder, seeds: dict[str, int]) -> dict[str, Any]:
    """Makes the attribute that says which node, a process at work on a run, owns a trial."""
    mark = process_mark() | {"run": run_id}
    node = hashlib.sha256(repr(mark).encode()).hexdigest()[:12]
    places = {"folder": str(folder.path), "log": str(folder.events)}
    return mark | {"node": node, "seeds": seeds} | places


def given_seeding(trial: FrozenTrial) -> tuple[dict[str, int], int] | None:
    """Returns the seed that a trial was queued with, in the form of `TrialStarted.seeded_as`."""
    return ({"all": trial.system_attrs[SEED]}, 0) if SEED in trial.system_attrs else None


def owner_of(trial: FrozenTrial) -> dict[str, Any]:
    owner: dict[str, Any] = trial.system_attrs.get(OWNER) or _claimant(trial)
    return owner


def _claimant(trial: FrozenTrial) -> dict[str, Any]:
    """The node that has taken an enqueued trial and not marked it, where that is beyond doubt."""
    if trial.state == TrialState.WAITING or trial.params:  # a node marks it before it draws any
        return {}
    claims = [mark for key, mark in trial.system_attrs.items() if key.startswith(CLAIM) and mark]
    return claims[0] if len(claims) == 1 else {}


def run_of(trial: FrozenTrial) -> str | None:
    return owner_of(trial).get("run")


def node_of(trial: FrozenTrial) -> str | None:
    """None for the trial of a worker that holds no lease."""
    return owner_of(trial).get("node")


def host_of(trial: FrozenTrial) -> str:
    return str(owner_of(trial).get("host", "another node"))


def is_from_another_process(trial: FrozenTrial) -> bool:
    owner = owner_of(trial)
    return bool(owner) and not (owner["pid"] == os.getpid() and can_see_process(owner))


def owner_is_dead(trial: FrozenTrial) -> bool:
    return process_is_dead(owner_of(trial))


def was_cut_short(trial: FrozenTrial) -> bool:
    return trial.state == TrialState.FAIL and trial.system_attrs.get(CAUSE) in UNFINISHED_CAUSES


def counted_trials(trials: list[FrozenTrial]) -> int:
    """How much of a whole study's budget these trials have used."""
    replaced = {trial.system_attrs.get(REPLACES) for trial in trials}
    return sum(
        trial.state != TrialState.WAITING
        and not was_cut_short(trial)
        and trial.number not in replaced
        for trial in trials
    )


def replaced_numbers(trials: list[FrozenTrial]) -> set[int]:
    """Returns the trials that gpusched, or Optuna's callback for retries, has run again."""
    retried = {number for t in trials for number in t.system_attrs.get("retry_history", ())}
    return retried | {t.system_attrs[REPLACES] for t in trials if REPLACES in t.system_attrs}


def orphans(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """Returns the trials that were cut short, and have yet to be run again."""
    cut_short = [t for t in trials if was_cut_short(t) and SURPLUS not in t.system_attrs]
    replaced = replaced_numbers(trials) if cut_short else set()
    return [trial for trial in cut_short if trial.number not in replaced]


def lineage(trial: FrozenTrial, trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """The trial, the one that it replaced, and so on."""
    line = [trial]
    while 0 <= (number := line[-1].system_attrs.get(REPLACES, -1)) < line[-1].number:
        line.append(trials[number])
    return line


def deaths_without_progress(line: list[FrozenTrial]) -> int:
    """How many nodes in a row have died under a lineage since it last reached a new step."""
    deaths, furthest = 0, -1
    for trial in reversed(line):
        step = max(trial.intermediate_values, default=-1)
        if step > furthest or not was_cut_short(trial):  # or it failed, and the user ran it again
            deaths, furthest = 0, max(step, furthest)
        deaths += DIED in trial.system_attrs
    return deaths
