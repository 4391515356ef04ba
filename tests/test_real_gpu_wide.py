"""Ranks over NCCL on two real GPUs. Skipped where there are not two of one model."""

import os
from contextlib import closing

import pytest
from lab import ROOT, needs
from test_wide import TWO_RANKS

from gpusched._gpus.discovery import discover
from gpusched._gpus.probe import Probe
from gpusched._values.errors import SetupError
from gpusched._values.settings import parse_settings

pytestmark = pytest.mark.gpu


@pytest.fixture
def pair(lab):
    """The options that give a run the two."""
    lab.env |= {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    with closing(Probe()) as probe:
        try:
            gpus = discover(parse_settings({"gpus": 2, "gpus_per_trial": 2}, {}), probe).chosen
        except SetupError as error:
            pytest.skip(f"needs two real GPUs: {error}")
    return "--gpus", ",".join(gpu.uuid for gpu in gpus), "--wait-timeout", "1m"


@pytest.mark.frameworks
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


@pytest.mark.frameworks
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
