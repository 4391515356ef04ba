"""Gives the script's own process the values that its trials have left, also on resume."""

import ast
import json
import pickle
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna

from gpusched._features.state import environment, gaps, gpu_values
from gpusched._features.state.deltas import CannotCarry
from gpusched._features.state.extension import Variables
from gpusched._features.state.log import Accepted, ChangeLog, Delta
from gpusched._features.state.replay import Replay
from gpusched._features.state.source.accesses import Use
from gpusched._model.errors import SetupError
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import UNFINISHED_CAUSES
from gpusched._worker.objects import kinds
from gpusched._worker.objects.snapshot import Snapshot, contents_of
from gpusched._worker.objects.sources import users_files

STORED = "variables"  # the folder of the logs; in RunStarted, it says that the run has them

# What this process has made of each log's variables, so that a notebook does not get it twice.
_made: dict[tuple[Path, str], int] = {}


def logs_of(folder: RunFolder, calls: range) -> list[Path]:
    """One for each time that a call was started, the oldest first."""
    found = folder.events.with_name(STORED).glob("*-*/log.jsonl")
    numbered = sorted(([*map(int, log.parent.name.split("-"))], log.parent) for log in found)
    return [path for (call, _), path in numbered if call in calls]


def new_log(folder: RunFolder, call: int) -> ChangeLog:
    home = folder.events.with_name(STORED)
    return ChangeLog(home / f"{call}-{len([*home.glob(f'{call}-*')])}")


def _read(path: Path, run: RunSummary) -> ChangeLog:
    """Without a trial whose result a kill kept out of the event log: that one runs again."""

    def counts(entry: Accepted) -> bool:
        trial = run.trials.get(entry.number)
        if trial is None or not (trial.outcome or trial.finished):
            return False
        cause = trial.outcome.cause if trial.outcome else trial.cause
        return cause not in UNFINISHED_CAUSES and entry.attempt in (None, len(trial.attempts) - 1)

    log = ChangeLog(path)
    log.read()
    log.keep_only([*filter(counts, log.entries)])
    return log


def restore(
    objective: object,
    study: optuna.Study,
    callbacks: Sequence[object],
    folder: RunFolder,
    call: int,
    is_done: bool,
) -> None:
    """Brings back what the earlier starts of a call did. Raises SetupError if it cannot."""
    run = folder.summary()
    first = call if run.invocation else 0  # a notebook does not repeat its earlier calls
    try:
        _refuse_unstored(objective, study, folder, run, call)
        for path in logs_of(folder, range(first, call + 1)):
            snapshot, log = Snapshot.of(objective, study), _read(path, run)
            for index, callback in enumerate(callbacks):
                snapshot.add_root(f"callback {index}", callback)
            if reason := next(filter(None, (entry.unstored for entry in log.entries)), None):
                raise SetupError(f"Resume cannot bring a variable back. {reason}")
            kept = {d.label for d in _deltas(log) if _is_still_there(snapshot, log, d)}
            with gpu_values.loading_stand_ins(not is_done):
                replay = Replay(snapshot, log, run.moves)
                replay.catch_up(lambda _, delta: delta.label not in kept)  # noqa: B023
            _remember(snapshot, log)
            if is_done:
                close_gaps(snapshot, folder, run)
    except CannotCarry as obstacle:
        raise SetupError(f"Resume cannot bring a variable back. {obstacle}") from None


def _refuse_unstored(
    objective: object, study: optuna.Study, folder: RunFolder, run: RunSummary, call: int
) -> None:
    """Earlier releases stored no values, and at most the names of the variables."""
    earlier = run.call_numbered(call)
    has_trials = any(t.call == call and t.state != "RUNNING" for t in run.trials.values())
    if earlier is None or STORED in earlier.started.program_state or not has_trials:
        return
    variables, labels = Variables(objective, Snapshot.of(objective, study)), list[str]()
    with suppress(OSError):
        for line in folder.events.with_name("changed-variables.jsonl").read_bytes().splitlines():
            with suppress(ValueError):
                labels += json.loads(line)[1] if json.loads(line)[0] == call else []
    for root, steps in (a.path for a in variables.accesses.writes if a.use is not Use.UPDATE):
        labels.append(
            variables.snapshot.label_of(
                variables.snapshot.objects[root], steps[0] if steps else None
            )
        )
    if labels:
        names = ", ".join(f"`{label}`" for label in [*dict.fromkeys(labels)][:10])
        raise SetupError(
            f"This run did not store its variables, so resume cannot bring back {names}, and the "
            "script would go on without them. `gpusched resume --discard-state` runs the remaining "
            "trials all the same; first copy any file that the script saves after its search."
        )


def _deltas(log: ChangeLog) -> Iterator[Delta]:
    return (delta for entry in log.entries for delta in log.live(entry))


def _value_of(snapshot: Snapshot, delta: Delta) -> Any:
    """The object that the delta has changed or assigned, as it is now."""
    with suppress(LookupError, EOFError, ImportError):
        address, step = pickle.loads(delta.place)
        owner = snapshot.find(address)
        if step is None or isinstance(owner, dict | list):
            return owner
        return kinds.part_at(contents_of(owner, kinds.kind_of(owner)), step)
    return kinds.MISSING


def _remember(snapshot: Snapshot, log: ChangeLog) -> None:
    for label, delta in {delta.label: delta for delta in _deltas(log)}.items():
        _made[log.folder, label] = id(_value_of(snapshot, delta))


def _is_still_there(snapshot: Snapshot, log: ChangeLog, delta: Delta) -> bool:
    """Whether this process has the changed value already, and has not made the variable anew."""
    if (log.folder, delta.label) not in _made:
        return False
    value = _value_of(snapshot, delta)
    is_empty = isinstance(value, list | dict | set) and not value
    return _made[log.folder, delta.label] == id(value) and not is_empty


def finish(replay: Replay, folder: RunFolder, run: RunSummary) -> None:
    """Makes all changes that are left, and puts values on their GPUs. Raises CannotCarry."""
    snapshot = replay.snapshot
    replay.catch_up(lambda entry, delta: True)
    for stand_in in gpu_values.stand_ins():
        snapshot.replace(stand_in, stand_in.load())
    gpu_values.move_to_gpu(gpu_values.tensors_from_gpus())
    close_gaps(snapshot, folder, run)
    for path in logs_of(folder, range(len(run.calls))):
        is_here = path == replay.log.folder or any(known == path for known, _ in _made)
        _remember(snapshot, _read(path, run)) if is_here and not run.invocation else None


def close_gaps(snapshot: Snapshot, folder: RunFolder, run: RunSummary) -> None:
    """Guards each list to which trials add one item, if a trial has failed before it could."""
    failed = {n for n, t in run.trials.items() if t.cause and not (t.outcome and t.outcome.caught)}
    adders: dict[str, dict[int, Delta]] = defaultdict(dict)
    for path in logs_of(folder, range(len(run.calls))) if failed else ():
        for entry in (log := _read(path, run)).entries:
            for delta in filter(lambda each: each.appended, log.live(entry)):
                adders[delta.label][entry.number] = delta
    is_script = hasattr(sys.modules["__main__"], "__file__")  # A notebook's next cell is unknown.
    for label, deltas in adders.items():
        missing, last = failed - deltas.keys(), deltas[max(deltas)]
        if not missing or any(each.appended != 1 for each in deltas.values()):
            continue
        name = label.rpartition(".")[2]
        lookups = (node for file in users_files() for node in gaps.lookups_by_number(file))
        is_used = not is_script or any(name in ast.unparse(node.value) for node in lookups)
        if not (is_used and isinstance(items := _value_of(snapshot, last), list)):
            continue
        if not snapshot.replace(items, gaps.ListWithGaps(items, missing)) and is_script:
            reason = (
                f"trial {min(missing)} failed and added nothing to this list, so a trial's number "
                "no longer finds its item"
            )
            raise CannotCarry(label, last.site, reason)


def is_used_by_script(label: str, variables: Variables) -> bool:
    """Whether the user's code reads the name anywhere but in the functions that trials run."""
    name, sources = label.partition("[")[0].rpartition(".")[2], variables.sources
    if label.startswith(environment.LABEL):
        name = ast.literal_eval(label.removeprefix(environment.LABEL))[0]
    for file in users_files():
        codes = [f.__code__ for f in variables.functions if f.__code__.co_filename == file]
        functions = filter(None, map(sources.function_of, codes))
        inside = {line for f in functions for line in range(f.lineno, (f.end_lineno or 0) + 1)}
        for node in ast.walk(sources.tree_of(file)):
            match node:
                case ast.Name(used, ast.Load()) | ast.Attribute(_, used, ast.Load()):
                    is_use = used == name
                case ast.Constant(str(used)):
                    is_use = used == name and label.startswith(environment.LABEL)
                case _:
                    continue
            if is_use and node.lineno not in inside:
                return True
    return False
