"""Whether a resumed script has anything left to do."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpusched._record.summary import CallSummary, RunSummary

_WAYS_ON = "`gpusched resume --trials +N` adds trials, and +0 runs the script without any."


def why_nothing_is_left(
    runs: Sequence[RunSummary],
    has_ended: bool | None,
    budget: Mapping[str, Any],
    rerun_failed: bool,
) -> str | None:
    """None if the script must run. `runs` are its studies; `budget` has the limits given anew."""
    if has_ended is False:
        return None
    for run in runs:
        for call in run.calls:
            if run.to_run_again(call.started.call, rerun_failed):
                return None
        if not run.calls or not _is_spent(run.calls[-1], run, budget):
            return None
    if has_ended:
        return f"Nothing is left to run: the script had reached its end. {_WAYS_ON}"
    return (
        "No trial is left to run. An earlier release made this run, and did not record whether "
        f"the script reached its end, so it is not run again. {_WAYS_ON}"
    )


def _is_spent(call: CallSummary, run: RunSummary, budget: Mapping[str, Any]) -> bool:
    used = {
        "n_trials": call.new_trials,
        "total_trials": sum(trial.replaced_by is None for trial in run.trials.values()),
        "timeout": call.elapsed,
    }
    is_finished = call.ended is not None and call.ended.reason == "finished"
    return is_finished and all(limit is None or limit <= used[k] for k, limit in budget.items())
