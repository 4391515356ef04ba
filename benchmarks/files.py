"""What observing files, and private paths, cost the code in a trial and the empty trial."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna

import gpusched

EMPTY = Path(__file__).resolve().parent / "workloads" / "empty.py"
TRIALS, PAIRS = 100, 7


def microseconds(folder):
    """The best of many short rounds, so that other programs do not count."""
    opens = {
        "read": (os.__file__, os.O_RDONLY),
        "write": (f"{folder}/own", os.O_WRONLY | os.O_CREAT),
    }
    found = {}
    for name, arguments in opens.items():
        for _ in range(100):
            began = time.perf_counter()
            for _ in range(10):
                os.close(os.open(*arguments))
            took = (time.perf_counter() - began) / 10 * 1e6
            found[name] = round(min(took, found.get(name, took)), 1)
    return found


def cpu_seconds(folder, *options):
    """Of all processes of a run of empty trials."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    run = [sys.executable, "-m", "gpusched", "run", EMPTY, f"--trials={TRIALS}"]
    options = "--cpu-slots=2", "--sampler=random", *options
    subprocess.run([*run, *options], cwd=folder, check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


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
        ratios = [cpu_seconds(scratch) / cpu_seconds(scratch, "--shared=/") for _ in range(PAIRS)]
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"empty trials, against --shared /: {statistics.median(ratios):.3f} ({spread})")
