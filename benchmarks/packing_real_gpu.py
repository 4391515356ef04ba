"""Trials per hour of a small convolutional network on one real GPU, by --per-gpu.

Needs PyTorch with CUDA. `--seconds` is the length of each of the five runs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

STUDY = """
import torch
from torch import nn
import gpusched

def objective(trial):
    device, width = gpusched.current().device, trial.suggest_int("width", 16, 48, step=16)
    model = nn.Sequential(
        nn.Conv2d(1, width, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(width, 2 * width, 3),
        nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10),
    ).to(device)
    rate = trial.suggest_float("lr", 1e-4, 1e-2, log=True)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for epoch in range(30):
        for _ in range(100):
            images, labels = torch.randn(64, 1, 28, 28), torch.randint(10, (64,))
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        trial.report(loss.item(), epoch)
    return loss.item()
"""
_HAS_CUDA = "import torch; print(torch.cuda.get_device_name())"


def trials_per_hour(per_gpu, seconds):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "study.py").write_text(STUDY)
        program = [sys.executable, "-m", "gpusched"]
        options = f"--gpus 1 --per-gpu {per_gpu} --timeout {seconds} --sampler random --seed 0"
        run = [*program, "run", "study.py", "--quiet", "--wait-timeout", "1m", *options.split()]
        subprocess.run(run, cwd=folder, check=True)
        status = subprocess.check_output([*program, "status", "--json"], cwd=folder)
    trials = json.loads(status)["trials"]
    attempts = [attempt for trial in trials for attempt in trial["attempts"]]
    took = max(a["ended"] for a in attempts) - min(a["started"] for a in attempts)
    return 3600 * sum(trial["state"] == "COMPLETE" for trial in trials) / took


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    seconds = parser.parse_args().seconds
    gpu = subprocess.run([sys.executable, "-c", _HAS_CUDA], capture_output=True, text=True)
    if gpu.returncode:
        print("Skipped: this benchmark needs a real GPU and PyTorch with CUDA.")
        return
    print(f"Trials per hour on one {gpu.stdout.strip()}:")
    rates = {}
    for per_gpu in (1, 2, 4, 8, "auto"):
        rates[per_gpu] = rate = trials_per_hour(per_gpu, seconds)
        print(f"--per-gpu {per_gpu:<5}{rate:8.0f}{rate / rates[1]:6.2f} x", flush=True)


if __name__ == "__main__":
    main()
