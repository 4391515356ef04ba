"""Finds the folders of existing runs, and trials in them, by what the user typed."""

import os
from pathlib import Path

from gpusched._model.errors import SetupError
from gpusched._model.units import parse_count
from gpusched._record.folder import NODES, RUNS, RunFolder
from gpusched._record.stored_secrets import recall_secrets
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary


def whole(folder: RunFolder) -> RunFolder:
    """Returns a folder that reads the logs of all its nodes as one run."""
    if not folder.is_shared:
        return RunFolder(folder.path)
    from gpusched._record.shared_folder import SharedFolder

    return SharedFolder(folder.path)


def recent_folders() -> list[RunFolder]:
    """The runs below the working folder, the one last written to first."""
    runs, patterns = Path.cwd() / RUNS, ["events.jsonl", NODES, f"{NODES}/*/events.jsonl"]
    signs = [sign for pattern in patterns for sign in runs.glob(f"*/{pattern}")]
    signs.sort(key=os.path.getmtime, reverse=True)
    names = dict.fromkeys(sign.relative_to(runs).parts[0] for sign in signs)
    return [whole(RunFolder(runs / name)) for name in names]


def find_folder(path: str | os.PathLike[str] | None) -> RunFolder:
    """An existing run: the one named, or the latest."""
    if path is None:
        if recent := recent_folders():
            recall_secrets(recent[0].path)
            return recent[0]
        raise SetupError(f"There is no run in {Path.cwd() / RUNS}. Name the run's folder.")
    folder = RunFolder(Path(path).expanduser().absolute())
    if not os.path.lexists(folder.path) and (Path(RUNS) / path).is_dir():  # as `list` names it
        folder = RunFolder(Path.cwd() / RUNS / path)
    if folder.path.parent.name == NODES and not folder.is_shared:
        around = RunFolder(folder.path.parent.parent, folder.path.name)
        folder = around if around.lock_host() else folder
    if not os.path.isfile(folder.events) and not folder.is_shared:
        fault = "has no events.jsonl" if os.path.exists(folder.path) else "does not exist"
        raise SetupError(f"{folder.path} is no run folder: it {fault}.")
    recall_secrets(folder.path)
    return whole(folder)


def winners(run: RunSummary, folder: RunFolder) -> list[TrialSummary]:
    """The study's best trial, or its Pareto front. Raises SetupError if there is none."""
    if run.is_queue:
        raise SetupError(f"{folder.path} is a queue, whose jobs have no best one.")
    if run.is_confirmation:
        raise SetupError(f"{folder.path} holds repeats. Name their search: {folder.path.parent}")
    if found := [run.best] if run.best else run.front():
        return found
    is_complete = any(trial.state == "COMPLETE" for trial in run.trials.values())
    why = "no complete trial meets the constraints" if is_complete else "no trial is complete"
    if any(trial.is_candidate for trial in run.trials.values()):
        why = "it has no metric"
    raise SetupError(f"{folder.path} has no best trial: {why}.")


def only_winner(run: RunSummary, folder: RunFolder, advice: str) -> TrialSummary:
    """Returns the best trial. For a Pareto front, it raises with `advice` and the numbers."""
    first, *others = front = winners(run, folder)
    if others:
        numbers = ", ".join(str(trial.number) for trial in front[:20]) + ", ..." * (len(front) > 20)
        raise SetupError(f"With several objectives, no one trial is best. {advice} {numbers}.")
    return first


def trial_number(typed: str, folder: RunFolder) -> int:
    """Returns the number of the trial that the user has named by number, or as `best`."""
    if typed.strip().lower() != "best":
        try:
            return parse_count(typed, least=0, most=10**12)
        except ValueError:
            raise SetupError(f"{typed!r} is neither a trial's number nor the word best.") from None
    run = folder.summary()
    first = only_winner(run, folder, "Name one of the front:")
    if not run.has_run(first):
        own = f" This run's own best is trial {run.own_best.number}." if run.own_best else ""
        raise SetupError(f"The study's best, trial {first.number}, is from outside this run.{own}")
    return first.number
