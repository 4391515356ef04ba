"""What observing files, and private paths, cost the code in a trial."""

import copy
import os
import subprocess
import sys
import tempfile
import time

import optuna

import gpusched

NESTED = [{"a": [index], "b": {}} for index in range(100)]


def work_in(folder):
    own = f"{folder}/{os.getpid()}"
    return {
        "open a file to read": (lambda: os.close(os.open(os.__file__, os.O_RDONLY)), 10),
        "open a file to write": (lambda: os.close(os.open(own, os.O_WRONLY | os.O_CREAT)), 10),
        "deepcopy of 300 containers": (lambda: copy.deepcopy(NESTED), 1),
        "start a Python": (lambda: subprocess.run([sys.executable, "-c", ""]), 1),
    }


def microseconds(folder):
    """The best of many short rounds, so that other programs do not count."""
    found = {}
    for name, (work, times) in work_in(folder).items():
        for _ in range(100):
            began = time.perf_counter()
            for _ in range(times):
                work()
            took = (time.perf_counter() - began) / times * 1e6
            found[name] = round(min(took, found.get(name, took)), 1)
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:

        def objective(trial):
            trial.set_user_attr("microseconds", microseconds(scratch))
            return 0

        print("plain Python", microseconds(scratch))
        for private in ([], [f"{scratch}/best.pt"]):
            study, folder = optuna.create_study(), f"{scratch}/run-{len(private)}"
            gpusched.optimize(study, objective, 1, cpu_slots=2, private=private, run_dir=folder)
            print("private" if private else "a trial", study.trials[0].user_attrs["microseconds"])
