"""`gpusched clean`: whose files may go, and the question before they do."""

import fcntl
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import psutil

from gpusched._features.results import deleting
from gpusched._features.results.listing import read_run
from gpusched._model.errors import GpuschedError, SetupError
from gpusched._model.units import counted, show_size
from gpusched._record.folder import RunFolder
from gpusched._record.repeat_plan import plans_in
from gpusched._record.shared_folder import SharedSummary
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary, beyond_best
from gpusched._views import lines
from gpusched._views.confirmation import confirmation_of
from gpusched._views.console import say

_CLOCK_SKEW = 60.0  # between a trial's machine and a file server
_MOST_LISTED = 10


@dataclass
class _Plan:
    folder: RunFolder
    kept: list[str]  # why, in words
    spare: dict[int, list[deleting.Entry]] = field(default_factory=dict)  # by trial

    @property
    def entries(self) -> list[deleting.Entry]:
        return [entry for entries in self.spare.values() for entry in entries]


def clean_run(root: RunFolder, keep: int | None, is_agreed: bool) -> None:
    studies = [root, *root.later_studies()]
    runs = _ended_runs(studies)
    plans = [_plan(study, run, keep) for study, run in zip(studies, runs, strict=True)]
    for plan in plans:
        say(_described(plan), sys.stdout)
    if not any(plan.spare for plan in plans):
        return
    if not (is_agreed or _asks()):
        say(["Nothing is deleted. With --yes, it deletes without asking."], sys.stdout)
        return
    with ExitStack() as locks:
        for study in studies:
            _keep_runs_out(study, locks)
        if [study.summary().last_time for study in studies] != [run.last_time for run in runs]:
            raise SetupError("The run has gone on meanwhile, so nothing is deleted. Try again.")
        outcomes = [deleting.delete(plan.folder.path, plan.entries) for plan in plans]
    freed = deleting.size_of([entry for gone, _ in outcomes for entry in gone])
    say([f"Freed {_size(freed)}."], sys.stdout)
    if faults := [fault for _, faults in outcomes for fault in faults]:
        raise GpuschedError(f"{counted(len(faults), 'file')} could not be deleted, as {faults[0]}.")


def _asks() -> bool:
    print("Delete them? [y/N] ", end="", flush=True)
    answer = sys.stdin.buffer.readline(100) if sys.stdin else b""
    if not (answer.endswith(b"\n") and sys.stdin.isatty()):
        print()
    return answer.strip().lower() in (b"y", b"yes")


def _ended_runs(studies: Sequence[RunFolder]) -> list[RunSummary]:
    runs = []
    for study in studies:
        run, state = read_run(study)
        if state in ("running", "queued"):
            raise _still_going(study, f"it {lines.STATE_WORDS[state]}")
        if pid := _script_at_work(run):
            raise _still_going(study, f"its script is still running, as process {pid}")
        for repeats, _ in plans_in(study):
            if repeats.is_live():
                command = repeats.path.name.partition("-")[0]
                raise _still_going(study, f"`gpusched {command}` is at work on it")
        runs.append(run)
    return runs


def _still_going(folder: RunFolder, why: str) -> SetupError:
    return SetupError(f"The run in {folder.path} cannot be cleaned: {why}.")


def _script_at_work(run: RunSummary) -> int | None:
    """Finds the script's process, which holds no lock outside `optimize` but may load files."""
    here, calls = socket.gethostname(), run.calls if run.invocation else []
    latest = [*run.nodes.values()] if isinstance(run, SharedSummary) else calls[-1:]
    for start in (each.started for each in latest if each.started.host == here):
        with suppress(psutil.Error):
            process = psutil.Process(start.pid)
            if process.create_time() <= start.time + 1 and process.status() != psutil.STATUS_ZOMBIE:
                return start.pid
    return None


def _keep_runs_out(study: RunFolder, locks: ExitStack) -> None:
    """Takes the run's locks, so that no resume begins to use a checkpoint that is deleted."""
    for node in study.nodes().values():
        try:
            fcntl.flock(locks.enter_context(node.lock.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _still_going(study, "it is running") from None
        except OSError:  # no lock file, or a file system without locks
            continue


def _plan(folder: RunFolder, run: RunSummary, keep: int | None) -> _Plan:
    has_values = any(trial.is_candidate for trial in run.trials.values())
    if run.is_queue or (has_values and not (run.best or run.front())):  # as in a confirmation
        return _Plan(folder, ["everything, since none of its trials is better than another"])
    wanted = _wanted(folder, run, keep)
    best = {number for numbers in wanted.values() for number in numbers}
    latest = [trial for trial in run.trials.values() if trial.replaced_by is None]
    resumable = {t.number for t in latest if t.state not in ("COMPLETE", "PRUNED")}
    kept = {number for last in best | resumable for number in _line_of(last, run)}
    found = {n: list(_entries_of(n, folder)) for n in run.trials}
    linked = deleting.linked_from(folder.path, {n: found[n] for n in kept}, found) - kept
    plan, later = _Plan(folder, []), set()
    for number in sorted(found.keys() - kept - linked):
        if deleting.has_later_change(found[number], folder, _end_of(number, run)):
            later.add(number)
        elif found[number]:
            plan.spare[number] = found[number]
    reasons = wanted | {
        "failed or cut short, for a resume": resumable,
        "linked to from files that stay": linked,
        "with files that changed after the trial": later,
    }
    for reason, numbers in reasons.items():
        if held := sorted(n for n in numbers if any(found[m] for m in _line_of(n, run))):
            plan.kept.append(f"{_named(held)}: {reason}")
    return plan


def _wanted(folder: RunFolder, run: RunSummary, keep: int | None) -> dict[str, set[int]]:
    """Finds the trials whose files are results, each under the first reason that holds for it."""
    if keep is None:
        typed = str(run.invocation.flags.get("keep_checkpoints")) if run.invocation else ""
        keep = max(1, int(typed)) if typed.isdecimal() else 1
    done = [trial for trial in run.trials.values() if trial.state in ("COMPLETE", "PRUNED")]
    confirmed = confirmation_of(folder)
    first = [confirmed.first.trial] if confirmed and confirmed.first else []
    is_open = confirmed and confirmed.verdict.winner is None
    best = [trial.number for trial in [*run.front(), run.best] if trial]
    spare = set(beyond_best(done, keep, run.directions))
    reasons = {
        "the best of the search, and ranked first by confirm": [n for n in first if n in best],
        "ranked first by confirm": first,
        "the best of the search" if confirmed else "the best": best,
        "this run's own best": [run.own_best.number] if run.own_best else [],
        f"among the best {keep}" if best else "the furthest": [
            trial.number for trial in done if trial.number not in spare and (keep > 1 or not best)
        ],
        "compared by confirm, which has no clear winner": [
            row.candidate.trial for row in (confirmed.rows if confirmed and is_open else ())
        ],
        "in the lead when an earlier optimize call ended": _earlier_leaders(done, run),
    }
    left, wanted = set(run.trials), {}
    for reason, numbers in reasons.items():
        wanted[reason] = left.intersection(numbers)
        left -= wanted[reason]
    return wanted


def _earlier_leaders(done: list[TrialSummary], run: RunSummary) -> list[int]:
    """Finds the best trial at the end of each earlier call, which a resumed script may load."""
    leader: list[TrialSummary] = []
    numbers = []
    for call in sorted({trial.call for trial in done})[:-1]:
        rivals = [*leader, *(trial for trial in done if trial.call == call)]
        beaten = set(beyond_best(rivals, 1, run.directions))
        leader = [trial for trial in rivals if trial.number not in beaten]
        numbers.append(leader[0].number)
    return numbers


def _line_of(number: int, run: RunSummary) -> Iterator[int]:
    """Yields a trial and those that it replaces, which share one checkpoint."""
    current: int | None = number
    while current is not None and current in run.trials:
        yield current
        current = run.trials[current].replaces


def _end_of(number: int, run: RunSummary) -> float:
    """Gives the latest time at which the run can have written to a trial's checkpoint."""
    trial = run.trials[number]
    while trial.replaced_by is not None:
        trial = run.trials[trial.replaced_by]
    ended = trial.attempts[-1].ended if trial.attempts else None
    return (ended or run.last_time) + _CLOCK_SKEW


def _entries_of(number: int, folder: RunFolder) -> Iterator[deleting.Entry]:
    trial = folder.trial(number).relative_to(folder.path)
    yield from deleting.entries_below(folder.path, trial / "checkpoint")
    if not os.path.lexists(folder.path / "private" / "placed" / str(number)):  # resume needs it
        yield from deleting.entries_below(folder.path, trial / "private")


def _named(numbers: Sequence[int]) -> str:
    shown, rest = ", ".join(map(str, numbers[:_MOST_LISTED])), len(numbers) - _MOST_LISTED
    return f"trial{'s' * (len(numbers) > 1)} {shown}" + f" and {rest} more" * (rest > 0)


def _size(size: int) -> str:
    return counted(size, "byte") if size < 2**10 else show_size(size)


def _described(plan: _Plan) -> list[str]:
    where = lines.show_path(plan.folder.path)
    kept = [f"  Keeps {why}." for why in plan.kept]
    if not plan.spare:
        return [f"There is nothing to free in {where}.", *kept]
    entries = plan.entries
    files = counted(sum(not entry.is_folder for entry in entries), "file")
    has_private = any(entry.path.parts[2] == "private" for entry in entries)
    what = "checkpoints and --private versions" if has_private else "checkpoints"
    return [
        f"Cleaning {where} would free {_size(deleting.size_of(entries))} in {files}.",
        f"  Deletes the {what} of {_named(list(plan.spare))}.",
        *kept,
        "  Keeps the results, the logs and all other files.",
    ]
