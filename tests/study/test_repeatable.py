"""With a seeded sampler that does not learn, trial N gets the same parameters in any timing."""

import random
from types import SimpleNamespace

import optuna
import pytest
from lab import needs
from optuna.samplers import BruteForceSampler, PartialFixedSampler, QMCSampler, RandomSampler
from optuna.trial import TrialState

from gpusched._study.sampling.numbered_draws import NumberedTrial, numbered_draws

pytestmark = pytest.mark.filterwarnings("ignore")
POINTS = [(0, 0.1), (0, 0.3), (1,), *((2, b, c) for b in (0.1, 0.3) for c in "xy")]


def branching(trial):
    a = trial.suggest_int("a", 0, 2)
    yield
    if a != 1:
        trial.suggest_float("b", 0.1, 0.3, step=0.2)
        yield
    if a == 2:
        trial.suggest_categorical("c", ["x", "y"])
        yield


def flat(trial):
    trial.suggest_float("lr", 1e-5, 1, log=True)
    yield
    trial.suggest_int("depth", 1, 64)
    yield


def search(sampler, objective, size, timing, enqueued=()):
    """Interleaves the trials' steps at random, and gives their parameters by number."""
    dice, study, running = random.Random(timing), optuna.create_study(sampler=sampler), []
    draws, storage = numbered_draws(study), study._storage
    for params in enqueued:
        study.enqueue_trial(params)
    started = 0
    while running or started < size:
        if started < size and (not running or dice.random() < 0.5):
            if (trial_id := study._pop_waiting_trial_id()) is None:
                if (attrs := draws.reserve(study.get_trials)) is None:
                    assert running
                    continue
                template = optuna.create_trial(state=TrialState.RUNNING, system_attrs=attrs)
                trial_id = storage.create_new_trial(study._study_id, template)
            trial = NumberedTrial(study, trial_id)
            trial.draws, trial.drawn_as, started = draws, trial.number, started + 1
            running.append(SimpleNamespace(id=trial_id, steps=objective(trial)))
        elif next((one := dice.choice(running)).steps, "done"):
            running.remove(one)
            storage.set_trial_state_values(one.id, TrialState.COMPLETE, [0])
            draws.after_trial(storage.get_trial(one.id))
    return study


def points(study):
    return tuple(tuple(trial.params.values()) for trial in study.trials)


@pytest.mark.parametrize("enqueued", [[], [{"a": 2}, {"a": 1}]])
def test_a_grid_has_each_point_once_and_in_one_order(enqueued):
    enqueued = [params | {"b": 0.3, "c": "y"} for params in enqueued]
    orders = set()
    for seed in range(4):
        runs = (search(BruteForceSampler(seed), branching, 7, t, enqueued) for t in range(10))
        (order,) = set(map(points, runs))
        assert sorted(order) == POINTS
        orders.add(order)
    assert len(orders) > 1


@pytest.mark.parametrize(
    "make",
    [
        RandomSampler,
        lambda seed: PartialFixedSampler({"depth": 3}, RandomSampler(seed)),
        pytest.param(lambda seed: QMCSampler(seed=seed, scramble=True), marks=needs("scipy")),
    ],
)
def test_random_points_follow_from_the_seed_alone(make):
    (found,) = {points(search(make(1), flat, 8, timing)) for timing in range(3)}
    assert len(set(found)) == 8 and set(found).isdisjoint(points(search(make(2), flat, 8, 0)))


@needs("scipy")
@pytest.mark.parametrize("kind", ["sobol", "halton"])
def test_qmc_is_optunas_sequence_and_plain_optuna_goes_on_with_it(kind):
    def objective(trial):
        return len(list(flat(trial)))

    plain = optuna.create_study(sampler=QMCSampler(qmc_type=kind, seed=1))
    plain.optimize(objective, 12)
    study = search(QMCSampler(qmc_type=kind, seed=1), flat, 8, 0)
    study.optimize(objective, 4)
    for ours, theirs in zip(points(study)[1:], points(plain)[1:], strict=True):
        assert ours == pytest.approx(theirs)


SLOW_START = """
    def objective(trial):
        if str(trial.number) == sys.argv[1]:
            until(f"drawn-{sys.argv[1]}-{trial.number + 1}")
        trial.suggest_int("x", 0, 999), trial.suggest_int("y", 0, 999)
        Path(f"drawn-{sys.argv[1]}-{trial.number}").touch()
        return 0
"""


def test_a_run_and_one_in_another_order_that_is_resumed_draw_alike(lab):
    options = "--sampler", "random", "--seed", 3
    lab.run(SLOW_START, *options, "--cpu-slots", 2, "--trials", 4, "--", 0)
    first = [trial["params"] for trial in lab.trials()]
    lab.run(SLOW_START, *options, "--cpu-slots", 3, "--trials", 3, "--", 1)
    lab.cli("resume", "--trials", "+1")
    assert [trial["params"] for trial in lab.trials()] == first


@pytest.mark.slow
def test_one_slot_draws_as_plain_optuna_and_a_grid_repeats(lab):
    lab.run(
        SLOW_START, "--sampler", "random", "--seed", 3, "--cpu-slots", 1, "--trials", 3, "--", 9
    )
    plain = optuna.create_study(sampler=RandomSampler(3))
    plain.optimize(lambda t: t.suggest_int("x", 0, 999) + t.suggest_int("y", 0, 999), 3)
    assert [trial["params"] for trial in lab.trials()] == [trial.params for trial in plain.trials]
    grids = []
    for slots in (2, 3):
        source = SLOW_START.replace("999", "2")
        lab.run(source, "--sampler", "grid", "--seed", 3, "--cpu-slots", slots, "--", slots)
        grids.append([tuple(trial["params"].values()) for trial in lab.trials()])
    assert grids[0] == grids[1] and len(set(grids[0])) == len(grids[0]) == 9
