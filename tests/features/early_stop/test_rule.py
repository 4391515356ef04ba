"""The rule, as an Optuna pruner in a plain study."""

import math
import random
from functools import partial

import early_stop as benchmark
import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpusched
from gpusched._features.early_stop.savings import replay
from gpusched._features.early_stop.setup import parse_request

NAN = math.nan
GOOD = [1.0, 0.8, 0.6, 0.5, 0.45, 0.4]


def new_study(direction="minimize", own=None):
    sampler, pruner = optuna.samplers.RandomSampler(), gpusched.EarlyStopPruner(own or direction)
    return optuna.create_study(direction=direction, sampler=sampler, pruner=pruner)


def train(study, curve, end="COMPLETE"):
    """The step at which it is pruned, or None. `curve` is a list, or values by step."""
    trial = study.ask()
    for step, value in curve.items() if isinstance(curve, dict) else enumerate(curve):
        trial.report(value, step)
        if trial.should_prune():
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            return step
    if end != "RUNNING":
        study.tell(trial, 0.0 if end == "COMPLETE" else None, optuna.trial.TrialState[end])
    return None


@pytest.mark.parametrize(
    ("first", "end", "second", "stopped_at"),
    [
        (GOOD, "COMPLETE", [2, 1.9, 1.8], 0),
        (GOOD[:2], "RUNNING", [2, 1.9, 1.8], 0),  # no trial has to finish first
        (GOOD, "FAIL", [2, 1.9, 1.8], None),
        (GOOD, "COMPLETE", [0.9, 0.9, 0.9, 0.9], 1),
        (GOOD, "COMPLETE", [1.0, 0.85, 0.7, 0.7], 3),  # spared while its gains could close the gap
        (GOOD, "COMPLETE", [0.1, 0.9, 0.9, 0.9], None),  # it has had the best value of all
        (GOOD, "COMPLETE", [*GOOD, 0.5, 0.5], None),  # so has this one
        (GOOD[:3], "COMPLETE", [1.0, 0.8, 0.7, 0.7, 0.7], 3),  # beyond a shorter trial's end
        ([0.4], "COMPLETE", [0.9], None),  # one value is a result, not a curve
        (GOOD[:2], "COMPLETE", [1.0, 1.0], None),  # its last step
        ([0.1, 0.2, 9, 9], "COMPLETE", GOOD, None),  # the early leader has fallen back
        (GOOD, "COMPLETE", [NAN, 0.1], 0),
        (GOOD, "COMPLETE", [0.1, NAN, 0.1], None),
        (GOOD, "COMPLETE", [0.1, NAN, math.inf, 0.1], 2),
        ([NAN, NAN, 0.5], "COMPLETE", [NAN, NAN, 0.4], None),  # none has a value at first
        ([0.1, NAN], "RUNNING", GOOD, None),
        ({0: 1, 10: 0.5, 20: 0.4}, "COMPLETE", {5: 0.9, 15: 0.9, 25: 0.9}, 15),
        ({100: 1, 200: 0.5, 300: 0.4}, "COMPLETE", {800: 0.9, 1600: 0.45}, None),  # a small batch
        (GOOD, "COMPLETE", {4: 0.46, 5: 0.41, 6: 0.39}, None),  # it goes on from a checkpoint
        ([1 - n / 1000 for n in range(1000)], "COMPLETE", [5] * 9, 4),  # a value for each batch
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_where_the_second_trial_is_stopped(first, end, second, stopped_at, sign):
    def signed(curve):
        points = curve.items() if isinstance(curve, dict) else enumerate(curve)
        return {step: sign * value for step, value in points}

    study = new_study("minimize" if sign > 0 else "maximize")
    study.add_trial(
        optuna.create_trial(
            state=optuna.trial.TrialState[end],
            value=0.0 if end == "COMPLETE" else None,
            intermediate_values=signed(first),
        )
    )
    assert train(study, signed(second)) == stopped_at


def test_a_direction_that_is_given_goes_before_the_studys():
    study = new_study("maximize", own="minimize")
    assert [train(study, GOOD), train(study, [2, 2, 2]), train(study, [0, 0, 0])] == [None, 0, None]
    with pytest.raises(ValueError, match="neither"):
        gpusched.EarlyStopPruner("min")


def test_more_places_are_given_as_the_study_grows():
    study = new_study()
    for _ in range(2):
        train(study, GOOD)
    second_best = [1.1, 1.1, 1.1]
    assert train(study, second_best) == 0
    for _ in range(12):
        train(study, [5, 5])
    assert train(study, second_best) == 2


@given(
    st.lists(st.lists(st.floats(0, 1), min_size=1, max_size=6), min_size=1, max_size=8), st.data()
)
@settings(max_examples=60)
def test_the_trial_with_the_best_value_is_never_stopped_after_it(curves, data):
    order = data.draw(st.permutations([n for n, curve in enumerate(curves) for _ in curve]))
    left = [list(enumerate(curve)) for curve in curves]
    points = [(number, *left[number].pop(0)) for number in order]
    trials = replay(points, {n: curve[-1] for n, curve in enumerate(curves)}, 1, "loss")
    stopped = {n: trial.points[-1].step for n, trial in trials.items() if trial.is_stopped}
    seen = [(loss, n) for n, step, loss in points if step <= stopped.get(n, math.inf)]
    assert any(loss == min(seen)[0] and number not in stopped for loss, number in seen)


def test_the_benchmark_replays_a_folder_of_curves(tmp_path):
    generator, path = random.Random(0), tmp_path / "curves.csv"
    ends = [generator.random() for _ in range(100)]
    rows = [["x", *(f"step_{n}" for n in range(1, 11))]]
    rows += [[end, *(end + 1 / n for n in range(1, 11))] for end in ends]
    path.write_text("\n".join(",".join(map(str, row)) for row in rows))
    curves = benchmark.read_curves(path)
    ways = benchmark.PRUNERS | {"none": partial(benchmark.InStudy, optuna.pruners.NopPruner)}
    plain, given, in_study, found = (
        benchmark.speed_up(curves, ways[name], range(9))
        for name in ("none", "given", "pruner", "val_loss")
    )
    assert 1 <= plain < 1.5 < 2 < min(given, found) and in_study == given
    folds = benchmark.cross_validated(curves)
    assert benchmark.cost_and_safety(folds["joined"], range(5))[1] == 1
    assert benchmark.cost_and_safety(folds["means"], range(5))[0] < 0.7


def test_what_the_option_takes():
    assert parse_request("report") == (None, None)
    assert parse_request("report:max") == (None, -1)
    assert parse_request("val loss : Minimize") == ("val loss", 1)
    assert parse_request("acc:top1") == ("acc:top1", None)
    assert parse_request(r"loss: (\S+):min") == (r"loss: (\S+)", 1)
    for bad in (":min", "x" * 201, r"loss \d+"):
        with pytest.raises(gpusched.SetupError, match="--early-stop"):
            parse_request(bad)
