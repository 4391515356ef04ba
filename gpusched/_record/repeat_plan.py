"""What `confirm` or `retrain` runs again. Each is a run of its own, inside the search's folder."""

import itertools
import os
import re
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from gpusched._model.errors import SetupError
from gpusched._model.events import json_safe
from gpusched._record.atomic import write_atomically
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import UNFINISHED_CAUSES, TrialSummary

Command = Literal["confirm", "retrain"]  # its folders are named after it

_FILE = "plan.json"
# Low enough that a script can add a repeat's number to a port.
_FIRST_NUMBER = 10_000
_ROOM_TO_GROW = 10


class Request(Struct, frozen=True):
    top: int
    seeds: int
    objective: int | None


class Candidate(Struct, frozen=True):
    """A parameter set, named by the best trial that had it."""

    trial: int
    params: dict[str, Any]
    value: float | None  # in the search; `retrain --trial` may name a trial that gave none


class Plan(Struct, frozen=True):
    """A stored format. All but `call`, `repeats` and `next_number` is the latest request's."""

    request: Request
    direction: str
    call: int  # the search's `optimize` call, whose objective runs
    candidates: list[Candidate]
    seeds: list[int]
    repeats: dict[int, tuple[int, int]]  # by its folder's number: the candidate's trial, the seed
    notes: list[str] = []
    next_number: int = 0  # above each `trial.number` that an objective has been given here
    arguments: str = ""  # a digest of those that `retrain` adds, which may hold a secret

    @property
    def wanted(self) -> set[tuple[int, int]]:
        return {(candidate.trial, seed) for candidate in self.candidates for seed in self.seeds}

    def is_part_of(self, other: "Plan") -> bool:
        return self.wanted < other.wanted and self.request.objective == other.request.objective

    def ended(self, run: RunSummary) -> dict[tuple[int, int], TrialSummary]:
        """Finds the repeats that have ended in their run, by the candidate's trial and the seed."""
        return {
            key: trial
            for trial in run.trials.values()
            if trial.finished and trial.cause not in UNFINISHED_CAUSES and trial.replaced_by is None
            if (key := self.repeats.get(run.origin_of(trial.number)))
        }


def read_plan(folder: RunFolder) -> Plan | None:
    with suppress(OSError, msgspec.DecodeError):  # lax, to read "inf"
        return msgspec.json.decode((folder.path / _FILE).read_bytes(), type=Plan, strict=False)
    return None


def write_plan(folder: RunFolder, plan: Plan) -> None:
    content = msgspec.json.encode(json_safe(msgspec.to_builtins(plan)))
    try:
        write_atomically(folder.path / _FILE, content)
    except OSError as error:
        raise SetupError(f"{folder.path} cannot be written: {error.strerror}.") from None


def plans_in(search: RunFolder, *commands: Command) -> list[tuple[RunFolder, Plan]]:
    """Reads the plans of these commands, or of both. The latest of a command comes first."""
    pattern = rf"({'|'.join(commands or ('confirm', 'retrain'))})(-\d+)?"
    paths = (path for path in search.path.glob("*") if re.fullmatch(pattern, path.name))
    folders = map(RunFolder, sorted(paths, key=lambda p: (len(p.name), p.name), reverse=True))
    return [(folder, plan) for folder in folders if (plan := read_plan(folder))]


def next_folder(search: RunFolder, command: Command) -> RunFolder:
    """Names an unused folder that comes after the command's latest."""
    counts = (folder.path.name.partition("-")[2] or 1 for folder, _ in plans_in(search, command))
    first = max(map(int, counts), default=1)
    names = (f"{command}-{count}" if count > 1 else command for count in itertools.count(first))
    return RunFolder(next(p for name in names if not os.path.lexists(p := search.path / name)))


def first_unused_number(search: RunFolder, study_size: int) -> int:
    """Finds a `trial.number` that no repeat has had, far above those that the search will reach."""
    far = (study_size * _ROOM_TO_GROW // _FIRST_NUMBER + 1) * _FIRST_NUMBER
    return max([far, *(plan.next_number for _, plan in plans_in(search))])
