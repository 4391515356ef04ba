"""Feeds a run's event log to views. No fault of a view reaches the run, or another view."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeGuard

from gpusched._model import events as ev
from gpusched._model.errors import one_line
from gpusched._record.eventlog import EventReader
from gpusched._record.folder import RunFolder
from gpusched._record.ranking import best_first
from gpusched._record.recorder import Recorder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views.console import say

_FAILURES_KEPT = 5
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Progress:
    done: int
    budget: int | None
    share: float | None  # of the trial or time budget, whichever is further spent
    elapsed: float
    left: float | None  # an estimate, in seconds


@dataclass
class LiveSummary:
    """A run's summary with the running counts that live views need, so that a frame is cheap."""

    run: RunSummary = field(default_factory=RunSummary)
    counts: Counter[str] = field(default_factory=Counter)  # this call's finished trials, by state
    totals: Counter[str] = field(default_factory=Counter)  # the same over all calls
    failures: deque[TrialSummary] = field(default_factory=lambda: deque(maxlen=_FAILURES_KEPT))
    improvements: list[list[TrialSummary]] = field(default_factory=list)  # per objective
    improved_at: dict[int, int] = field(default_factory=dict)  # `finished` at each improvement
    finished: int = 0
    stopping: bool = False
    _timed: int = 0
    _seconds: float = 0.0
    _highest: int = -1
    _replacements: int = 0

    def apply(self, event: ev.Event) -> None:
        run, calls = self.run, len(self.run.calls)
        run.apply(event)
        if type(event) is ev.RunStarted:
            self.stopping = False
        elif type(event) is ev.Notice and not event.node:
            self.stopping |= event.stopping
        if len(run.calls) > calls:
            self.counts = Counter()
            self._timed, self._seconds = 0, 0.0  # another call may train for longer
            self.failures.clear()
            self.improvements = self.improvements or [[] for _ in run.directions]
        elif type(event) is ev.TrialFinished and calls:
            self._finish(run.trials[event.number])
        elif type(event) is ev.TrialStarted:
            self._highest = max(self._highest, event.number)
            if event.replaces is not None:
                self._replacements += 1
                if (old := run.trials.get(event.replaces)) and _counts_in_budget(old):
                    self.counts -= Counter([old.state])  # it failed, and is run again
                    self.totals -= Counter([old.state])

    def _finish(self, trial: TrialSummary) -> None:
        if not _counts_in_budget(trial):
            return
        self.counts[trial.state] += 1
        self.totals[trial.state] += 1
        self.finished += 1
        if trial.cause:
            self.failures.append(trial)
        if trial.attempts and (ended := trial.attempts[-1].ended):
            self._timed += 1
            self._seconds += ended - trial.resize_chain[0].started
        for index, improvements in enumerate(self.improvements if self.run.is_ranked else ()):
            rivals = [*improvements[-1:], trial]
            if best_first(rivals, self.run.directions[index], index)[:1] == [trial]:
                improvements.append(trial)
                self.improved_at[trial.number] = self.finished

    def progress(self, now: float) -> Progress:
        call = self.run.calls[-1]
        start, done = call.started, self.counts.total()
        elapsed = call.elapsed + (0.0 if call.ended else max(0.0, now - self.run.last_time))
        budget = call.steering.n_trials if call.steering else start.n_trials
        if budget is not None:
            budget = max(budget, call.new_trials)
        elif start.total_trials is not None:  # gaps in the trials' numbers are other runs' trials
            others = max(0, self._highest + 1 - self._replacements - call.new_trials)
            budget, done = start.total_trials, min(start.total_trials, done + others)
        shares = [done / budget] if budget else []
        lefts = [] if budget is None else [self._time_for(budget - done, now)]
        if start.timeout:
            shares.append(elapsed / start.timeout)
            lefts.append(max(start.timeout - elapsed, self._time_for(0, now) or 0.0))
        if self.stopping or call.draining:
            lefts = [self._time_for(0, now)]
        elif call.paused:
            lefts = []
        left = min((t for t in lefts if t is not None and not call.ended), default=None)
        return Progress(done, budget, min(1.0, max(shares)) if shares else None, elapsed, left)

    def _time_for(self, unfinished: int, now: float) -> float | None:
        """Estimates the seconds that so many unfinished trials will take.

        It assumes the mean time of the trials so far, and as many at once as now.
        """
        if not self._timed:
            return None
        mean = self._seconds / self._timed
        ages = [now - trial.resize_chain[0].started for trial in self.run.active.values()]
        rests = [max(0.0, mean - age) for age in ages]
        work = sum(rests) + max(0, unfinished - len(rests)) * mean
        return max([work / (len(rests) or max(1, self.run.calls[-1].started.at_once)), *rests])


def is_discard(event: ev.Event) -> TypeGuard[ev.AttemptEnded | ev.AttemptDiscarded]:
    """Whether the event discards an attempt, and with it all that the attempt has reported."""
    if isinstance(event, ev.AttemptEnded):
        return event.outcome.cause == "conflict"
    return isinstance(event, ev.AttemptDiscarded)


def _counts_in_budget(trial: TrialSummary) -> bool:
    """Whether it has finished. An interrupted trial has not: its replacement counts instead."""
    return trial.finished and trial.cause != "interrupted"


class View:
    wants_curves = False  # reports and metrics are most of the events, and few views need each

    def take(self, event: ev.Event, summary: LiveSummary) -> None:
        """Called with each event, after the summary has applied it."""

    def refresh(self, summary: LiveSummary) -> None:
        """Called after each poll of the event log."""

    def close(self, summary: LiveSummary) -> None:
        """Called once, after the last event."""


class EventFeed:
    """Passes on the events that are written after it was made."""

    def __init__(self, folder: RunFolder, own: Recorder | None = None) -> None:
        """Takes the recorder of this process's run. Without one, a view's error is raised."""
        self._own = own
        self.summary = LiveSummary(folder.empty_summary())
        self.views: Sequence[View] = ()
        self._read = EventReader(own.log_path).read if own else folder.reader()
        self._faulty: list[object] = []
        for event in self._read():
            self.summary.apply(event)

    def poll(self) -> None:
        self._guarded(self, self._pass_on_events)
        for view in self.views:
            self._guarded(view, view.refresh, self.summary)

    def close(self) -> None:
        for view in self.views:
            self._guarded(view, view.close, self.summary)

    def _pass_on_events(self) -> None:
        curve_views = [view for view in self.views if view.wants_curves]
        for event in self._read():
            self.summary.apply(event)
            for view in curve_views if isinstance(event, ev.Reported | ev.Logged) else self.views:
                self._guarded(view, view.take, event, self.summary)

    def _guarded(self, part: object, call: Callable[..., None], *arguments: object) -> None:
        try:
            call(*arguments)
        except Exception as error:
            if not self._own:
                raise
            if part not in self._faulty:
                self._faulty.append(part)
                warn_of(type(part).__name__, error, self._own)


def warn_of(view: str, error: Exception, recorder: Recorder) -> None:
    text = f"a view ({view}) failed, and the run goes on: {one_line(error)}"
    with suppress(Exception):  # the fault may be that the terminal has gone
        recorder.write(ev.Notice(text, warning=True, printed=True))
        say([f"Warning: {text}"])


@contextmanager
def feeding_in_thread(feed: EventFeed) -> Iterator[None]:
    """Polls the feed in a thread, so that a stuck terminal cannot hold up the trials."""
    closing = threading.Event()

    def follow() -> None:
        while not closing.wait(POLL_SECONDS):
            feed.poll()
        feed.poll()
        feed.close()

    thread = threading.Thread(target=follow, name="gpusched-view", daemon=True)
    thread.start()
    try:
        yield
    finally:
        closing.set()
        thread.join()
