"""The CPU time of starting a child Python, in a default trial and outside one."""

import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import optuna

import gpusched

STARTS, ROUNDS = 40, 5


def milliseconds_a_start(script):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    for _ in range(STARTS):
        subprocess.run([sys.executable, script], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return 1000 * (sum(after[:2]) - sum(before[:2])) / STARTS


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study, plain = optuna.create_study(), []
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "empty.py")).touch()
        options = {"cpu_slots": 1, "quiet": True, "run_dir": Path(folder, "run")}
        for _ in range(ROUNDS):
            plain.append(milliseconds_a_start(script))
            gpusched.optimize(study, lambda trial: milliseconds_a_start(script), 1, **options)
    outside, inside = statistics.median(plain), statistics.median(t.value for t in study.trials)
    print(f"plain {outside:.1f} ms, in a trial {inside:.1f} ms: {inside / outside:.2f} x (aim 1.5)")


if __name__ == "__main__":
    main()
