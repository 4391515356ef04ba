"""Registers the features, and calls the functions that they provide.

A feature is a folder in `_features`, and one line here that names its entry modules. `plugin` joins
a run, and `cli` the command line. Both are loaded early, so they import the rest of their feature
only inside their functions. docs/architecture.md lists the functions that they may define.
"""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, Literal

Entry = Literal["plugin", "cli"]

# Features are called in this order.
FEATURES: dict[str, list[Entry]] = {
    "files.private": ["plugin"],
    "trackers": ["plugin"],
    "early_stop": ["plugin"],
    "state": ["plugin"],
    "files": ["plugin"],  # after `state`, since it needs to know which trial holds each record
    "artifacts": ["plugin"],
    "commands": ["plugin", "cli"],
    "wandb": ["plugin"],
    "control": ["plugin", "cli"],
    "code_changes": ["plugin"],
    "elastic": ["plugin"],
    "retention": ["plugin"],
    "slurm": ["plugin", "cli"],
    "confirm": ["cli"],
    "results": ["cli"],
    "doctor": ["cli"],
    "detach": ["cli"],
}


def provided(entry: Entry, name: str) -> Iterator[Callable[..., Any]]:
    """Yields the function of this name from each feature that has one."""
    for feature in (feature for feature, entries in FEATURES.items() if entry in entries):
        module = import_module(f"gpusched._features.{feature}.{entry}")
        if function := getattr(module, name, None):
            yield function


def call_all(entry: Entry, name: str, *arguments: Any) -> list[Any]:
    """Calls each feature's function, and returns the answers that are not None."""
    answers = (function(*arguments) for function in provided(entry, name))
    return [answer for answer in answers if answer is not None]


def call_first(entry: Entry, name: str, *arguments: Any) -> Any:
    """Calls each feature's function until one gives an answer that is not None."""
    answers = (function(*arguments) for function in provided(entry, name))
    return next((answer for answer in answers if answer is not None), None)
