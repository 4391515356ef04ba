"""Whether a resumed script has anything left to do."""

from collections.abc import Sequence

from gpusched._model.settings import Settings
from gpusched._record.summary import CallSummary, RunSummary

_WAYS_ON = "`gpusched resume --trials +N` adds trials, and +0 runs the script without any."


def why_nothing_is_left(
    runs: Sequence[RunSummary], has_ended: bool | None, asked: Settings
) -> str | None:
    """None if the script must run. `runs` are its studies; `asked` has this command's budget."""
    if has_ended is False:
        return None
    for run in runs:
        for call in run.calls:
            if run.to_run_again(call.started.call, asked.rerun_failed):
                return None
        if not run.calls or not _is_spent(run.calls[-1], run, asked):
            return None
    if has_ended:
        return f"Nothing is left to run: the script had reached its end. {_WAYS_ON}"
    return (
        "No trial is left to run. An earlier release made this run, and did not record whether "
        f"the script reached its end, so it is not run again. {_WAYS_ON}"
    )


def _is_spent(call: CallSummary, run: RunSummary, asked: Settings) -> bool:
    if not (call.ended and call.ended.reason == "finished"):
        return False
    limits = [
        (asked.n_trials, call.new_trials),
        (asked.total_trials, sum(trial.replaced_by is None for trial in run.trials.values())),
        (asked.timeout, call.elapsed),
    ]
    return all(limit is None or limit <= used for limit, used in limits)
