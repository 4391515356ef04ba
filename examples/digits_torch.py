"""A PyTorch study on scikit-learn's digits, with pruning and checkpoints.

gpusched run examples/digits_torch.py --gpus 4 --trials 40
"""

import optuna
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gpusched

EPOCHS = 15

images, labels = load_digits(return_X_y=True)
SPLIT = train_test_split((images / 16).astype("float32"), labels, random_state=0)


def objective(trial: optuna.Trial) -> float:
    here = gpusched.current()
    device = here.device if torch.cuda.is_available() else "cpu"
    train_x, valid_x, train_y, valid_y = (torch.from_numpy(part).to(device) for part in SPLIT)
    width = trial.suggest_int("width", 16, 256, log=True)
    model = torch.nn.Sequential(
        torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10)
    ).to(device)
    rate = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    optimizer = torch.optim.Adam(model.parameters(), rate)

    epochs_done, accuracy = 0, 0.0
    if (saved := here.checkpoint_dir / "state.pt").exists():  # after a retry or a resume
        epochs_done, accuracy, weights, moments = torch.load(saved, map_location=device)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    for epoch in range(epochs_done, EPOCHS):
        for batch in torch.randperm(len(train_x)).split(128):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(train_x[batch]), train_y[batch])
            loss.backward()
            optimizer.step()
        accuracy = (model(valid_x).argmax(dim=1) == valid_y).float().mean()
        gpusched.log(epoch, loss=loss)
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
        with gpusched.atomic_checkpoint("state.pt") as path:
            torch.save((epoch + 1, accuracy, model.state_dict(), optimizer.state_dict()), path)
    return accuracy


study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(3, 2))
