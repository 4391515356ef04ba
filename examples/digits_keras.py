"""A Keras study on scikit-learn's digits, with pruning. It is a plain Optuna script.

gpusched run examples/digits_keras.py --gpus 4 --trials 40
"""

import keras
import optuna
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

images, labels = load_digits(return_X_y=True)
train_x, valid_x, train_y, valid_y = train_test_split(images / 16, labels, random_state=0)


def objective(trial: optuna.Trial) -> float:
    def report(epoch: int, logs: dict[str, float]) -> None:
        trial.report(logs["val_accuracy"], epoch)
        if trial.should_prune():
            raise optuna.TrialPruned

    width = trial.suggest_int("width", 16, 256, log=True)
    model = keras.Sequential([keras.layers.Dense(width, "relu"), keras.layers.Dense(10, "softmax")])
    optimizer = keras.optimizers.Adam(trial.suggest_float("lr", 1e-4, 1e-1, log=True))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(
        train_x,
        train_y,
        batch_size=128,
        epochs=6,
        validation_data=(valid_x, valid_y),
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=report)],
        verbose=2,
    )
    return history.history["val_accuracy"][-1]


if __name__ == "__main__":
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(3, 1))
    study.optimize(objective, n_trials=20)
    print(f"Best accuracy {study.best_value:.3f} with {study.best_params}")
