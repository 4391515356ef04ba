"""The views that print a line for each event that is worth one."""

import atexit
import os
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from gpusched._model import events as ev
from gpusched._model.interpreter import in_notebook, is_interactive
from gpusched._model.units import counted
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._views import lines
from gpusched._views.closing import closing
from gpusched._views.console import say
from gpusched._views.feed import LiveSummary, View, is_discard
from gpusched._views.wording import reworded

_LINES_IN_SIGHT = 24  # a warning further up has left the screen, so the summary repeats it


def lines_for(event: ev.Event, run: RunSummary, folder: RunFolder) -> list[str]:
    """Gives the lines to print for an event, which `run` must have applied already."""
    match event:
        case ev.RunStarted():
            return lines.opening(event, run, folder)
        case ev.Notice(printed=False):
            return ["Warning: " * event.warning + reworded(event.text)]
        case ev.Waiting():
            return lines.waits(event.reasons)
        case ev.GpuWithdrawn():
            return [f"Warning: {reworded(run.withdrawal(event))}"]
        case ev.GpuAdded():
            return [f"{event.gpu.label} is added to the run."]
        case ev.JobAdded():
            return [f"Job {event.job} is added: {lines.show_value(event.command)}"]
        case ev.Steered():
            return [lines.steering_line(event)]
        case ev.AttemptEnded(final=False) if event.outcome.cause == "resized":
            return [f"Trial {event.number} moves {event.outcome.message}"]
        case ev.AttemptEnded(final=False, held=False) if not is_discard(event):
            outcome, log = event.outcome, lines.show_path(folder.error(event.number))
            return [f"Trial {event.number} runs again [{outcome.cause}]: {outcome.message} ({log})"]
        case ev.TrialFinished():
            return [lines.trial_line(run.trials[event.number], run, folder)]
        case ev.RunEnded():
            return closing(run, folder)
    return []


class PlainLines(View):
    """Prints a run that another process writes."""

    def __init__(
        self, folder: RunFolder, quiet: bool = False, stream: TextIO | None = None
    ) -> None:
        self._folder, self._quiet, self._stream = folder, quiet, stream

    def take(self, event: ev.Event, summary: LiveSummary) -> None:
        if not self._quiet or _is_shown_when_quiet(event):
            say(self.lines_for(event, summary.run), self._stream)

    def lines_for(self, event: ev.Event, run: RunSummary) -> list[str]:
        return lines_for(event, run, self._folder)


def _is_shown_when_quiet(event: ev.Event) -> bool:
    match event:
        case ev.Notice():
            return event.warning
        case ev.TrialFinished():
            return event.state == "FAIL" and event.cause != "interrupted"
    return isinstance(event, ev.RunEnded | ev.GpuWithdrawn | ev.Waiting)


def continues_loop(start: ev.RunStarted, before: ev.RunStarted | None, run: RunSummary) -> bool:
    """Whether a call follows one that has finished, with the same budget and devices."""
    if before is None or start.resumed or start.call != before.call + 1:
        return False
    call = run.call_numbered(before.call)
    has_finished = call and call.ended and call.ended.reason == "finished"
    return bool(has_finished) and _settings(start) == _settings(before)


def _settings(start: ev.RunStarted) -> tuple[object, ...]:
    gpus = [gpu.uuid for gpu in start.gpus]
    is_timed = start.timeout is not None  # a loop may pass each call the time that is left
    return start.n_trials, is_timed, start.slots, gpus, start.sampler, start.pruner


def loop_advice(start: ev.RunStarted, run: RunSummary) -> list[str]:
    """Advises a loop whose calls have too few trials to fill the slots."""
    if start.n_trials is None or not 0 < start.n_trials < start.slots or run.is_queue:
        return []
    if any(call.is_serial for call in run.calls):
        return []  # these trials cannot run side by side anyway
    return [
        f"Each optimize call of this loop has {counted(start.n_trials, 'trial')}, though "
        f"{start.slots} could run at once. Call it once for all the trials, and put the loop's "
        "other work in callbacks=[...]."
    ]


@dataclass
class Printed:
    """What this process has printed of one run, over all its `optimize` calls."""

    last_start: ev.RunStarted | None = None
    since: int = 0  # the first call that the next summary covers
    in_loop: bool = False
    said_once: set[str] = field(default_factory=set)  # openings, notices and summaries' lines
    latest: deque[str] = field(default_factory=lambda: deque(maxlen=_LINES_IN_SIGHT))
    unsummarized: tuple["OwnLines", RunSummary] | None = None  # the calls of a loop


_printed: dict[tuple[int, Path], Printed] = {}  # by process too, since a fork copies this


def printed_of(folder: RunFolder) -> Printed:
    return _printed.setdefault((os.getpid(), folder.path), Printed())


@atexit.register
def _close_loops() -> None:
    """Prints the summary of each loop of calls. Until the exit, a further call could come."""
    for (pid, _), printed in list(_printed.items()):
        if pid == os.getpid() and printed.unsummarized:
            with suppress(OSError, ValueError):  # the program may have closed the stream
                view, run = printed.unsummarized
                view.summarize(run)


class OwnLines(PlainLines):
    """Prints this process's own run. A loop of `optimize` calls reads like one call."""

    def __init__(
        self, folder: RunFolder, quiet: bool = False, stream: TextIO | None = None
    ) -> None:
        super().__init__(folder, quiet, stream)
        self._printed = printed_of(folder)

    def take(self, event: ev.Event, summary: LiveSummary) -> None:
        run, printed = summary.run, self._printed
        if isinstance(event, ev.RunStarted):
            self._begin(event, run)
        elif isinstance(event, ev.RunEnded):
            self._end(event, run)
        elif isinstance(event, ev.Notice) and event.printed:
            printed.latest += [f"Warning: {reworded(event.text)}"] * event.warning
        elif not self._quiet or _is_shown_when_quiet(event):
            is_remark = isinstance(event, ev.Notice) and not event.stopping
            (self._say_once if is_remark else self._say)(self.lines_for(event, run))

    def _begin(self, start: ev.RunStarted, run: RunSummary) -> None:
        printed, before = self._printed, self._printed.last_start
        is_typed = is_interactive() or in_notebook()  # the program's end may be days away
        printed.in_loop = not is_typed and continues_loop(start, before, run)
        printed.last_start = start
        if printed.in_loop:
            self._say_once(loop_advice(start, run))
            return
        if not printed.unsummarized:
            printed.since = 0 if start.resumed else start.call
        if not self._quiet:
            first, *rest = lines.opening(start, run, self._folder)
            self._say([first])
            self._say_once(rest)

    def _end(self, end: ev.RunEnded, run: RunSummary) -> None:
        if self._quiet and end.folder_now == "":  # the run folder has been deleted
            self._say([lines.trial_line(t, run, self._folder) for t in run.trials.values()])
        if self._printed.in_loop and end.reason == "finished" and not end.message:
            self._printed.unsummarized = self, run
        else:
            self.summarize(run)

    def summarize(self, run: RunSummary) -> None:
        printed = self._printed
        printed.unsummarized = None
        in_sight = {line.removeprefix("Warning: ") for line in printed.latest}
        in_sight |= {line.strip() for line in printed.latest}
        shown = closing(
            run, self._folder, printed.since, in_sight=in_sight, with_advice=not self._quiet
        )
        self._say(shown)

    def _say_once(self, shown: list[str]) -> None:
        self._say([line for line in shown if line not in self._printed.said_once])
        self._printed.said_once.update(shown)

    def _say(self, shown: list[str]) -> None:
        say(shown, self._stream)
        self._printed.latest += shown
