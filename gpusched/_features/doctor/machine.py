"""Runs the self-test's studies on GPUs that are free, within a time limit, and clears up."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpusched._devices.allocation import current_allocation
from gpusched._devices.claims import holder_of
from gpusched._devices.discovery import within_mask
from gpusched._devices.probe import NoDriver, Probe, ProbeError
from gpusched._model.assignment import MASK
from gpusched._model.devices import Gpu
from gpusched._model.interpreter import python_command
from gpusched._placement.occupancy import on_idle
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._worker import process_tree

RUN_LIMIT = 90.0  # a framework's first import from a network disk can take most of a minute
_TRIAL_LIMIT = 50  # less, so that a trial that hangs is seen with its stack
_LEAST_TIME = 10.0
_OWN_VARIABLES = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class Skip(Exception):
    """The check could not be made."""


class Fail(Exception):
    """The check found a fault."""


@dataclass
class Run:
    gpus: Sequence[Gpu]
    launched: float
    summary: RunSummary
    notes: dict[str, Any]
    output: str  # the ends of the console and of the logs

    def require(self, claim: object, otherwise: str) -> None:
        if not claim:
            raise Fail(f"{otherwise}\n{self.output}")

    def ends(self) -> list[dict[str, Any]]:
        return [note for name, note in self.notes.items() if name.startswith("end ")]

    def expect(self, *causes: Sequence[str | None]) -> None:
        """Each trial's attempts ended with these causes, and what completed did so on a GPU."""
        found = [
            [attempt.outcome.cause if attempt.outcome else "unfinished" for attempt in t.attempts]
            for t in self.summary.trials.values()
        ]
        self.require(found == list(causes), f"the trials ended as {found}, not {list(causes)}")
        self.require(not self.summary.withdrawn, f"GPUs were withdrawn: {self.summary.withdrawn}")
        self.expect_gpu()

    def expect_gpu(self) -> None:
        self.require(self.ends(), "no trial completed")
        build = self.notes["script"]["build"]
        if not self.notes["script"]["has_cuda"]:
            raise Skip(f"{build} is a CPU-only build, so its trials ran on the CPU")
        if not self.gpus:
            raise Skip(f"{build} ran its trials on the CPU")
        self.require(all(end["on_gpu"] for end in self.ends()), f"{build} computed on the CPU")


class Machine:
    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.driver_fault = ""
        self._has_run = False
        process_tree.adopt_orphans()

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def free_gpus(self) -> list[Gpu]:
        """The free GPUs, emptiest first. It waits a little for NVML to drop the last trials."""
        deadline = time.monotonic() + 3 * self._has_run
        self._has_run = False
        while True:
            taken = {gpu: _why_taken(gpu) for gpu in self._visible_gpus()}
            if free := [gpu for gpu, reason in taken.items() if not reason]:
                return sorted(free, key=lambda gpu: len(gpu.processes or ()))
            if time.monotonic() > deadline or not taken:
                reasons = "; ".join(f"{gpu.label}: {reason}" for gpu, reason in taken.items())
                raise Skip(f"no GPU is free ({reasons or 'none is visible'})")

    def _visible_gpus(self) -> list[Gpu]:
        if self.driver_fault:
            raise Skip("the driver does not work")
        self._require_time()
        try:
            with closing(Probe()) as probe:
                return within_mask(probe.inventory(), probe, current_allocation())[0]
        except NoDriver:
            raise Skip("this machine has no NVIDIA driver") from None
        except ProbeError as error:
            self.driver_fault = str(error)
            raise Skip("the driver does not work") from None

    def _require_time(self) -> None:
        if self.seconds_left < _LEAST_TIME:
            raise Skip("the self-test's time was used up")

    def run(
        self,
        objective: str,
        framework: str,
        gpus: Sequence[Gpu],
        options: str | None = "",
        **arguments: float,
    ) -> Run:
        """`gpusched run OPTIONS` on a script of `studies`; with None, plain Python runs it."""
        self._require_time()
        uuids = ",".join(gpu.uuid for gpu in gpus)
        command = [sys.executable, "study.py"]
        if options is not None:
            where = f"--gpus {uuids} --wait-timeout 20" if gpus else "--cpu-slots 1"
            if gpus and "seconds" not in arguments:
                where += f" --trial-timeout {_TRIAL_LIMIT}"
            # The trials wait for one another's notes, so these are shared.
            words = f"run study.py --dir run --shared . --grace 1 {where} {options}".split()
            command = python_command("gpusched._cli.main", *words)
        allowed = RUN_LIMIT + arguments.get("seconds", 0)
        limit = min(allowed, self.seconds_left)
        with tempfile.TemporaryDirectory(prefix="gpusched-", ignore_cleanup_errors=True) as name:
            folder, launched = Path(name), time.time()
            (folder / "study.py").write_text(
                f"from {__package__} import studies\n"
                f"studies.script(studies.{objective}, {framework!r}, **{arguments!r})\n"
            )
            variables = os.environ | _OWN_VARIABLES | {"TMPDIR": name, "KERAS_HOME": name}
            variables.pop("GPUSCHED_STORAGE", None)
            if path := variables.get("PYTHONPATH"):
                variables["PYTHONPATH"] = ":".join(map(os.path.abspath, path.split(":")))
            if options is None or arguments.get("start_cuda"):
                variables[MASK] = uuids  # or the script's cuda:0 could be somebody else's GPU
            self._has_run = bool(gpus)
            in_time = _execute(command, folder, variables, limit)
            run = _read(folder, gpus, launched)
        if not in_time and (limit < allowed or not gpus):
            raise Skip(f"{framework} had not finished in the {limit:.0f} s that it could be given")
        run.require(in_time, f"the run was not over after {limit:.0f} s")
        return run


def _why_taken(gpu: Gpu) -> str | None:
    others = on_idle(gpu, os.getpid())
    at_work = others.computing and (gpu.exclusive or (gpu.utilization or 0) > 10)
    if holder := holder_of(gpu.uuid):
        return f"held by {holder}"
    return gpu.problem or (others.text or "in use" if others.busy or at_work else None)


def _execute(command: list[str], folder: Path, variables: dict[str, str], limit: float) -> bool:
    """Runs the command, and ends all its processes. Returns False if its time ran out."""
    try:
        with (folder / "console.log").open("wb") as console, suppress(subprocess.TimeoutExpired):
            subprocess.Popen(
                command,
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
                preexec_fn=process_tree.die_with_parent,
            ).wait(limit)
            return True
        return False
    finally:
        deadline = time.monotonic() + 5  # a process that is stuck in the driver cannot be killed
        while process_tree.reap()[1] and time.monotonic() < deadline:
            process_tree.send(process_tree.descendants(), signal.SIGKILL)
            time.sleep(0.02)


def _read(folder: Path, gpus: Sequence[Gpu], launched: float) -> Run:
    notes, output = {}, []
    for path in folder.glob("*.json"):
        with suppress(ValueError):  # its writer was killed
            notes[path.stem] = json.loads(path.read_text())
    for log in [folder / "console.log", *sorted(folder.glob("run/trials/[01]/*.log"))]:
        lines = log.read_text(errors="replace").splitlines()[-12:]
        output += [f"{log.relative_to(folder)}: {line[:400]}" for line in lines if line]
    record = RunFolder(folder / "run")
    summary = record.summary() if record.events.exists() else RunSummary()
    return Run(gpus, launched, summary, notes, "\n".join(output))
