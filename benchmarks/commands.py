"""What `gpusched sweep` costs: time per trial, and memory while it scans a flood of output.

python benchmarks/commands.py
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

GPUSCHED = [sys.executable, "-m", "gpusched"]
QUICK = ["sh", "-c", "echo loss=$0"]
FLOODS = {
    "lines": "yes 'epoch 3 step 120 lr=0.001 loss=0.52 acc=0.81 and some more text' | head -c {}",
    "one line": "head -c {} /dev/zero | tr '\\0' x",
}


def sweep(folder: Path, trials: int, metric: str, command: list[str]) -> subprocess.Popen:
    options = f"--cpu-slots 1 --trials {trials} --sampler random --direction minimize"
    words = ["sweep", *options.split(), "--dir", folder, "--metric", metric, "-p", "x=uniform(0,1)"]
    return subprocess.Popen([*GPUSCHED, *words, "--", *command, "{x}"], stderr=subprocess.DEVNULL)


def attempts(folder: Path) -> list[dict]:
    trials = json.loads(subprocess.check_output([*GPUSCHED, "status", "--json", folder]))["trials"]
    assert all(trial["state"] == "COMPLETE" for trial in trials)
    return [trial["attempts"][0] for trial in trials]


def overhead(folder: Path, trials: int) -> None:
    began = time.perf_counter()
    for _ in range(trials):
        subprocess.run([*QUICK, "0.5"], stdout=subprocess.PIPE, check=True)
    alone = (time.perf_counter() - began) / trials
    sweep(folder, trials, "loss", QUICK).wait()
    starts = [attempt["started"] for attempt in attempts(folder)]
    extra = [1000 * (b - a - alone) for a, b in itertools.pairwise(starts)]
    print(
        f"Overhead per trial, {trials} trials on one slot: mean {statistics.mean(extra):.1f} ms, "
        f"median {statistics.median(extra):.1f} ms (the command alone: {1000 * alone:.1f} ms)"
    )


def flood(folder: Path, kind: str, size: int) -> None:
    script = f"{FLOODS[kind].format(size)}; echo; echo val_loss=1; sleep 0.5"
    process, peak = sweep(folder, 1, "val_loss", ["sh", "-c", script]), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            family = [root, *root.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.1)
    (attempt,) = attempts(folder)
    print(
        f"{size / 1e6:6.0f} MB as {kind}: {attempt['ended'] - attempt['started'] - 0.5:4.1f} s, "
        f"peak of all processes' resident memory {peak / 2**20:.0f} MiB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--bytes", type=int, default=10**9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        overhead(Path(scratch, "overhead"), args.trials)
        for kind in FLOODS:
            for size in (args.bytes // 100, args.bytes):
                flood(Path(scratch, f"{kind}-{size}"), kind, size)
