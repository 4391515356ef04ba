"""`doctor --test`: goes through the checks, so that none can end the others."""

import json
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

from gpusched._devices.mask import mps_is_running
from gpusched._features.doctor.checks import Checks, Plan
from gpusched._features.doctor.checkup import Checkup
from gpusched._features.doctor.machine import Fail, Machine, Skip
from gpusched._views.console import say

# Of 3 minutes, and of 8 with the benchmark, some is kept for starting and for clearing up.
TEST_SECONDS, BENCH_SECONDS = 165, 300
_SECONDS_BY_LEVEL = {"serial": 20, "1": 20, "2": 20, "4": 20, "8": 20, "auto": 50}
_FULL_BENCH_SECONDS = (
    300  # the time in which those runs fit, with their starts and their last trials
)


@dataclass(frozen=True)
class Result:
    name: str
    result: str
    detail: str
    seconds: float = 0.0


def self_test(bench: bool, as_json: bool) -> int:
    """Returns the exit status."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # unwind, so as to clear up
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    stream = sys.stderr if as_json else sys.stdout
    machine, facts, checks = Machine(TEST_SECONDS), list(Checkup().machine()), []
    say([*facts, ""], stream)
    for check in results(machine, bench):
        checks.append(check)
        first, *rest = check.detail.split("\n")
        say([f"{check.result}  {check.name}: {first}", *(f"      {row}" for row in rest)], stream)
    count = Counter(check.result for check in checks)
    total = f"{count['pass']} passed, {count['fail']} failed, {count['skip']} skipped."
    say(["", total + ("" if count["pass"] else " Nothing was shown to work on a GPU.")], stream)
    if as_json:
        print(json.dumps({"machine": facts, "checks": list(map(vars, checks))}))
    return 1 if count["fail"] or not count["pass"] else 0


def results(machine: Machine, bench: bool) -> Iterator[Result]:
    checks = Checks(machine)
    yield from (judge(*check) for check in checks.plan())
    if bench:
        machine.deadline += BENCH_SECONDS
        yield from (judge(*check) for check in Bench(checks).plan())
    if machine.driver_fault:
        yield Result("driver", "fail", machine.driver_fault)


def judge(name: str, check: Callable[[], str]) -> Result:
    began = time.monotonic()
    try:
        result, detail = "pass", check()
    except Skip as reason:
        result, detail = "skip", str(reason)
    except Fail as evidence:
        result, detail = "fail", str(evidence)
    except Exception:
        result, detail = "fail", f"the check itself crashed\n{traceback.format_exc()}"
    return Result(name, result, detail.strip(), round(time.monotonic() - began, 1))


class Bench:
    """`--bench`: a small network under plain Optuna, and under gpusched at each --per-gpu."""

    def __init__(self, checks: Checks, steps: int = 2000) -> None:
        self._checks, self._steps = checks, steps
        self._serial = 0.0

    def plan(self) -> Plan:
        scale = min(1, self._checks.machine.seconds_left / _FULL_BENCH_SECONDS)
        for level, seconds in _SECONDS_BY_LEVEL.items():
            yield f"bench-{level}", partial(self.measure, level, seconds * scale)

    def measure(self, level: str, seconds: float) -> str:
        checks = self._checks
        name = checks.working()
        gpu = checks.machine.free_gpus()[0] if level in ("serial", "1") else checks.shareable_gpu()
        options = None if level == "serial" else f"--per-gpu {level}"
        run = checks.machine.run("train", name, [gpu], options, seconds=seconds, steps=self._steps)
        trials = run.summary.trials.values()
        run.require(all(trial.state == "COMPLETE" for trial in trials), "not all trials completed")
        run.expect_gpu()
        took = max(end["at"] for end in run.ends()) - run.notes["script"]["began"]
        rate = 3600 * len(run.ends()) / took
        found = f"{rate:.0f} trials per hour"
        if options is None:
            self._serial = rate
        elif self._serial:
            found += f", {rate / self._serial:.2f} times serial Optuna"
        kernels = {
            int(key.split()[1]): note["at"] for key, note in run.notes.items() if "kernel" in key
        }
        found += f"; first kernel {min(kernels.values()) - run.launched:.2f} s after the launch"
        if trials:
            delay = median(kernels[t.number] - t.attempts[-1].started for t in trials)
            most = 1 + max(a.usage.neighbours for t in trials for a in t.attempts if a.usage)
            found += f" of the run, {delay:.2f} s after that of a trial; up to {most} at once"
        mps = "an MPS daemon was in use" if mps_is_running() else "no MPS daemon"
        return f"{found} ({len(run.ends())} in {took:.0f} s, {name} on {gpu.label}, {mps})"
