"""Trials that train several folds or stages: like is compared with like, or nothing is stopped."""

import optuna
import pytest
from lab import ROOT, needs

import gpusched
from gpusched._features.early_stop import stored
from gpusched._features.early_stop.fits import FitDetector, Start, counter_in


def fold(level, length):
    return [level + 2 / 1.5**step for step in range(length)]


def states(*curves):
    """Of trials that run in turn. Each is a list of fits, and returns the mean of their ends."""
    study = optuna.create_study(pruner=gpusched.EarlyStopPruner("minimize"))

    def objective(trial):
        fits = curves[trial.number]
        for step, value in enumerate(value for fit in fits for value in fit):
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return sum(fit[-1] for fit in fits) / len(fits)

    study.optimize(objective, len(curves))
    return [trial.last_step if trial.state.name == "PRUNED" else None for trial in study.trials]


def folds(level, length):
    return [fold(level + hardness, length + n) for n, hardness in enumerate([1, 0, 0.5])]


FIVE = [folds(level, 8) for level in (0.5, 0.4, 0.3, 0.2, 0.1)]


def test_a_long_hard_fold_is_not_held_against_an_easy_one():
    assert states(*FIVE, folds(0, 30), folds(2, 12)) == [None] * 6 + [14]


def test_nothing_is_stopped_if_trials_make_different_numbers_of_fits():
    assert states(*FIVE, folds(0, 8)[:2], folds(2, 12)) == [None] * 7


def test_a_first_stage_that_does_not_foretell_the_result_stops_nothing():
    ends = [(0.12, 0.9), (0.1, 0.5), (0.14, 0.7), (0.11, 0.8), (0.13, 0.6), (0.2, 0.1)]
    assert states(*([fold(warm_up, 8), fold(end, 8)] for warm_up, end in ends)) == [None] * 6


@pytest.mark.parametrize(
    ("counters", "starts"),
    [
        ([0, 1, 2, 0, 1], [3]),
        ([5, 5, 6, 6, 7], []),
        ([3, 0, 1, 2, 3], []),
        ([0, 1, None, 0, 1], [3]),
    ],
)
def test_a_count_that_starts_again_begins_a_fit(counters, starts):
    detector = FitDetector()
    found = [detector.add(1.0, counter) for counter in counters]
    assert [place for place, start in enumerate(found) if start == Start.CERTAIN] == starts


def test_the_count_in_a_line():
    lines = ["[12]\tvalid_0's l2: 1", "12:00:01 Epoch [3/9] step 70 loss=1", "loss=1 (7 s)"]
    assert list(map(counter_in, lines)) == [12, 3, None]


def test_curves_that_earlier_releases_stored_are_cut_into_fits_too():
    values = enumerate([*fold(0, 6), *fold(0, 4)])
    attrs = {f"gpusched:curve:l2:0:output 1a:{n + 1}": [n, repr(value)] for n, value in values}
    points = stored.points_by_source(attrs, "l2")["output 1a"]
    assert [point.step for point in points if point.start] == [6]


def test_each_way_to_show_the_folds(lab):
    """The values alone do not show them here, and fold 1 is far easier than fold 0."""
    lab.python("""
        import warnings
        warnings.simplefilter("ignore")
        WAYS = {
            "counted": lambda t, fold, step, value: print(f"[{step + 1}] valid's l2: {value}"),
            "labelled": lambda t, fold, step, value: print(f"fold {fold} l2={value}"),
            "headed": lambda t, fold, step, value: print(f"Fold {fold}\\n" * (step == 0), end="") or print(f"l2={value}"),
            "logged": lambda t, fold, step, value: gpusched.log(step, l2=value),
            "report": lambda t, fold, step, value: t.report(value, step),
        }
        for way, emit in WAYS.items():
            def objective(trial):
                level, length = [(5, 3), (4, 3), (3, 3), (2, 3), (1, 3), (0, 9), (9, 4)][trial.number]
                for fold, hardness in enumerate([100, 0]):
                    for step in range(length):
                        emit(trial, fold, step, level + hardness + 1 / 2**step)
                return level
            study, name = optuna.create_study(), "report:min" if way == "report" else "l2:min"
            gpusched.optimize(study, objective, 7, cpu_slots=1, early_stop=name, run_dir=way)
            assert [t.state.name for t in study.trials] == ["COMPLETE"] * 6 + ["PRUNED"], way
            assert "on average after 1 fit" in Path(way, "trials/6/output.log").read_text()
    """)


def test_lines_that_mix_two_quantities_stop_nothing(lab):
    source = """
        def objective(trial):
            for step in range(3):
                print(f"train loss: {trial.number + 1 / 2**step}\\nval loss: {9 - trial.number}")
            return -trial.number
    """
    job = lab.run(source, "--cpu-slots", 1, "--trials", 3, "--early-stop", "loss:min")
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 3
    assert "--early-stop 'val loss'" in job.err


def test_a_further_attempt_is_judged_by_its_own_values(lab):
    source = """
        def objective(trial):
            is_first = gpusched.current().attempt == 0
            try:
                for step in range(3):
                    gpusched.log(step, loss=(value := 1 / 2**step + trial.number * (9 if is_first else -1)))
            finally:
                if trial.number and is_first:
                    os._exit(1)
            return value
    """
    lab.run(source, "--cpu-slots", 1, "--trials", 2, "--retries", 1, "--early-stop", "loss:min")
    assert [trial["values"] for trial in lab.trials()] == [[0.25], [-0.75]]


@pytest.mark.frameworks
@needs("lightgbm", "sklearn")
def test_a_lightgbm_search_ends_within_its_noise_and_trains_less(lab):
    lab.python(f"""
        sys.path.insert(0, {str(ROOT / "benchmarks")!r})
        from early_stop_lightgbm import noise, search
        (rounds, best), (fewer, found) = search(0, None, 20), search(0, "l2", 20)
        assert found.value - best.value <= noise(best) and fewer < rounds
    """)
