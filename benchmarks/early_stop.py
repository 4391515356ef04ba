"""How much sooner a search reaches a result with each pruner, replayed over real learning curves.

python benchmarks/early_stop.py FOLDER [--seeds 100] [--folds | --pruners given,val_loss,...]

Each file of FOLDER is a CSV, gzipped or not, with one training a row and the columns step_1 to
step_n. Lower is better. Rows are drawn at random by 4 workers, which each take one step in turn.
The level is the median, over the seeds, of the best final value among 30 trainings. The speed-up
is the steps of those 30, divided by the median steps until a search has completed a training at or
below the level. A pruner that is slower than none may never get there, so it is given up and shown
as 1.00.

Three columns call the functions that decide for `--early-stop`. `given` is told the direction.
`val_loss` and `unnamed` must find it, for a metric of that name and for one whose name says
nothing, in a study that maximizes. The other columns are pruners in a real study, which takes
longer; `pruner` is gpusched's.

With --folds, each training becomes 3-fold cross-validation. A fold is the training's curve, cut at
a random length and scaled as an easier or harder fold is. The result is the mean of the folds' last
values. A search has 30 such trainings, and is told the direction. The table gives the share of all
steps that it took, and the share of searches that completed their best training. Under `joined`
the trials report every value and count on from fold to fold, so only the values show where one
ends. Under `means` they report the mean so far after each fold.
"""

import argparse
import csv
import gzip
import math
import random
import statistics
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import optuna

from gpusched._features.early_stop.decision import decide
from gpusched._features.early_stop.direction import find_direction
from gpusched._features.early_stop.history import History, Point
from gpusched._features.early_stop.pruner import EarlyStopPruner
from gpusched._features.early_stop.rule import next_count

WORKERS, TRAININGS = 4, 30
FOLD_SCALES = 1.0, 1.1, 0.9


class Rule:
    """One search under `--early-stop`. Without a name, it is told the direction."""

    def __init__(self, name, _seed):
        self.name, self.trials = name, []

    def ask(self):
        return History(len(self.trials))

    def goes_on(self, trial, count, value, is_last):
        if not trial.points:
            self.trials.append(trial)
        elif count < next_count(trial.points[-1].place) and not is_last:
            return True
        trial.add(Point(count, count, value))
        if not is_last:
            sign = find_direction(self.trials, -1, self.name) if self.name else 1
            rivals = [other for other in self.trials if other is not trial]
            trial.set_state(None, decide(trial, rivals, sign) is not None)
        return not trial.is_stopped

    def tell(self, trial, result):
        trial.set_state(-result, False)


class InStudy:
    """One search in an Optuna study."""

    def __init__(self, make_pruner, seed):
        sampler, pruner = optuna.samplers.RandomSampler(), make_pruner()
        self.study = optuna.create_study(study_name=str(seed), sampler=sampler, pruner=pruner)
        self.ask, self.tell = self.study.ask, self.study.tell

    def goes_on(self, trial, count, value, is_last):
        trial.report(value, count)
        if is_pruned := not is_last and trial.should_prune():
            self.study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        return not is_pruned


class Training(NamedTuple):
    values: list[float | None]  # None for a step that reports nothing
    result: float


PRUNERS = {
    "given": partial(Rule, None),
    "val_loss": partial(Rule, "val_loss"),
    "unnamed": partial(Rule, "x"),
    "pruner": partial(InStudy, partial(EarlyStopPruner, "minimize")),
    "median": partial(InStudy, optuna.pruners.MedianPruner),
    "halving": partial(InStudy, optuna.pruners.SuccessiveHalvingPruner),
    "hyperband": partial(InStudy, optuna.pruners.HyperbandPruner),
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
    """The trainings by the name of each way to report their folds."""
    generator, joined, means = random.Random(0), [], []
    for values, _ in trainings:
        lengths = [math.ceil(len(values) * generator.uniform(0.4, 1)) for _ in FOLD_SCALES]
        folds = [
            [scale * v for v in values[:n]] for scale, n in zip(FOLD_SCALES, lengths, strict=True)
        ]
        so_far = [statistics.fmean(map(final_value, folds[: n + 1])) for n in range(len(folds))]
        joined.append(Training([value for fold in folds for value in fold], so_far[-1]))
        silent = [[None] * (length - 1) for length in lengths]
        steps = [v for before, mean in zip(silent, so_far, strict=True) for v in (*before, mean)]
        means.append(Training(steps, so_far[-1]))
    return {"joined": joined, "means": means}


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


def search(rows, study):
    """Yields, for each step of a search, the result of the training that it completes, or None."""

    def worker():
        for curve, result in rows:
            trial, count = study.ask(), 0
            for step, value in enumerate(curve, 1):
                count, is_last = count + (value is not None), step == len(curve)
                goes_on = value is None or study.goes_on(trial, count, value, is_last)
                if is_last:
                    study.tell(trial, result)
                yield result if is_last else None
                if not goes_on:
                    break

    workers = deque(worker() for _ in range(WORKERS))
    while workers:
        for result in islice(current := workers.popleft(), 1):
            workers.append(current)
            yield result


def speed_up(curves, make_search, seeds):
    """The searches advance side by side, so that none runs beyond the median."""
    level, plain_steps = baseline(curves, seeds)
    searches = [search(draws(curves, seed), make_search(seed)) for seed in seeds]
    needed, steps = [], 0
    while len(needed) <= len(seeds) // 2:
        if (steps := steps + 1) > plain_steps:
            return 1.0
        searches = [each for each in searches if (got := next(each)) is None or got > level]
        needed += [steps] * (len(seeds) - len(searches) - len(needed))
    return plain_steps / statistics.median(needed + [math.inf] * len(searches))


def cost_and_safety(curves, seeds):
    """The share of all steps that the searches take, and of searches that complete their best."""
    taken = total = kept = 0
    for seed in seeds:
        rows = list(islice(draws(curves, seed), TRAININGS))
        steps = list(search(iter(rows), PRUNERS["given"](seed)))
        taken, total = taken + len(steps), total + sum(len(row.values) for row in rows)
        kept += min(row.result for row in rows) in steps
    return taken / total, kept / len(seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--folds", action="store_true")
    parser.add_argument("--pruners", default="given,val_loss,unnamed")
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

    def figures(curves):
        if not options.folds:
            return [speed_up(curves, PRUNERS[name], seeds) for name in names]
        ways = cross_validated(curves).values()
        return [figure for way in ways for figure in cost_and_safety(way, seeds)]

    summaries = {"Geometric mean": statistics.geometric_mean, "Worst": min}
    if options.folds:
        names = ["joined", "best kept", "means", "best kept"]
        summaries = {"Mean": statistics.fmean}
    show("Curves", names)
    table = []
    for path in paths:
        table.append(figures(read_curves(path)))
        show(path.name.split(".csv")[0], (f"{figure:.2f}" for figure in table[-1]))
    for label, summary in summaries.items():
        show(label, (f"{summary(column):.2f}" for column in zip(*table, strict=True)))


if __name__ == "__main__":
    main()
