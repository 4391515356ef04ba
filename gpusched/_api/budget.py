"""The budget of a resumed `optimize` call."""

from collections.abc import Mapping
from typing import Any

from gpusched._model.settings import BUDGET
from gpusched._model.units import counted, show_duration
from gpusched._record.summary import CallSummary


def recorded_budget(call: CallSummary) -> dict[str, Any]:
    budget = {name: getattr(call.started, name) for name in BUDGET}
    if call.steering and call.steering.n_trials is not None:
        budget |= {"n_trials": call.steering.n_trials, "total_trials": None}
    return budget


def raised(
    budget: Mapping[str, Any], more: Mapping[str, Any], call: CallSummary, study_size: int
) -> dict[str, Any]:
    """Adds each `+N` to its limit, or to what has been used if that is more."""
    new = dict(budget)
    if (trials := more.get("total_trials", more.get("n_trials"))) is not None:
        if budget["total_trials"] is not None:
            new["total_trials"] = max(budget["total_trials"], study_size) + trials
        else:
            new["n_trials"] = max(budget["n_trials"] or 0, call.new_trials) + trials
    if "timeout" in more:
        new["timeout"] = max(budget["timeout"] or 0, call.elapsed) + more["timeout"]
    return new


def why_none_started(call: CallSummary, study_size: int, has_command: bool) -> str:
    """Explains a spent budget, or returns nothing. `has_command` says that `resume` is usable."""
    start, spent = call.started, []
    if call.stopped:
        return "No trial started: study.stop() has ended this search, whatever its budget."
    if start.n_trials is not None and call.new_trials >= start.n_trials:
        spent.append((counted(start.n_trials, "trial"), "--trials +N", "n_trials"))
    if start.total_trials is not None and study_size >= start.total_trials:
        total = f"{counted(start.total_trials, 'trial')} in the study"
        spent.append((total, "--total-trials +N", "total_trials"))
    if start.timeout is not None and call.elapsed >= start.timeout:
        spent.append((show_duration(start.timeout), "--timeout +1h", "timeout"))
    if not spent:
        return ""
    limits, flags, keywords = zip(*spent, strict=True)
    way = f"gpusched resume {' '.join(flags)}" if has_command else f"raise {' and '.join(keywords)}"
    return (
        f"No trial started: the budget of {' and '.join(limits)} is already spent. For more: {way}"
    )
