"""LightGBM with 3-fold cross-validation, in which each fold ends when it has stopped improving.

gpusched run examples/lightgbm_folds.py --trials 40 --early-stop cv_l2
"""

import lightgbm
import numpy
from sklearn.datasets import make_friedman1
from sklearn.model_selection import KFold

X, Y = make_friedman1(1500, noise=1.0, random_state=0)


def objective(trial):
    params = {
        "learning_rate": trial.suggest_float("learning_rate", 0.02, 0.6, log=True),
        "num_leaves": trial.suggest_int("num_leaves", 3, 32, log=True),
        "min_data_in_leaf": trial.suggest_int("min_data_in_leaf", 5, 200, log=True),
        "objective": "regression",
        "num_threads": 1,
        "verbosity": -1,
    }
    losses = []
    for train, valid in KFold(3, shuffle=True, random_state=0).split(X):
        model = lightgbm.train(
            params,
            lightgbm.Dataset(X[train], Y[train]),
            num_boost_round=400,
            valid_sets=[lightgbm.Dataset(X[valid], Y[valid])],
            callbacks=[lightgbm.early_stopping(10, verbose=False), lightgbm.log_evaluation()],
        )
        losses.append(model.best_score["valid_0"]["l2"])
        print(f"cv_l2={numpy.mean(losses)}")  # One value for each fold, comparable between trials.
    trial.set_user_attr("folds", losses)
    return numpy.mean(losses)
