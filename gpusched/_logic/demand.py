"""How many new trials a run has yet to start."""

from gpusched._logic.summary import CallSummary


def trials_to_come(call: CallSummary, n_trials: int | None) -> int | None:
    """At most, and with replacements left out. None if only the study can tell."""
    limits = [] if n_trials is None else [n_trials]
    if call.started.limited_by and n_trials == call.started.n_trials:  # a small grid or total
        limits.append(call.started.at_once)
    return max(0, min(limits) - call.new_trials) if limits else None
