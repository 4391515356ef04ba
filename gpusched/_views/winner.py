"""Names a run's best trials, so that every view tells of a confirmation as `best` does."""

from gpusched._record.summary import RunSummary
from gpusched._views import lines
from gpusched._views.confirmation import Confirmation

_MOST_OF_FRONT = 5


def best_lines(run: RunSummary, confirmed: Confirmation | None) -> list[str]:
    """The trial that `confirm` ranked first, if there is one, and the search's best."""
    if not (confirmed and confirmed.first) or run.is_confirmation:
        return lines.bests(run)
    winner = confirmed.first
    return [
        f"Confirmed best: trial {winner.trial}{lines.bracketed(winner.params)}",
        f"  {confirmed.headline}",
        *lines.bests(run, "Best in the search"),
    ]


def leading_trials(run: RunSummary, confirmed: Confirmation | None) -> list[str]:
    """`best_lines`, or a sample of the Pareto front."""
    shown = best_lines(run, confirmed)
    if front := run.front():
        shown.append(lines.front_heading(run, front, len(front) > _MOST_OF_FRONT))
        shown += [f"  {lines.result(trial, run)}" for trial in lines.spread(front, _MOST_OF_FRONT)]
    return shown
