"""Start-up and the cost of a trial, beside a bare fork loop. Every tool has the random sampler.

Each workload is run with one trial and with many, and the tools take turns. Start-up is the whole
process's time for one trial. A trial's cost is what each further one adds. Figures are medians.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORKLOADS = {"empty": (401, 2, 9), "waiting": (65, 8, 3), "small_torch": (41, 2, 3)}
"""Trials, slots and repeats."""


def cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds(tool, workload, trials, slots):
    """Returns the wall time, and the CPU time of all the tool's processes."""
    if tool == "gpusched":
        words = ["-m", "gpusched", "run", HERE / "workloads" / f"{workload}.py"]
        words += ["--sampler", "random", "--trials", str(trials), "--cpu-slots", str(slots)]
    else:
        words = [HERE / "rivals.py", tool, workload, str(trials), str(slots)]
    env = os.environ | {"PYTHONPATH": str(HERE / "workloads")}
    with tempfile.TemporaryDirectory() as folder:
        began, cpu = time.perf_counter(), cpu_of_children()
        done = subprocess.run([sys.executable, *words], cwd=folder, env=env, capture_output=True)
        took = time.perf_counter() - began, cpu_of_children() - cpu
    if done.returncode:
        sys.exit(f"{tool} failed on {workload}:\n{done.stderr.decode()[-2000:]}")
    return took


def measure(tools, workload, trials, slots, repeats):
    """Returns each tool's start-up in wall and CPU time, then its cost of a trial in both."""
    rounds = {tool: [] for tool in tools}
    for _ in range(repeats):
        for tool in tools:
            one, many = (seconds(tool, workload, count, slots) for count in (1, trials))
            each = [(all_ - first) / (trials - 1) for first, all_ in zip(one, many, strict=True)]
            rounds[tool].append([*one, *each])
    return {tool: [*map(statistics.median, zip(*rounds[tool], strict=True))] for tool in tools}


def row(label, tool, figures, loop):
    cells = [f"{value:.2f} s" for value in figures[:2]]
    cells += [f"{value * 1000:.1f} ms" for value in figures[2:]]
    if figures is not loop:
        notes = [f"{figures[i] - loop[i]:+.2f}" for i in (0, 1)]
        notes += [f"x{figures[i] / loop[i]:.2f}" for i in (2, 3)]
        cells = [f"{cell} ({note})" for cell, note in zip(cells, notes, strict=True)]
    return f"| {' | '.join([label, tool, *cells])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", help="further tools of rivals.py")
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    options = parser.parse_args()
    print("| Workload, trials x slots | Tool | Start-up | Its CPU time | A trial | Its CPU time |")
    print("|---|---|---|---|---|---|")
    for workload in options.workload or WORKLOADS:
        trials, slots, repeats = WORKLOADS[workload]
        trials, tools = options.trials or trials, ["fork-loop", "gpusched", *options.tools]
        found = measure(tools, workload, trials, slots, options.repeats or repeats)
        for tool, figures in found.items():
            print(row(f"{workload}, {trials} x {slots}", tool, figures, found["fork-loop"]))


if __name__ == "__main__":
    main()
