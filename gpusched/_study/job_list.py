"""A list of jobs as a study: one enqueued trial for each, whose parameter `job` is its number."""

from collections.abc import Callable, Mapping
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.settings import MAX_SLOTS
from gpusched._study.quiet import quiet_optuna
from gpusched._worker.remote import fixed_params

JOB = "job"

# Optuna goes through all waiting trials to start one, so a long list is enqueued as it is needed.
_MOST_WAITING = 2 * MAX_SLOTS


def new_job_list(name: str) -> optuna.Study:
    sampler, pruner = optuna.samplers.RandomSampler(), optuna.pruners.NopPruner()
    with quiet_optuna():
        return optuna.create_study(study_name=name, sampler=sampler, pruner=pruner)


def enqueue_next(
    study: optuna.Study, jobs: range, labels: Callable[[int], Mapping[str, Any]] = lambda job: {}
) -> None:
    """Enqueues some more of the jobs. `labels` gives a job's other parameters."""
    waiting = study.get_trials(deepcopy=False, states=(TrialState.WAITING,))
    last = max(map(job_of, waiting[-1:] or study.get_trials(deepcopy=False)), default=-1)
    for job in range(max(last + 1, jobs.start), jobs.stop)[: max(_MOST_WAITING - len(waiting), 0)]:
        study.enqueue_trial({JOB: job, **labels(job)})


def job_of(trial: FrozenTrial) -> int:
    return int(trial.system_attrs.get("fixed_params", {}).get(JOB, -1))


def given_job(trial: optuna.Trial) -> int:
    """In a trial's process. Without a job, as after the budget was raised, it ends the run."""
    if (job := fixed_params(trial).get(JOB)) is None:
        trial.study.stop()
        raise optuna.TrialPruned("no job is left")
    return int(job)
