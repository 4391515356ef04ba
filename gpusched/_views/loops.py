"""Recognises a program that calls `optimize` in a loop."""

from gpusched._model.events import RunStarted
from gpusched._model.units import counted
from gpusched._record.summary import RunSummary


def repeats(start: RunStarted, before: RunStarted | None, run: RunSummary) -> bool:
    """Whether a call follows one that has finished, with the same budget and devices."""
    if before is None or start.resumed or start.call != before.call + 1:
        return False
    call = run.call_numbered(before.call)
    has_finished = call and call.ended and call.ended.reason == "finished"
    return bool(has_finished) and _settings(start) == _settings(before)


def _settings(start: RunStarted) -> tuple[object, ...]:
    gpus = [gpu.uuid for gpu in start.gpus]
    is_timed = start.timeout is not None  # a loop may pass each call the time that is left
    return start.n_trials, is_timed, start.slots, gpus, start.sampler, start.pruner


def loop_advice(start: RunStarted, run: RunSummary) -> list[str]:
    """For a loop whose calls have too few trials to fill the slots."""
    if start.n_trials is None or not 0 < start.n_trials < start.slots or run.is_queue:
        return []
    if any(call.is_serial for call in run.calls):
        return []  # these trials cannot run side by side anyway
    return [
        f"Each optimize call of this loop has {counted(start.n_trials, 'trial')}, though "
        f"{start.slots} could run at once. Call it once for all the trials, and put the loop's "
        "other work in callbacks=[...]."
    ]
