"""Joins each trial of a sweep."""


def tracker_class() -> type:
    from gpusched._features.wandb.trial import WandbTrial

    return WandbTrial
