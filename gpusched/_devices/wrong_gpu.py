"""Notices a trial that uses, or is set to use, GPUs other than those it was given."""

from collections.abc import Mapping, Sequence

from gpusched._devices import mask
from gpusched._model.assignment import MASK
from gpusched._model.devices import Gpu
from gpusched._placement.policy import Grant, Tree

_MOST_NAMED = 5
_REMEDY = (
    f"Remove what sets or clears {MASK} in its command, scripts and subprocesses, and choose "
    "GPUs with --gpus: each trial sees its own as cuda:0."
)


class WrongGpuCheck:
    def __init__(self, machine: Sequence[Gpu]) -> None:
        # Another namespace's pid may equal that of a later process here.
        self._foreign_pids = {process.pid for gpu in machine for process in gpu.processes or ()}
        self._named: set[int] = set()

    def warning(self, number: int, grant: Grant, tree: Tree, gpus: Sequence[Gpu]) -> str | None:
        """A warning if the trial has left its GPUs, once. `gpus` are all of the machine's."""
        if number in self._named or len(self._named) >= _MOST_NAMED:
            return None
        others = [gpu for gpu in gpus if gpu.uuid not in grant.gpus and not gpu.mig_enabled]
        found = _seen_on(others, tree.pids - self._foreign_pids) or _set_to(others, tree, gpus)
        if not found:
            return None
        self._named.add(number)
        own = _labels([gpu for gpu in gpus if gpu.uuid in grant.gpus])
        last = " No further such trial is named." * (len(self._named) == _MOST_NAMED)
        return f"Trial {number} was given {own}, but {found}. {_REMEDY}{last}"


def _seen_on(others: Sequence[Gpu], pids: frozenset[int]) -> str | None:
    for gpu in others:
        for process in gpu.processes or ():
            if process.pid in pids and process.kind != "graphics":
                return f"its process {process.pid} is on {gpu.label}"
    return None


def _set_to(others: Sequence[Gpu], tree: Tree, gpus: Sequence[Gpu]) -> str | None:
    for pid, variables in tree.masks.items():
        if outside := [gpu for gpu in _shown(variables, gpus) if gpu in others]:
            setting = f"{MASK}={variables[MASK]}"
            return f"its process {pid} has {setting}, which shows it {_labels(outside)}"
    return None


def _shown(variables: Mapping[str, str], gpus: Sequence[Gpu]) -> list[Gpu]:
    unknown = mask.order_is_unknown(gpus, variables)
    return [] if unknown else mask.visible(gpus, variables[MASK])


def _labels(gpus: Sequence[Gpu]) -> str:
    return ", ".join(gpu.label for gpu in gpus)
