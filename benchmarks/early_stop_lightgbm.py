"""A real cross-validated search, with and without `early_stop=`: examples/lightgbm_folds.py.

python benchmarks/early_stop_lightgbm.py [SEEDS]

All searches of a seed get the same random parameters, 4 trials at a time on the CPU. `cv_l2` is the
mean so far after each fold, and `l2` is LightGBM's own line for each round. Rounds are counted in
the trials' logs. The noise is the standard error of the best trial's mean over folds.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import optuna

import gpusched

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from lightgbm_folds import objective

TRIALS = 40
SPACE = {
    "learning_rate": optuna.distributions.FloatDistribution(0.02, 0.6, log=True),
    "num_leaves": optuna.distributions.IntDistribution(3, 32, log=True),
    "min_data_in_leaf": optuna.distributions.IntDistribution(5, 200, log=True),
}


def search(seed, early_stop, trials=TRIALS):
    """The rounds trained, and the best trial."""
    draws = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    for _ in range(trials):
        study.enqueue_trial(draws.ask(SPACE).params)
    with tempfile.TemporaryDirectory() as folder:
        options = {"cpu_slots": 4, "quiet": True, "run_dir": Path(folder, "run")}
        gpusched.optimize(study, objective, trials, early_stop=early_stop, **options)
        logs = Path(folder).glob("run/trials/*/output.log")
        return sum(log.read_text().count("'s l2: ") for log in logs), study.best_trial


def noise(trial):
    folds = trial.user_attrs["folds"]
    return statistics.stdev(folds) / len(folds) ** 0.5


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print("seed  early_stop  rounds  best loss  noise")
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 3):
        for metric in ("none", "cv_l2", "l2"):
            rounds, best = search(seed, metric)
            figures = f"{rounds:7} {best.value:10.3f} {noise(best):6.3f}"
            print(f"{seed:4} {metric:>11} {figures}", flush=True)
