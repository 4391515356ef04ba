"""What tracking variables costs: with nothing shared, with large data, and as a dict grows."""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

EMPTY = (Path(__file__).resolve().parent / "workloads" / "empty.py").read_text()
# The objective reads the data, so gpusched has to consider it.
READS = EMPTY.replace("    return sum(", "    return 0 * len(DATA[:1]) + sum(")
SCRIPTS = {
    "empty": EMPTY,
    "2 GB array": f"import numpy\nDATA = numpy.ones(2 * 10**9 // 8)\n{READS}",
    "million-item list": f"DATA = [float(i) for i in range(10**6)]\n{READS}",
    "100,000 dicts": f"DATA = [dict(x=float(i)) for i in range(10**5)]\n{READS}",
}
GROWING = """
import os
results = {}

def objective(trial):
    results[trial.number] = os.urandom(2**20)
    return len(results)
"""


def cpu_seconds(script, trials, *options):
    """Of all processes of a run on two slots."""

    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "study.py").write_text(script)
        words = ["run", "study.py", "--trials", str(trials), "--cpu-slots", "2", *options]
        before = used()
        subprocess.run(
            [sys.executable, "-m", "gpusched", *words], cwd=folder, check=True, capture_output=True
        )
        return used() - before


def compare(name, trials, repeats):
    runs = {(): [], ("--discard-state",): []}
    for repeat in range(repeats):
        for flags in sorted(runs, reverse=bool(repeat % 2)):
            runs[flags].append(cpu_seconds(SCRIPTS[name], trials, *flags))
    on, off = map(statistics.median, runs.values())
    print(
        f"{name}: {on:.2f} s against {off:.2f} s with --discard-state ({on / off - 1:+.1%}, "
        f"{(on - off) / trials * 1000:+.1f} ms a trial)",
        flush=True,
    )


def growth(repeats):
    few, many = (
        statistics.median(cpu_seconds(GROWING, trials) for _ in range(repeats))
        for trials in (40, 400)
    )
    print(f"growing dict: 40 trials {few:.2f} s, 400 trials {many:.2f} s ({many / few:.1f} times)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--script", action="append", choices=[*SCRIPTS, "growing dict"])
    options = parser.parse_args()
    for name in options.script or [*SCRIPTS, "growing dict"]:
        if name in SCRIPTS:
            compare(name, options.trials, options.repeats)
        else:
            growth(options.repeats)


if __name__ == "__main__":
    main()
