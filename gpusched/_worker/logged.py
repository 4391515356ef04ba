"""Carries the metrics that any process of a trial logs to the trial's own process.

It also runs in a command's Python, so it uses the standard library only.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

PIPE = "GPUSCHED_METRIC_PIPE"
WORD = b"metric"  # begins a line on that pipe
LONGEST_NAME = 200  # so that a line is one write, which no other process can split
LARGEST_STEP = 2**31 - 1  # a database's integer

REPORT, LOG, WANDB = "trial.report", "gpusched.log", "wandb.log"
LIBRARIES = LIGHTNING, KERAS, TRANSFORMERS = "Lightning", "Keras", "transformers"
TENSORBOARD = "TensorBoard"
SOURCES = (WANDB, LOG, *LIBRARIES, TENSORBOARD)  # the first is preferred
BEGINS = ""  # the name under which a library says that it begins to train


class Value(NamedTuple):
    """One value of a metric."""

    source: str
    name: str
    step: int | None
    value: float
    line: str = ""  # the output that it was read from, if any


listeners: dict[int, Callable[[Value], None]] = {}  # by pid, so that a fork has none


def publish(source: str, metrics: Mapping[Any, Any], step: Any = None) -> None:
    """Passes on the numbers among the metrics, if the trial follows any."""
    if not (os.getpid() in listeners or PIPE in os.environ) or not _is_first_rank():
        return
    number = _as_number(step)
    step = int(number) if number is not None and 0 <= number <= LARGEST_STEP else None
    for name, given in metrics.items():
        if len(str(name)) <= LONGEST_NAME and (number := _as_number(given)) is not None:
            listeners.get(os.getpid(), _send)(Value(source, str(name), step, number))


def parse(line: bytes) -> Value:
    """What follows WORD. Raises ValueError."""
    match json.loads(line):
        case [str(source), str(name), int() | None as step, float(value)]:
            return Value(source, name, step, value)
    raise ValueError("no metric")


def next_step(given: int | None, last: int) -> int:
    """Where steps are missing or start again, as with each `fit`, they are counted on."""
    return given if given is not None and given > last else min(last + 1, LARGEST_STEP)


def _as_number(value: Any) -> float | None:
    if value is None or isinstance(value, str | bytes):
        return None
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except Exception:  # each library has its own error for an array or a traced value
        return None


def _is_first_rank() -> bool:
    distributed: Any = sys.modules.get("torch.distributed")
    if getattr(distributed, "is_initialized", bool)():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("LOCAL_RANK", "0") in ("0", "-1", "")


def _send(value: Value) -> None:
    if pipe := os.environ.get(PIPE):
        with suppress(OSError), open(os.open(pipe, os.O_WRONLY), "wb", buffering=0) as file:
            file.write(b"%s %s\n" % (WORD, json.dumps(value[:4]).encode()))
