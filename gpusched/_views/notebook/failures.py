"""A notebook's failed trials: each kind with its line, and a traceback to unfold."""

from dataclasses import dataclass

from gpusched._model.text import shorten
from gpusched._record.error_log import details_by_attempt
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views import lines
from gpusched._views.feed import LiveSummary
from gpusched._views.wording import reworded, with_cell_names

_MOST_KINDS, _MOST_NUMBERS = 8, 3
_LONGEST_TRACEBACK = 6000


@dataclass(frozen=True)
class Failure:
    headline: str
    details: tuple[str, ...] = ()  # the line that raised, advice, and the group's other messages
    caption: str = ""  # of the traceback
    traceback: str = ""
    id: str = ""  # stays the same when the display is updated


class Failures:
    """Keeps the entries, so that the error logs are read only when a trial has failed."""

    def __init__(self, folder: RunFolder, display_id: str) -> None:
        self._folder, self._id = folder, display_id
        self._made_for: object = None
        self._shown: list[Failure] = []

    def of(self, summary: LiveSummary, since: int) -> list[Failure]:
        """The failures of the calls from number `since` on."""
        run = summary.run
        has_ended = run.calls[-1].ended is not None
        state = has_ended, summary.totals["FAIL"], [trial.number for trial in summary.failures]
        if state != self._made_for:
            groups, self._made_for = lines.failure_groups(run, since), state
            if not has_ended:  # in order of size, they would move while they are being read
                groups.sort(key=lambda group: group[0].number)
            self._shown = [self._failure(run, group, has_ended) for group in groups[:_MOST_KINDS]]
            if rest := sum(map(len, groups[_MOST_KINDS:])):
                self._shown.append(Failure(f"{rest} more failed in other ways; see the report."))
        return self._shown

    def _failure(self, run: RunSummary, group: list[TrialSummary], has_ended: bool) -> Failure:
        first, log = group[0], self._folder.error(group[0].number)
        numbers = ", ".join(f"#{trial.number}" for trial in group[:_MOST_NUMBERS])
        if (rest := len(group) - _MOST_NUMBERS) > 0:  # a growing count would clear a selection
            numbers += f" and {rest} more" if has_ended else " and more"
        verb = "Pruned" if first.state == "PRUNED" else "Failed"
        try:
            traceback = details_by_attempt(log).get(len(first.attempts) - 1, "")
        except OSError as error:
            traceback = f"It cannot be read: {error.strerror}."
        traceback = shorten(with_cell_names(traceback), _LONGEST_TRACEBACK)
        advice = reworded(first.outcome.advice) if first.outcome else ""
        return Failure(
            f"{verb} {numbers} [{first.cause}] {with_cell_names(first.message)}",
            tuple(
                filter(None, [lines.site_line(run, first), advice, *lines.other_messages(group)])
            ),
            f"Traceback of trial {first.number}" if traceback else f"Log of trial {first.number}",
            f"{traceback}\n\nMore: {lines.show_path(log)}".lstrip(),
            f"{self._id}-{first.number}",
        )
