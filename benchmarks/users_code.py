"""The CPU time of `deepcopy` and of starting a child Python, in a default trial and outside one."""

import copy
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import optuna

import gpusched

STARTS, COPIES, ROUNDS = 20, 200, 5
NESTED = [{"a": [index], "b": {}} for index in range(100)]
AIMS = {"deepcopy of 300 containers": 1.15, "start of a child Python": 1.5}


def milliseconds(script):
    """The best of the copies, and the mean of the starts."""
    timer = timeit.Timer(lambda: copy.deepcopy(NESTED), timer=time.thread_time)
    a_copy = min(timer.repeat(COPIES, 1))
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    for _ in range(STARTS):
        subprocess.run([sys.executable, script], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return 1000 * a_copy, 1000 * (sum(after[:2]) - sum(before[:2])) / STARTS


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study, plain = optuna.create_study(directions=["minimize"] * len(AIMS)), []
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "empty.py")).touch()
        options = {"cpu_slots": 2, "quiet": True, "run_dir": Path(folder, "run")}
        for _ in range(ROUNDS):
            plain.append(milliseconds(script))
            gpusched.optimize(study, lambda trial: milliseconds(script), 1, **options)
    for index, (name, aim) in enumerate(AIMS.items()):
        outside = statistics.median(values[index] for values in plain)
        inside = statistics.median(trial.values[index] for trial in study.trials)
        ratio = f"{inside / outside:.2f} x (aim {aim})"
        print(f"{name}: plain {outside:.3g} ms, in a trial {inside:.3g} ms: {ratio}")


if __name__ == "__main__":
    main()
