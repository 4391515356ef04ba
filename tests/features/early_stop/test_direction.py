"""No trial is stopped for being good: the direction is given, or the trials must show it."""

import pytest

from gpusched._features.early_stop.decision import decide
from gpusched._features.early_stop.direction import find_direction
from gpusched._features.early_stop.history import History, points_of

FALLING, RISING, FLAT = [4, 3, 2.5, 2.2], [4, 5, 5.5, 5.8], [4, 4.1, 3.9, 4]


def histories(*trials):
    """Each trial is a curve, or a curve and its result."""
    pairs = (trial if isinstance(trial, tuple) else (trial, None) for trial in trials)
    return [
        History(n).updated(points_of(dict(enumerate(c))), result)
        for n, (c, result) in enumerate(pairs)
    ]


def shifted(curve, by):
    return [value + by for value in curve]


@pytest.mark.parametrize(
    ("trials", "objective", "name", "found"),
    [
        ([FALLING], 1, "val_loss", 1),
        ([FALLING], -1, "val_loss", None),
        ([FALLING] * 2, -1, "val_loss", 1),
        ([FLAT] * 4, 1, "val_loss", None),  # a name alone decides nothing
        ([RISING] * 4, -1, "val_loss", None),  # they overfit from the start
        ([RISING] * 4, 1, "x", None),  # nor does a trend alone
        ([FALLING] * 4, -1, None, None),  # a reported loss, in a study that maximizes
        ([FALLING] * 2, 1, None, 1),
        ([(RISING, 5.8)], -1, "x", -1),  # the metric is the objective
        ([(RISING, 5.8)], 1, "x", None),  # or that is a coincidence
        ([(RISING, 4), (shifted(RISING, 1), 5)], 1, "x", 1),
        ([(shifted(RISING, n), 1 - n / 10) for n in range(3)], 1, "top1", -1),
        ([(shifted(FLAT, n), -n) for n in range(4)], -1, "x", None),
        ([(shifted(FLAT, n), -n) for n in range(5)], -1, "x", 1),
        ([(shifted(FALLING, n), -n) for n in range(3)], 1, "val_loss", None),  # results refute it
        ([([1 - n / 9, 2, 2 + n, 3 + n], n / 9) for n in range(6)], -1, "x", None),
    ],
)
def test_what_shows_the_direction(trials, objective, name, found):
    assert find_direction(histories(*trials), objective, name) == found


@pytest.mark.parametrize(("curve", "stopped"), [(FLAT, []), (FALLING, [1, 2]), (RISING, [1, 2])])
def test_without_it_only_a_trial_that_is_hopeless_both_ways_is_stopped(curve, stopped):
    trials = histories(*(shifted(curve, 10 * n) for n in range(4)))
    verdicts = [decide(own, [t for t in trials if t is not own], None) for own in trials]
    assert [number for number, verdict in enumerate(verdicts) if verdict] == stopped


SEARCH = """
def search(name, direction, sign, xs, sampler=None, trials=0):
    def objective(trial):
        x = trial.suggest_float("x", 0, 9)
        for step in range(5):
            value = sign * (x + 1 / 2**step)
            trial.report(value, step) if name == "report" else print(f"{name}={value}")
        return 1 / (1 + x) if direction == "maximize" else x * x + 100
    study = optuna.create_study(direction=direction, sampler=sampler)
    for x in xs:
        study.enqueue_trial({"x": x})
    gpusched.optimize(study, objective, len(xs) + trials, cpu_slots=1, early_stop=name)
    return study
"""


def test_a_metric_that_runs_against_the_study_does_not_cost_the_best_trial(lab):
    checks = """
for case in [("val_loss", "maximize", 1), ("top1", "minimize", -1), ("report", "maximize", 1)]:
    study = search(*case, xs=(4, 2, 1, 0, 8))
    assert [t.state.name for t in study.trials] == ["COMPLETE"] * 4 + ["PRUNED"], case
"""
    job = lab.python(SEARCH + checks)
    assert "is to maximize top1" in job.err and "Warning" not in job.err


def test_the_sampler_ranks_stopped_trials_the_right_way_round(lab):
    checks = """
class Ranking(optuna.samplers.RandomSampler):
    def sample_independent(self, study, *arguments):
        pruned = study.get_trials(False, [optuna.trial.TrialState.PRUNED])
        self.best_first = sorted(pruned, key=lambda t: t.intermediate_values[0], reverse=True)
        return super().sample_independent(study, *arguments)

for name in ("val_loss", "report"):
    study = search(name, "maximize", 1, (2, 1, 0, 8, 6, 7), Ranking(), trials=1)
    assert [t.params["x"] for t in study.sampler.best_first] == [6, 7, 8]
    assert study.trials[3].value == 9 and study.trials[3].intermediate_values == {0: 9}
"""
    lab.python(SEARCH + checks)
