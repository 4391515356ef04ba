"""Trials that train several folds or stages: like is compared with like, or nothing is stopped."""

import optuna
import pytest
from lab import ROOT, needs

import gpusched
from gpusched._features.early_stop.fits import FitDetector, Fits, counter_in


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


@pytest.mark.parametrize(
    "trials",
    [
        [folds(0.5, 8), folds(0, 30), folds(2, 12)],  # a long, hard fold against an easy one
        [[fold(0.1, 8), fold(0.9, 8)], [fold(0.2, 8), fold(0.1, 8)]],  # a warm-up and a main stage
        [[fold(100, 8), fold(1, 8)], [fold(99, 20), fold(0, 8)]],  # the next fold starts far ahead
    ],
)
def test_values_that_start_again_stop_nothing(trials):
    assert states(*trials) == [None] * len(trials)


@pytest.mark.parametrize("odd", [[0.6], [0.6, 0.7], [0.05, 0.04, 0.03]])
def test_a_spike_or_a_drop_is_no_further_fold(odd):
    assert states([[*fold(0, 8), *odd, 0.02, 0.02, 0.02]], [fold(2, 8)]) == [None, 0]


@pytest.mark.parametrize(
    ("counters", "fits"),
    [
        ([0, 1, 2, 0, 1], Fits.SEVERAL),
        ([0, 1, None, 0, 1], Fits.SEVERAL),
        ([5, 5, 6, 6, 7], Fits.ONE),
        ([3, 0, 1, 2, 3], Fits.ONE),  # an evaluation before the training
        ([0, 1, 2, 3, 1], Fits.ONE),  # a line about the best epoch
    ],
)
def test_a_count_that_starts_again_begins_a_fit(counters, fits):
    detector = FitDetector()
    for counter in counters:
        detector.add(1.0, counter)
    assert detector.fits == fits


def test_folds_show_among_fits_of_one_epoch():
    detector = FitDetector()
    for values, fits in [(fold(0, 6), Fits.ONE), (fold(0, 4), Fits.LIKELY_SEVERAL)]:
        for value in values:
            detector.announce()
            detector.add(value, 0)
        assert detector.fits == fits


def test_the_count_in_a_line():
    lines = ["[12]\tvalid_0's l2: 1", "12:00:01 Epoch [3/9] step 70 loss=1", "loss=1 (7 s)"]
    assert list(map(counter_in, lines)) == [12, 3, None]


def test_each_way_to_show_the_folds(lab):
    """The values alone do not show them here, and fold 1 is far easier than fold 0."""
    job = lab.python("""
        import warnings
        warnings.simplefilter("ignore")
        WAYS = {
            "counted": lambda t, fold, step, value: print(f"[{step + 1}] valid's l2: {value}"),
            "labelled": lambda t, fold, step, value: print(f"fold {fold} l2={value}"),
            "headed": lambda t, fold, step, value: print(f"Fold {fold}\\n" * (step == 0) + f"l2={value}"),
            "logged": lambda t, fold, step, value: gpusched.log(step, l2=value),
            "report": lambda t, fold, step, value: t.report(value, step),
        }
        for way, emit in WAYS.items():
            def objective(trial):
                level, length = [(1, 2), (0, 9), (9, 4)][trial.number]
                for fold, hardness in enumerate([100, 0]):
                    for step in range(length):
                        emit(trial, fold, step, level + hardness + 1 / 2**step)
                return level
            study, name = optuna.create_study(), "report:min" if way == "report" else "l2:min"
            gpusched.optimize(study, objective, 3, cpu_slots=1, early_stop=name, run_dir=way)
            assert [t.state.name for t in study.trials] == ["COMPLETE"] * 3, way
    """)
    assert "print the mean so far after each fold" in job.err


def test_the_mean_after_each_fold_stops_a_poor_trial_and_one_named_fold_is_a_plain_curve(lab):
    lab.python("""
        def means(trial):
            for fold in range(3):
                print(f"fold {fold} epoch 0: loss=9\\nfold {fold} epoch 1: loss=8")
                print(f"fold {fold}: mean={(mean := [1, 5, 0][trial.number] + 1 / (fold + 2))}")
            return mean

        def one_fold(trial):
            print("fold=3")
            for epoch in range(3):
                print(f"mean={(mean := [1, 5, 0][trial.number] + 1 / (epoch + 2))}")
            return mean

        for objective in (means, one_fold):
            gpusched.optimize(study := optuna.create_study(), objective, 3, cpu_slots=1, early_stop="mean")
            assert [t.state.name for t in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    """)


def test_boosting_rounds_stop_nothing_until_a_trial_has_shown_all_its_folds(lab):
    """Trial 1 learns slowly and wins, and all of it runs during trial 0's first fold."""
    source = """
        def objective(trial):
            folder = Path(gpusched.current().dir).parent
            while trial.number and not (folder / "ended-0").exists():
                time.sleep(0.02)
            for round, loss in enumerate([[3, 2, 1], [9, 8, 7, 0]][trial.number], 1):
                print(f"[{round}] valid_0's l2: {loss}")
            (folder / f"ended-{trial.number}").touch()
            while not (folder / "ended-1").exists():
                time.sleep(0.02)
            return loss
    """
    options = "--cpu-slots", 2, "--trials", 2, "--early-stop", "l2:min", "--trial-timeout", 60
    lab.run(source, *options)
    assert [trial["values"] for trial in lab.trials()] == [[1], [0]]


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
        (rounds, best), (fewer, found) = search(0, None, 16), search(0, "cv_l2", 16)
        assert found.value - best.value <= noise(best) and fewer < rounds
        assert search(0, "l2", 16)[1].value - best.value <= noise(best)
    """)
