"""What only real hardware can show. These skip elsewhere; `nox -s gpu` runs them.

Most claims are the checks of `gpusched doctor --test`. The others need a whole GPU or an example.
"""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest
from lab import ROOT, TWO_RANKS, needs

from gpusched._devices.allocation import current_allocation
from gpusched._devices.discovery import discover
from gpusched._devices.probe import Probe
from gpusched._features.doctor.checks import Checks
from gpusched._model.errors import SetupError
from gpusched._model.settings import parse_settings

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]

CHECKS = [name for name, _ in Checks(machine=None).plan()]
BENCHMARKS = [f"bench-{level}" for level in ("serial", 1, 2, 4, 8, "auto")]


@pytest.fixture(scope="module")
def self_test(real_gpu):
    command = [sys.executable, "-m", "gpusched", "doctor", "--test", "--bench", "--json"]
    out = subprocess.run(command, stdout=subprocess.PIPE, timeout=480).stdout
    return {check["name"]: check for check in json.loads(out)["checks"]}


@pytest.mark.timeout(500)
@pytest.mark.parametrize("name", CHECKS + BENCHMARKS)
def test_doctor(self_test, name):
    check = self_test[name]
    if check["result"] == "skip":
        pytest.skip(check["detail"])
    assert check["result"] == "pass", check["detail"]


@pytest.fixture
def lab(lab):
    lab.env |= {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    return lab


@needs("torch")
def test_memory_returns_after_completion_timeout_and_crash(lab):
    source = """
    import pynvml, torch
    leaked = []

    def objective(trial):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpusched.current().gpus[0])
        trial.set_user_attr("free", pynvml.nvmlDeviceGetMemoryInfo(handle).free)
        leaked.append(torch.ones(2**30, dtype=torch.uint8, device="cuda"))
        if trial.number == 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        if trial.number == 2:
            os.abort()
        return 0
    """
    lab.run(source, "--gpus", 1, "--trials", 4, "--trial-timeout", 30, "--grace", 1)
    assert [trial["cause"] for trial in lab.trials()] == [None, "timeout", "signal", None]
    free = [trial.user_attrs["free"] for trial in lab.study().trials]
    assert max(free) - min(free) < 2**28


TAKES_A_SHARE = """
import torch

def objective(trial):
    first = gpusched.current().attempt == 0
    size = int(torch.cuda.get_device_properties(0).total_memory * float(os.environ["SHARE"]))
    if first:
        meet(trial, 2)
    try:
        block = torch.empty(size, dtype=torch.uint8, device="cuda")
    finally:
        Path(f"tried-{trial.number}").touch()
    until(f"tried-{1 - trial.number}")
    return block.numel()
"""


def run_two(lab, gpu, share, **kwargs):
    options = "--gpus", gpu.uuid, "--per-gpu", 2, "--trials", 2, "--wait-timeout", "1m"
    lab.run(TAKES_A_SHARE, *options, env={"SHARE": str(share)}, **kwargs)
    return lab.trials()


@needs("torch")
def test_two_trials_that_fit_only_alone_both_succeed(lab, real_gpu):
    trials = run_two(lab, real_gpu, 0.55)
    assert [trial["state"] for trial in trials] == ["COMPLETE"] * 2
    again = max(trials, key=lambda trial: len(trial["attempts"]))["attempts"]
    assert [attempt["cause"] for attempt in again] == ["gpu-oom", None]
    assert [attempt["usage"]["shared"] for attempt in again] == [True, False]


@needs("torch")
def test_a_trial_too_large_for_the_gpu_fails_only_once_it_has_been_alone(lab, real_gpu):
    for trial in run_two(lab, real_gpu, 1.5, status=1):
        assert trial["cause"] == "gpu-oom"
        assert [attempt["usage"]["shared"] for attempt in trial["attempts"]] == [True, False]


@pytest.fixture
def pair(lab):
    """The options that give a run the two."""
    with closing(Probe()) as probe:
        try:
            gpus = discover(
                parse_settings({"gpus": 2, "gpus_per_trial": 2}, {}), probe, current_allocation()
            ).chosen
        except SetupError as error:
            pytest.skip(f"needs two real GPUs: {error}")
    return "--gpus", ",".join(gpu.uuid for gpu in gpus), "--wait-timeout", "1m"


@needs("torch")
def test_each_rank_has_its_own_gpu_and_a_crash_frees_both(lab, pair):
    script = """
        import torch, torch.distributed as dist

        def objective(trial):
            here = gpusched.current()
            torch.cuda.set_device(here.device)
            assert here.gpus[here.rank].endswith(str(torch.cuda.get_device_properties(here.device).uuid))
            dist.init_process_group("nccl")
            total = torch.ones(1, device=here.device)
            dist.all_reduce(total)
            assert trial.number or not here.rank, "bad batch"
            dist.all_reduce(total)
            value = total.item()
            dist.destroy_process_group()
            return value
    """
    lab.run(script, *pair, *TWO_RANKS, "--trials", "2")
    crashed, after = lab.trials()
    assert (crashed["message"], after["values"]) == ("rank 1: AssertionError: bad batch", [4])


@needs("torch")
def test_the_elastic_example_goes_from_one_gpu_to_two(lab, pair):
    script = f"""
        import runpy
        example = runpy.run_path({str(ROOT / "examples/elastic.py")!r})

        def objective(trial):
            example["GRID"].update(epochs=[2, 5000], lr=[0.003])
            return example["objective"](trial)

        study = optuna.create_study()
        for epochs in (5000, 2):
            study.enqueue_trial({{"epochs": epochs}})
    """
    options = "--gpus-per-trial", "1-2", "--ddp", "--total-steps", "epochs", "--trials", "2"
    lab.run(script, *pair, *options)
    assert [len(attempt["gpus"]) for attempt in lab.trials()[0]["attempts"]][:2] == [1, 2]
    assert list(lab.study().trials[0].intermediate_values) == list(range(5000))
