"""The checks of `doctor --test`. Each returns its evidence, or raises Skip or Fail."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

from gpusched._devices.mask import mps_is_running
from gpusched._features.doctor.frameworks import FRAMEWORKS
from gpusched._features.doctor.machine import Fail, Machine, Run, Skip
from gpusched._features.doctor.studies import PACKED
from gpusched._model.devices import Gpu
from gpusched._model.units import show_size

Plan = Iterator[tuple[str, Callable[[], str]]]
_MIB = 2**20


class Checks:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._runs: dict[str, Run | Skip | Fail] = {}
        self._no_gpu = ""

    def plan(self) -> Plan:
        """The checks in order. TensorFlow and JAX come last, since time may run out."""
        yield "compute-torch", partial(self.compute, "torch")
        yield "fork", self.fork
        yield "forkserver", self.forkserver
        yield "oom-torch", partial(self.out_of_memory, "torch")
        yield "device-assert", self.device_assert
        yield "kill", self.kill
        yield "packing", self.packing
        yield "nvml-pids", self.nvml_pids
        yield "ranks", self.ranks
        for name in ("tensorflow", "jax"):
            yield f"compute-{name}", partial(self.compute, name)
            yield f"oom-{name}", partial(self.out_of_memory, name)

    def compute(self, name: str) -> str:
        run = self._once(name, partial(self._plain_run, name))
        try:
            run.expect(*[[None]] * max(1, len(run.gpus)))
        except Skip as reason:
            raise Skip("; ".join(filter(None, [self._no_gpu, str(reason)]))) from None
        _expect_own_gpus(run)
        given = {trial.attempts[0].gpus[0] for trial in run.summary.trials.values()}
        used = ", ".join(gpu.label for gpu in run.gpus if gpu.uuid in given)
        build = run.notes["script"]["build"]
        return f"{build} computed on {used}, and CUDA showed each trial only its own UUID"

    def fork(self) -> str:
        run = self._once("torch", partial(self._plain_run, "torch"))
        run.require(run.summary.calls, "the script did not come to its search")
        script, method = run.notes["script"], run.summary.calls[0].started.start_method
        threads = ", ".join(f"{n} x {name}" for name, n in Counter(script["threads"]).items())
        found = (
            f"after import torch and torch.cuda.is_available(), CUDA had "
            f"{'' if script['cuda_started'] else 'not '}started, the threads were {threads}, "
            f"and trials started by {method}"
        )
        if script["cuda_started"] and any(gpu.instance is not None for gpu in run.gpus):
            raise Skip(f"torch cannot count MIG instances without starting CUDA: {found}")
        run.require(method == "fork", found)
        try:
            self.working("torch")
        except Skip as reason:
            raise Skip(f"{reason}; {found}") from None
        return found

    def forkserver(self) -> str:
        name, gpu = self.working(), self.shareable_gpu()
        run = self.machine.run("plain", name, [gpu], trials=2, start_cuda=True)
        run.expect([None], [None])
        method = run.summary.calls[0].started.start_method
        run.require(run.notes["script"]["cuda_started"], "the start of CUDA went unnoticed")
        run.require(method == "forkserver", f"trials started by {method}")
        _expect_own_gpus(run)
        return f"the script trained with {name} on {gpu.label}, then 2 trials did by forkserver"

    def out_of_memory(self, name: str) -> str:
        self.working(name)
        gpu = self.shareable_gpu()
        if not gpu.total_memory:
            raise Skip(f"{gpu.label} does not tell its memory, which may be the host's")
        mib = 4 * gpu.total_memory // _MIB
        run = self.machine.run("out_of_memory", name, [gpu], "--per-gpu 2", trials=3, mib=mib)
        run.expect(["gpu-oom", None], [None], [None])
        usage = run.summary.trials[0].attempts[1].usage
        run.require(usage and not usage.neighbours, "the retry shared its GPU again")
        return f"retried alone, and two other trials were unharmed, after {_message(run)}"

    def device_assert(self) -> str:
        name, gpu = self.working("torch"), self._gpu_to_disturb()
        run = self.machine.run("device_assert", name, [gpu], trials=2)
        run.expect(["exception"], [None])
        run.require("CUDA" in _message(run), f"the GPU did not raise it: {_message(run)}")
        return f"the next trial computed on {gpu.label}, after {_message(run)}"

    def kill(self) -> str:
        name, gpu = self.working(), self._gpu_to_disturb()
        mib = _small_part(gpu)
        run = self.machine.run("killed", name, [gpu], trials=2, mib=mib)
        run.expect(["killed"], [None])
        before, during, after = (run.notes[when]["free"] for when in ("before", "during", "after"))
        found = (
            f"{gpu.label} had {show_size(before)} free before the trial, {show_size(during)} "
            f"while it ran kernels, and {show_size(after)} "
            f"{run.notes['after']['waited']:.1f} s into the next"
        )
        if None in (before, during, after) or before - during < mib * _MIB / 2:
            raise Skip(f"NVML did not show the trial's memory: {found}")
        run.require(before - after < mib * _MIB / 2, found)
        return found

    def packing(self) -> str:
        run = self._once("packed", self._packed_run)
        run.expect(*[[None]] * (PACKED + 1))
        gpu = run.gpus[0]
        return (
            f"{PACKED} trials held {_small_part(gpu)} MiB each on {gpu.label} at once, "
            "and another took the place of the first to end"
        )

    def nvml_pids(self) -> str:
        run = self._once("packed", self._packed_run)
        if "nvml" not in run.notes:
            raise Skip("the trials of the packing check did not meet")
        pid, listed = run.notes["nvml"]["pid"], run.notes["nvml"]["listed"]
        rows = ", ".join(f"{other} with {show_size(memory)}" for other, memory in listed)
        found = f"a trial had pid {pid}, and NVML listed {rows or 'no process'}"
        held, usage = _small_part(run.gpus[0]) * _MIB, run.summary.trials[0].attempts[0].usage
        if not dict(listed).get(pid) or len(dict(listed)) < PACKED:
            raise Skip(f"NVML's figures cannot be tied to trials here, see packing: {found}")
        peak = (usage and usage.peak_gpu_memory) or 0
        found += f"; it held {show_size(held)}, and its recorded peak is {show_size(peak)}"
        run.require(held <= peak < dict(listed)[pid] + held, found)
        return found

    def ranks(self) -> str:
        name, gpus = self.working("torch"), self.machine.free_gpus()
        whole = [gpu for gpu in gpus if gpu.instance is None]
        alike = ([other for other in whole if other.name == gpu.name] for gpu in whole)
        pair = max(alike, key=len, default=[])[:2]
        if len(pair) < 2:
            raise Skip("it needs two free GPUs of one model")
        run = self.machine.run("ranks", name, pair, "--gpus-per-trial 2 --ddp", trials=1)
        run.expect([None])
        found = [run.notes.get(f"rank {rank}") for rank in (0, 1)]
        right = [{"total": 3, "device": f"cuda:{rank}"} for rank in (0, 1)]
        run.require(found == right, f"the ranks had {found}, not {right}")
        _expect_own_gpus(run)
        return f"NCCL summed 1 and 2 to 3 between {pair[0].label} and {pair[1].label}"

    def working(self, *names: str) -> str:
        """The first of these frameworks, or of all, that computes on a GPU here."""
        reasons = []
        for name in names or FRAMEWORKS:
            try:
                self.compute(name)
                return name
            except Skip as reason:
                reasons.append(str(reason))
            except Fail:
                reasons.append(f"compute-{name} failed")
            if self._no_gpu:
                raise Skip(self._no_gpu)
        raise Skip("; ".join(dict.fromkeys(reasons)))

    def shareable_gpu(self) -> Gpu:
        for gpu in self.machine.free_gpus():
            if not gpu.exclusive:
                return gpu
        raise Skip("the free GPUs are in exclusive-process mode")

    def _gpu_to_disturb(self) -> Gpu:
        if mps_is_running():
            raise Skip("an MPS daemon is running, and this could harm its other clients")
        return self.machine.free_gpus()[0]

    def _once(self, key: str, make: Callable[[], Run]) -> Run:
        """Makes a run the first time that a check needs it, and keeps it for the others."""
        if key not in self._runs:
            try:
                self._runs[key] = make()
            except (Skip, Fail) as error:
                self._runs[key] = error
        if isinstance(run := self._runs[key], Exception):
            raise run
        return run

    def _plain_run(self, name: str) -> Run:
        """Runs a trial on each free GPU, or on the CPU, which still shows a broken install."""
        try:
            gpus, self._no_gpu = self.machine.free_gpus(), ""
        except Skip as reason:
            gpus, self._no_gpu = [], str(reason)
        if not find_spec(name):
            raise Skip(f"{name} is not installed")
        return self.machine.run("plain", name, gpus, trials=max(1, len(gpus)))

    def _packed_run(self) -> Run:
        name, gpu = self.working(), self.shareable_gpu()
        options, mib = f"--per-gpu {PACKED}", _small_part(gpu)
        return self.machine.run("packed", name, [gpu], options, trials=PACKED + 1, mib=mib)


def _expect_own_gpus(run: Run) -> None:
    for number, trial in run.summary.trials.items():
        given, end = trial.attempts[-1].gpus, run.notes[f"end {number} 0"]
        run.require(
            end["seen"] == [uuid[4:] for uuid in given] and end["count"] == len(given),
            f"trial {number} was given {', '.join(given)}, but CUDA showed it {end['seen']} "
            f"and its framework counted {end['count']}",
        )


def _message(run: Run) -> str:
    """The first line of the first attempt's error."""
    outcome = run.summary.trials[0].attempts[0].outcome
    return outcome.message.partition("\n")[0][:160] if outcome else ""


def _small_part(gpu: Gpu) -> int:
    """The MiB that a trial holds. Three such trials can be mistaken for somebody's job."""
    return min(1024, (gpu.total_memory or 2**33) // 16 // _MIB)
