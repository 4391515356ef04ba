"""How much sooner a search reaches a result with each pruner, replayed over real learning curves.

python benchmarks/early_stop.py FOLDER [--seeds 100] [--folds] [--pruners given,val_loss,median,...]

Each file of FOLDER is a CSV, gzipped or not, with one training a row and the columns step_1 to
step_n. Lower is better. Rows are drawn at random by 4 workers, which each take one step in turn.
The level is the median, over the seeds, of the best final value among 30 trainings. The speed-up
is the steps of those 30, divided by the median steps until a search has completed a training at or
below the level. Each pruner is the real one, in a real study. One that is slower than no pruner
may never get there, so it is given up and shown as 1.00.

gpusched's rule has three columns. `given` is told the direction. `val_loss` and `unnamed` must find
it, for a metric of that name and for one whose name says nothing, in a study that maximizes.

With --folds, each training becomes 3-fold cross-validation. A fold is the training's curve, cut at
a random length and scaled as an easier or harder fold is. The steps count on from fold to fold, so
only the values show where one ends. The result is the mean of the folds' last values.
"""

import argparse
import csv
import gzip
import math
import random
import statistics
from functools import partial
from pathlib import Path
from typing import NamedTuple

import optuna

from gpusched._features.early_stop.pruner import EarlyStopPruner
from gpusched._features.early_stop.rule import next_count

WORKERS, TRAININGS = 4, 30
FOLD_SCALES = 1.0, 1.1, 0.9


class Finding(EarlyStopPruner):
    """The rule as `--early-stop NAME` applies it."""

    def __init__(self, name):
        super().__init__()
        self._metric_name = name


class Training(NamedTuple):
    values: list[float]
    result: float


PRUNERS = {
    "given": partial(EarlyStopPruner, "minimize"),
    "val_loss": partial(Finding, "val_loss"),
    "unnamed": partial(Finding, "x"),
    "median": optuna.pruners.MedianPruner,
    "halving": optuna.pruners.SuccessiveHalvingPruner,
    "hyperband": optuna.pruners.HyperbandPruner,
}


def read_curves(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        header, *rows = csv.reader(file)
    first = header.index("step_1")
    curves = ([float(cell) for cell in row[first:] if cell] for row in rows)
    return [Training(curve, final_value(curve)) for curve in curves if curve]


def final_value(curve):
    return math.inf if math.isnan(curve[-1]) else curve[-1]


def cross_validated(trainings):
    generator, made = random.Random(0), []
    for values, _ in trainings:
        lengths = [math.ceil(len(values) * generator.uniform(0.4, 1)) for _ in FOLD_SCALES]
        folds = [
            [scale * v for v in values[:n]] for scale, n in zip(FOLD_SCALES, lengths, strict=True)
        ]
        joined = [value for fold in folds for value in fold]
        made.append(Training(joined, statistics.fmean(map(final_value, folds))))
    return made


def draws(curves, seed):
    generator = random.Random(seed)
    while True:
        yield generator.choice(curves)


def baseline(curves, seeds):
    """The level, and the steps that it takes without a pruner."""
    searches = [
        [next(rows) for _ in range(TRAININGS)] for rows in (draws(curves, s) for s in seeds)
    ]
    level = statistics.median(min(each.result for each in search) for search in searches)
    return level, statistics.median(sum(len(each.values) for each in search) for search in searches)


def search(curves, level, pruner, seed):
    """Yields, for each step of a search, whether it has reached the level."""
    sampler, rows = optuna.samplers.RandomSampler(), draws(curves, seed)
    sign, direction = (-1, "maximize") if isinstance(pruner, Finding) else (1, "minimize")
    study = optuna.create_study(
        study_name=str(seed), direction=direction, sampler=sampler, pruner=pruner
    )

    def worker():
        while True:
            trial, (curve, result), due = study.ask(), next(rows), 1
            for count, value in enumerate(curve, 1):
                trial.report(value, count)
                if count == len(curve):
                    study.tell(trial, sign * result)
                    yield result <= level
                    break
                if count == due:  # a run asks its own rule no more often than this
                    due = next_count(count) if isinstance(pruner, EarlyStopPruner) else count + 1
                    if trial.should_prune():
                        study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                        yield False
                        break
                yield False

    workers = [worker() for _ in range(WORKERS)]
    while True:
        yield from map(next, workers)


def speed_up(curves, make_pruner, seeds):
    """The searches advance side by side, so that none runs beyond the median."""
    level, plain_steps = baseline(curves, seeds)
    searches = [search(curves, level, make_pruner(), seed) for seed in seeds]
    needed, steps = [], 0
    while len(needed) <= len(seeds) // 2:
        if (steps := steps + 1) > plain_steps:
            return 1.0
        searches = [each for each in searches if not next(each)]
        needed += [steps] * (len(seeds) - len(searches) - len(needed))
    return plain_steps / statistics.median(needed + [math.inf] * len(searches))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--folds", action="store_true")
    parser.add_argument("--pruners", default=",".join(PRUNERS))
    options = parser.parse_args()
    paths = sorted([*options.folder.glob("*.csv"), *options.folder.glob("*.csv.gz")])
    if not paths:
        parser.error(f"{options.folder} holds no .csv or .csv.gz file")
    names = options.pruners.split(",")
    if not set(names) <= PRUNERS.keys():
        parser.error(f"the pruners are {', '.join(PRUNERS)}")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    def show(label, cells):
        print(f"{label:42}", *(f"{cell:>10}" for cell in cells), flush=True)

    show("Curves", names)
    table = []
    for path in paths:
        curves = cross_validated(read_curves(path)) if options.folds else read_curves(path)
        table.append([speed_up(curves, PRUNERS[name], seeds) for name in names])
        show(path.name.split(".csv")[0], (f"{figure:.2f}" for figure in table[-1]))
    for label, summary in [("Geometric mean", statistics.geometric_mean), ("Worst", min)]:
        show(label, (f"{summary(column):.2f}" for column in zip(*table, strict=True)))


if __name__ == "__main__":
    main()
