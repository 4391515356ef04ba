"""Cost per trial in a long study, reports from many slots, and sharing of a large array."""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy
import optuna
import psutil
from workloads.empty import objective as empty

import gpusched


def optimize(study, objective, n_trials, slots, **options):
    with tempfile.TemporaryDirectory() as folder:
        gpusched.optimize(study, objective, n_trials, cpu_slots=slots, run_dir=folder, **options)


def long_study(n_trials):
    """The memory figure includes the trials that Optuna itself holds."""
    study, marks = optuna.create_study(sampler=optuna.samplers.RandomSampler()), []

    def mark(study, trial):
        if trial.number in (100, n_trials - 1):
            marks.append(psutil.Process().memory_info().rss)

    began = time.perf_counter()
    optimize(study, empty, n_trials, 2, callbacks=[mark])
    each, growth = (
        (time.perf_counter() - began) / n_trials,
        (marks[1] - marks[0]) / (n_trials - 100),
    )
    print(f"{n_trials} trials: {each * 1000:.1f} ms and {growth / 1000:.1f} kB each")


def reports(slots=64, rate=50, seconds=10):
    def objective(trial):
        began = time.monotonic()
        for step in range(rate * seconds):
            time.sleep(max(0, began + step / rate - time.monotonic()))
            trial.report(step, step)
        return time.monotonic() - began

    study, began = optuna.create_study(), time.perf_counter()
    optimize(study, objective, slots, slots)
    took, trials = time.perf_counter() - began, study.trials
    stored = sum(len(trial.intermediate_values) for trial in trials)
    print(
        f"{slots} slots x {rate} reports/s for {seconds} s: {stored} of {slots * rate * seconds} "
        f"stored; slowest trial {max(t.value for t in trials):.1f} s, whole run {took:.1f} s"
    )


def shared_array(method, slots=8):
    array = numpy.ones(2 * 10**9, numpy.uint8)

    with tempfile.TemporaryDirectory() as folder:

        def meet(name):
            Path(folder, f"{name}-{os.getpid()}").touch()
            while len(list(Path(folder).glob(f"{name}-*"))) < slots:
                time.sleep(0.05)

        def objective(trial):
            assert array.max() == 1
            meet("read")
            own = psutil.Process().memory_full_info().pss
            meet("measured")
            return own

        study = optuna.create_study()
        optimize(study, objective, slots, slots, start_method=method)
    total = sum(trial.value for trial in study.trials)
    print(
        f"{method}: {slots} trials that read a 2 GB array have a PSS of {total / 1e9:.2f} GB in all"
    )


def quietly(function, *args):
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    function(*args)


if __name__ == "__main__":
    parts = [(long_study, 1000), (long_study, 10_000), (reports,)]
    for part in [*parts, (shared_array, "fork"), (shared_array, "forkserver")]:
        process = multiprocessing.get_context("fork").Process(target=quietly, args=part)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{part[0].__name__} failed")
