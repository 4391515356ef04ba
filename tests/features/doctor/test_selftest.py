"""`gpusched doctor --test`, on the stand-in driver and on the CPU."""

import json
import os
import signal

import fake_gpu
import pytest
from fake_gpu import Foreign, Gpu
from lab import ROOT, needs, wait_for

from gpusched._features.doctor.self_test import judge

ONLY_TORCH = "sys.modules.update(tensorflow=None, jax=None)\n"
DOCTOR = ONLY_TORCH + "from gpusched._cli.main import main; main()"
PARTS = """
from gpusched._features.doctor import machine as machines
from gpusched._features.doctor.self_test import Bench
from gpusched._features.doctor.checks import Checks
from gpusched._features.doctor.self_test import judge

machine = machines.Machine(280)
checks = Checks(machine)

def show(name, check, *args, fault=""):
    os.environ["FAKE_TORCH_FAULT"] = fault
    print(json.dumps(vars(judge(name, lambda: check(*args)))), flush=True)
"""


@pytest.fixture
def stand_in(lab):
    lab.env["PYTHONPATH"] += os.pathsep + str(ROOT / "tests" / "support" / "fake_torch")
    return lab


def by_name(checks):
    return {check["name"]: f"{check['result']}: {check['detail']}" for check in checks}


def doctor(lab, *options, **kwargs):
    job = lab.python(DOCTOR, "doctor", "--test", "--json", *options, **kwargs)
    return by_name(json.loads(job.out)["checks"])


def shown(lab, source, **kwargs):
    return by_name(map(json.loads, lab.python(PARTS + source, **kwargs).out.splitlines()))


def expect(found, wanted):
    """Each of `wanted` is a result, and some words of the evidence."""
    assert found.keys() == wanted.keys()
    for name, (result, words) in wanted.items():
        assert found[name].startswith(result) and words in found[name], f"{name}: {found[name]}"


@pytest.mark.slow
def test_every_check_passes_beside_a_foreign_job_and_nothing_is_left(stand_in):
    stand_in.machine(3, [Foreign(0, 4242, 9000)])
    storage = {"GPUSCHED_STORAGE": f"sqlite:///{stand_in.path}/mine.db"}
    found = doctor(stand_in, env=storage)
    absent = {
        f"{check}-{name}": ("skip", f"{name} is not installed")
        for check in ("compute", "oom")
        for name in ("tensorflow", "jax")
    }
    wanted = {
        "compute-torch": ("pass", "on GPU 1, GPU 2,"),
        "fork": ("pass", "CUDA had not started, the threads were "),
        "forkserver": ("pass", "on GPU 1"),
        "oom-torch": ("pass", "CUDA out of memory"),
        "device-assert": ("pass", "device-side assert"),
        "kill": ("pass", "16.0 GiB free before the trial, 15.0 GiB while it ran kernels, and 16.0"),
        "packing": ("pass", "3 trials held 1024 MiB each"),
        "nvml-pids": ("pass", "its recorded peak is 1.0 GiB"),
        "ranks": ("pass", "between GPU 1 and GPU 2"),
    }
    expect(found, wanted | absent)
    assert os.listdir(stand_in.path) == ["program.py"]
    assert stand_in.temporary_files() == stand_in.processes() == []


@pytest.mark.slow
def test_each_check_can_fail(stand_in):
    stand_in.machine(2)
    source = """
for fault in ("cpu", "other gpu", "wrong sum"):
    show(fault, Checks(machine).compute, "torch", fault=fault)
show("fork", checks.fork, fault="thread")
show("forkserver", checks.forkserver, fault="quiet start")
show("oom", checks.out_of_memory, "torch", fault="odd error")
show("assert", checks.device_assert, fault="no assert")
show("packing", checks.packing, fault="odd error")
del checks._runs["packed"]
show("pids", checks.nvml_pids, fault="half")
show("ranks", checks.ranks, fault="deaf")
show("bench", Bench(checks).measure, "serial", 1, fault="no network")
show("kill", checks.kill, fault="leak")
"""
    wanted = {
        "cpu": "computed on the CPU",
        "other gpu": "but CUDA showed it",
        "wrong sum": "a sum of 256 ones came to 257",
        "fork": "trials started by forkserver",
        "forkserver": "the start of CUDA went unnoticed",
        "oom": "the allocator is unwell",
        "assert": "ended as [[None], [None]]",
        "packing": "ended as [['exception'], ",
        "pids": "recorded peak is 512 MiB",
        "ranks": "'total': 1.0",
        "bench": "no trial completed",
        "kill": "14.0 GiB while it ran kernels, and 15.0 GiB",
    }
    found = shown(stand_in, source, env={"FAKE_TORCH_SURVIVOR": str(os.getpid())})
    expect(found, {name: ("fail", words) for name, words in wanted.items()})


@pytest.mark.slow
def test_packing_passes_in_a_pid_namespace_and_the_benchmark_measures(stand_in):
    stand_in.machine(1, pid_offset=100_000)
    source = """
show("packing", checks.packing)
show("pids", checks.nvml_pids)
show("ranks", checks.ranks)
bench = Bench(checks, steps=100)
show("serial", bench.measure, "serial", 0.2)
show("2", bench.measure, "2", 0.5)
os.environ["CUDA_MPS_PIPE_DIRECTORY"] = os.getcwd()
Path("control").touch()
show("auto", bench.measure, "auto", 0.5)
show("kill", checks.kill)
"""
    wanted = {
        "packing": ("pass", "at once"),
        "pids": ("skip", "cannot be tied"),
        "ranks": ("skip", "two free GPUs"),
        "serial": ("pass", "no MPS daemon"),
        "2": ("pass", "up to 2 at once"),
        "auto": ("pass", "an MPS daemon was in use"),
        "kill": ("skip", "could harm its other clients"),
    }
    found = shown(stand_in, source)
    expect(found, wanted)
    assert "times serial Optuna; first kernel" in found["2"]


@pytest.mark.parametrize(
    ("state", "fault", "reason"),
    [
        ({"foreign": [Foreign(0, 4242, 9000)]}, "", "process 4242"),
        ({}, "cpu build", "CPU-only build"),
    ],
)
@pytest.mark.slow
def test_what_did_not_run_on_a_gpu_is_skipped_and_that_is_no_success(
    stand_in, state, fault, reason
):
    stand_in.machine([Gpu()], **state)
    found = doctor(stand_in, "--bench", env={"FAKE_TORCH_FAULT": fault}, status=1)
    assert all(text.startswith("skip: ") for text in found.values()), found
    assert all(reason in found[name] for name in ("compute-torch", "fork", "kill", "bench-auto"))


def test_a_broken_driver_fails_and_the_text_says_so(stand_in):
    stand_in.machine(1, init_error=fake_gpu.LIB_RM_VERSION_MISMATCH)
    out = stand_in.python(
        DOCTOR, "doctor", "--test", status=1, env={"FAKE_TORCH_FAULT": "cpu build"}
    ).out
    assert "CUDA_VISIBLE_DEVICES: not set" in out and "\nfail  driver: " in out
    assert "0 passed, 1 failed, 13 skipped" in out
    assert "goes with --test" in stand_in.cli("doctor", "--bench", status=2).err


def test_a_run_that_hangs_is_ended_and_so_is_the_self_test(stand_in):
    stand_in.machine(1)
    source = """
machines.RUN_LIMIT = 2
show("hang", checks.compute, "torch", fault="hang")
machine.deadline = time.monotonic()
show("late", Checks(machine).compute, "torch")
"""
    wanted = {"hang": ("fail", "not over after 2 s"), "late": ("skip", "time was used up")}
    expect(shown(stand_in, source), wanted)
    job = stand_in.start("doctor", "--test", env={"FAKE_TORCH_FAULT": "hang"})
    wait_for(lambda: any("study.py" in words for words in stand_in.command_lines()))
    job.process.terminate()
    job.finish(128 + signal.SIGTERM)
    assert stand_in.temporary_files() == stand_in.processes() == []


def test_a_check_that_crashes_fails_with_its_traceback():
    found = judge("broken", lambda: 1 / 0)
    assert found.result == "fail" and "ZeroDivisionError" in found.detail


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=needs(n)) for n in ("torch", "tensorflow", "jax")]
)
def test_the_trials_run_with_each_real_framework_on_the_cpu(lab, name):
    source = f"""
def ended(*args, **kwargs):
    run = machine.run(*args, **kwargs)
    return f"{{[t.state for t in run.summary.trials.values()]}} {{run.ends()}} {{run.notes}} {{run.output}}"

machines.RUN_LIMIT = 200
show("train", lambda: ended("train", {name!r}, [], trials=1, steps=50))
show("hold", lambda: ended("out_of_memory", {name!r}, [], "--cpu-slots 2", trials=2, mib=8))
if {name!r} == "torch":
    show("assert", lambda: ended("device_assert", "torch", [], trials=2))
    show("ranks", lambda: ended("ranks", "torch", machine.free_gpus(), "--gpus-per-trial 2 --ddp", trials=1))
"""
    wanted = {
        "train": ("pass", "['COMPLETE'] [{'on_gpu': False"),
        "hold": ("pass", "['COMPLETE', 'COMPLETE']"),
    }
    if name == "torch":
        lab.machine(2)
        wanted["assert"] = "pass", "index 5 is out of bounds"
        wanted["ranks"] = "pass", "'rank 1': {'total': 3.0"
    expect(shown(lab, source), wanted)
