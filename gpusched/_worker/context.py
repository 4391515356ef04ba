"""What code in a trial can ask of gpusched. Outside a trial it all still works, or does nothing."""

import atexit
import os
import shutil
import sys
import tempfile
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, SupportsFloat, SupportsInt

from gpusched._model.assignment import assignment
from gpusched._worker import logged

REPORT_PIPE = "GPUSCHED_REPORT_PIPE"


@dataclass(frozen=True)
class TrialContext:
    device: str
    """``cuda:0`` or ``cpu``: valid inside the trial, whichever GPU it was given."""
    gpus: list[str]
    """The UUIDs of the trial's GPUs."""
    dir: Path
    """The trial's own folder."""
    checkpoint_dir: Path
    """Shared by the trial's attempts, and by the trial that replaces it on resume."""
    attempt: int
    """0 for the first attempt."""
    rank: int
    world_size: int
    seed: int
    """For generators of your own. The same in each attempt and rank, and below 2**31."""


def current() -> TrialContext:
    """Describe the trial that this code runs in."""
    given = assignment()
    if given is None:
        scratch = _scratch_folder(trial := _plain_optuna_trial())
        seed = trial[1] if trial else 0
        return TrialContext(_default_device(), [], scratch, scratch / "checkpoint", 0, 0, 1, seed)
    rank, local_rank, world_size = (
        int(os.environ.get(name) or default)
        for name, default in [("RANK", 0), ("LOCAL_RANK", 0), ("WORLD_SIZE", 1)]
    )
    device = f"cuda:{local_rank % len(given.gpus)}" if given.gpus else "cpu"
    folders = Path(given.dir), Path(given.checkpoint_dir)
    return TrialContext(device, given.gpus, *folders, given.attempt, rank, world_size, given.seed)


def report(value: SupportsFloat, step: SupportsInt) -> None:
    """Report the objective's value at a step, as ``trial.report`` does.

    In a command that `gpusched sweep` runs, the last value is also the trial's result.
    """
    if pipe := os.environ.get(REPORT_PIPE):
        rank = int(os.environ.get("LOCAL_RANK") or 0)
        _write_line(pipe, f"{as_float(value)!r} {int(step)} {rank}\n")
    elif (given := assignment()) and given.address:
        from gpusched._model.messages import Report
        from gpusched._worker.client import Client

        Client(given.address).post(Report(int(step), as_float(value)))
        logged.publish(logged.REPORT, {logged.REPORT: value}, step)


def _write_line(pipe: str, line: str) -> None:
    """One short write, which no other thread or rank can split."""
    try:
        with open(os.open(pipe, os.O_WRONLY), "wb", buffering=0) as file:
            file.write(line.encode())
    except OSError as error:
        warnings.warn(f"gpusched.report cannot reach its trial: {error.strerror}", stacklevel=3)


def log(step: SupportsInt, **metrics: SupportsFloat) -> None:
    """Record further metrics at a step. `--metric` and `--early-stop` can name one."""
    if (given := assignment()) and given.address:
        from gpusched._model.messages import Log
        from gpusched._worker.client import Client

        numbers = {}
        for name, value in metrics.items():
            try:
                numbers[name] = as_float(value)
            except (TypeError, ValueError):
                raise TypeError(f"gpusched.log takes numbers, but {name} is {value!r}") from None
        Client(given.address).post(Log(int(step), numbers))
        logged.publish(logged.LOG, numbers, step)


def atomic_checkpoint(name: str) -> AbstractContextManager[Path]:
    """Give a path to write; it becomes ``checkpoint_dir / name`` only if the block succeeds.

    >>> with gpusched.atomic_checkpoint("model.pt") as path:
    ...     torch.save(state, path)
    """
    from gpusched._record.checkpoints import write_atomically

    return write_atomically(current().checkpoint_dir, name)


def as_float(value: Any) -> float:
    return float(value.detach() if hasattr(value, "detach") else value)


def _default_device() -> str:
    torch = sys.modules.get("torch")
    return "cuda:0" if torch and torch.cuda.is_available() else "cpu"


def _plain_optuna_trial() -> tuple[str, int] | None:
    """Under plain Optuna too, one trial must not find another's checkpoint."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "_run_trial" and (trial := frame.f_locals.get("trial")):
            return trial.study.study_name, trial.number
        frame = frame.f_back
    return None


@cache
def _scratch_folder(trial: tuple[str, int] | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="gpusched-"))
    (folder / "checkpoint").mkdir()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
