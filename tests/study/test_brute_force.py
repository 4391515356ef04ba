"""The real brute-force sampler, with trials that draw their parameters in any interleaving."""

import random

import optuna
import pytest
from optuna.trial import TrialState

from gpusched._model.outcome import Supply
from gpusched._study import system_attrs
from gpusched._study.sampling.exhaustive import supply, with_full_branches_closed, with_points
from gpusched._study.storage.proxy import StorageProxy

POINTS = [(0, 0), (0, 1), (1,), (2, 0, 0), (2, 0, 1), (2, 1, 0), (2, 1, 1)]


def draws(trial):
    a = trial.suggest_int("a", 0, 2)
    yield
    for name in ["b", "", "bc"][a]:
        trial.suggest_int(name, 0, 1)
        yield


def search(seed):
    dice, real = random.Random(seed), optuna.storages.InMemoryStorage()
    study = optuna.create_study(storage=real, sampler=optuna.samplers.BruteForceSampler(seed))
    storage = StorageProxy(real, lambda name, *args, **more: getattr(real, name)(*args, **more))
    study._storage, running = storage, {}
    storage.view = with_points

    def start():
        trial = study.ask()
        running[trial.number] = trial, draws(trial)
        return trial

    while (state := supply(study, running, study.get_trials(deepcopy=False))) is not Supply.SPENT:
        if state is Supply.READY and (not running or dice.random() < 0.5):
            start()
            continue
        number = dice.choice(list(running))
        trial, steps = running[number]
        if dice.random() < 0.1:  # cut short, and replaced as by a resume
            del running[number]
            real.set_trial_system_attr(trial._trial_id, system_attrs.CAUSE, "interrupted")
            real.set_trial_state_values(trial._trial_id, TrialState.FAIL)
            study.enqueue_trial(trial._fixed_params | trial.params)
            real.set_trial_system_attr(start()._trial_id, system_attrs.REPLACES, number)
            continue
        storage.view = lambda trials, n=number: with_full_branches_closed(with_points(trials), n)
        if next(steps, "done"):
            del running[number]
            real.set_trial_state_values(trial._trial_id, TrialState.COMPLETE, [0])
        storage.view = with_points
    return sorted(tuple(trial.params.values()) for trial in study.trials)


@pytest.mark.filterwarnings("ignore")
def test_each_point_is_drawn_once():
    for seed in range(200):
        assert search(seed) == POINTS, seed
