"""A short, fixed amount of real PyTorch training. Start-up cost decides who wins here."""

import optuna
import torch


def objective(trial: optuna.Trial) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs = torch.randn(512, 64)
    labels = inputs[:, :10].argmax(dim=1)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimizer = torch.optim.Adam(
        model.parameters(), trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    )
    for epoch in range(10):
        for _ in range(30):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
        trial.report(loss.item(), epoch)
    return loss.item()
