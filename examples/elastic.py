"""A grid in which the longest trials take over the GPUs that the others have left.

gpusched run examples/elastic.py --gpus-per-trial 1-4 --ddp --total-steps epochs

A resize starts the objective again, so it loads its checkpoint. The global batch is the same at
every width: the ranks split it between them, and the result does not depend on their number.
"""

import optuna
import torch
import torch.distributed as dist

import gpusched

GRID = {"epochs": [20, 500], "lr": [0.001, 0.003]}
GLOBAL_BATCH = 256

POINTS = torch.randn(2560, 16, generator=torch.Generator().manual_seed(0))
LABELS = (POINTS[:, 0] * POINTS[:, 1] > 0).long()


def objective(trial: optuna.Trial) -> float:
    here, on_gpu = gpusched.current(), torch.cuda.is_available()
    device = here.device if on_gpu else "cpu"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    points, labels = POINTS.to(device), LABELS.to(device)

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))
    model = torch.nn.parallel.DistributedDataParallel(net.to(device))
    optimizer = torch.optim.Adam(net.parameters(), trial.suggest_categorical("lr", GRID["lr"]))
    first = 0
    if (saved := here.checkpoint_dir / "state.pt").exists():
        first, weights, moments = torch.load(saved, map_location=device)
        net.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    def validation_loss() -> torch.Tensor:
        return torch.nn.functional.cross_entropy(net(points[2048:]), labels[2048:])

    for epoch in range(first, trial.suggest_categorical("epochs", GRID["epochs"])):
        order = torch.randperm(2048, generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(GLOBAL_BATCH):
            own = batch[here.rank :: here.world_size]
            loss = torch.nn.functional.cross_entropy(
                model(points[own]), labels[own], reduction="sum"
            )
            optimizer.zero_grad()
            (loss * here.world_size / GLOBAL_BATCH).backward()  # DDP averages over the ranks
            optimizer.step()
        if here.rank == 0:
            with gpusched.atomic_checkpoint("state.pt") as path:
                torch.save((epoch + 1, net.state_dict(), optimizer.state_dict()), path)
        trial.report(validation_loss(), epoch)  # a resize comes here, between two epochs
    del model  # On gloo, PyTorch can hang if the model outlives its process group.
    dist.destroy_process_group()
    return validation_loss()


study = optuna.create_study(sampler=optuna.samplers.GridSampler(GRID))
