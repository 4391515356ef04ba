"""Begins the resume of a script, unless it has nothing left to do."""

from collections.abc import Mapping
from typing import Any

from gpusched._model import features
from gpusched._record import script_state
from gpusched._record.folder import RunFolder
from gpusched._record.summary import CallSummary, RunSummary
from gpusched._script.command_session import CommandSession, ProgramOver
from gpusched._views.console import say

_WAYS_ON = "`gpusched resume --trials +N` adds trials, and +0 runs the script without any."


def begin_resume(session: CommandSession, root: RunFolder) -> None:
    """Guards the user's files. Raises ProgramOver if the script need not run."""

    def end_after_last_call(search: Any) -> None:
        from gpusched._api.library import run_search

        if not session.catching_up:
            session.on_call = lambda search: False
            run_search(search)
            session.record_script_end()
            raise ProgramOver(0)

    if reason := _why_nothing_is_left(session, root):
        first = session.recorded_runs[0].invocation
        kept = first and first.flags.get("keep_checkpoints")
        has_work = any(features.call_all("plugin", "has_work_left", root))
        if session.flags.get("keep_checkpoints") == kept and not has_work:
            say([reason])
            raise ProgramOver(0)
        session.on_call = end_after_last_call  # only an `optimize` call thins out and uploads
    script_state.write(root, has_ended=False)  # if it is killed now, the next resume must mend that
    session.back_up_files(root, session.recorded_runs)


def _why_nothing_is_left(session: CommandSession, root: RunFolder) -> str | None:
    has_ended, reruns = script_state.has_ended(root), session.settings.rerun_failed
    if has_ended is False or session.more or root.is_shared:  # other nodes may have left trials
        return None
    budget = {name: getattr(session.settings, name) for name in session.changed_budget}
    for run in session.recorded_runs:
        if any(run.to_run_again(call.started.call, reruns) for call in run.calls):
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
