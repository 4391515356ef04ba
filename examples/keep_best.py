"""A plain Optuna script that keeps its best model, in a variable and in a file.

gpusched run examples/keep_best.py --gpus 4

Trials run side by side, and both end up with the best trial's model, as under plain Python.
"""

import optuna
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

images, labels = load_digits(return_X_y=True)
SPLIT = train_test_split((images / 16).astype("float32"), labels, random_state=0)
best_loss, best_model, losses = float("inf"), None, []


def validation_loss(model: torch.nn.Module) -> float:
    device = next(model.parameters()).device
    x, y = (torch.from_numpy(part).to(device) for part in SPLIT[1::2])
    return torch.nn.functional.cross_entropy(model(x), y).item()


def objective(trial: optuna.Trial) -> float:
    global best_loss, best_model
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = (torch.from_numpy(part).to(device) for part in SPLIT[::2])
    width = trial.suggest_int("width", 16, 256, log=True)
    model = torch.nn.Sequential(
        torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10)
    ).to(device)
    rate = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(50):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    loss = validation_loss(model)
    losses.append(loss)
    if loss < best_loss:
        best_loss, best_model = loss, model
        torch.save(model.state_dict(), "best.pt")
    return loss


study = optuna.create_study()
study.optimize(objective, n_trials=20)

print(f"The best of {len(losses)} trials: {study.best_value:.4f}")
print(f"best_model: {validation_loss(best_model):.4f}")
best_model.load_state_dict(torch.load("best.pt", map_location="cpu"))
print(f"best.pt: {validation_loss(best_model):.4f}")
