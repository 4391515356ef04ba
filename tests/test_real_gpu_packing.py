"""Packing on a real GPU. Skipped where there is none."""

import pytest
from lab import needs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.frameworks,
    needs("torch"),
]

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


def test_two_trials_that_fit_only_alone_both_succeed(lab, real_gpu):
    trials = run_two(lab, real_gpu, 0.55)
    assert [trial["state"] for trial in trials] == ["COMPLETE"] * 2
    again = max(trials, key=lambda trial: len(trial["attempts"]))["attempts"]
    assert [attempt["cause"] for attempt in again] == ["gpu-oom", None]
    assert [attempt["usage"]["shared"] for attempt in again] == [True, False]


def test_a_trial_too_large_for_the_gpu_fails_only_once_it_has_been_alone(lab, real_gpu):
    for trial in run_two(lab, real_gpu, 1.5, status=1):
        assert trial["cause"] == "gpu-oom"
        assert [attempt["usage"]["shared"] for attempt in trial["attempts"]] == [True, False]
