"""Each trial trains one model on two GPUs with DistributedDataParallel.

gpusched run examples/ddp.py --gpus-per-trial 2 --ddp --trials 20
"""

import optuna
import torch
import torch.distributed as dist

import gpusched

EPOCHS, GLOBAL_BATCH = 10, 256

POINTS = torch.randn(2560, 16, generator=torch.Generator().manual_seed(0))
LABELS = (POINTS[:, 0] * POINTS[:, 1] > 0).long()


def objective(trial: optuna.Trial) -> float:
    here, on_gpu = gpusched.current(), torch.cuda.is_available()
    device = here.device if on_gpu else "cpu"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    points, labels = POINTS.to(device), LABELS.to(device)

    width = trial.suggest_int("width", 16, 256, log=True)  # the same in every rank
    layers = torch.nn.Linear(16, width), torch.nn.ReLU(), torch.nn.Linear(width, 2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    rate = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    optimizer = torch.optim.Adam(model.parameters(), rate)

    for epoch in range(EPOCHS):
        order = torch.randperm(2048, generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(GLOBAL_BATCH):
            own = batch[here.rank :: here.world_size]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(points[own]), labels[own]).backward()
            optimizer.step()
        accuracy = (model.module(points[2048:]).argmax(dim=1) == labels[2048:]).float().mean()
        trial.report(accuracy, epoch)  # rank 0's counts
        if trial.should_prune():  # all ranks get the same answer
            raise optuna.TrialPruned
    del model  # On gloo, PyTorch can hang if the model outlives its process group.
    dist.destroy_process_group()
    return accuracy


study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(3, 2))
