"""A run's output in its cell, which updates in place and returns when the cell is run again."""

import secrets
import shlex
import shutil
import sys
import threading
import time
from collections import Counter

from gpusched._model import events as ev
from gpusched._record.folder import RunFolder
from gpusched._record.recorder import Recorder
from gpusched._views import lines
from gpusched._views.closing import closing
from gpusched._views.console import say
from gpusched._views.feed import EventFeed, LiveSummary, View
from gpusched._views.notebook import kernel, markup
from gpusched._views.notebook.failures import Failures
from gpusched._views.notebook.markup import AMBER, GREY, Bundle, Line
from gpusched._views.panel import make_panel
from gpusched._views.plain_lines import continues_loop, lines_for, loop_advice
from gpusched._views.wording import reworded

_FRAME_SECONDS = 1.0
_MOST_NOTES = 8

_live_runs: dict[RunFolder, "LiveRun"] = {}
_latest_displays: dict[RunFolder, "NotebookDisplay"] = {}


def _new_id() -> str:
    return f"gpusched-{secrets.token_hex(8)}"


class NotebookDisplay(View):
    """Shows the calls that one execution of a cell makes on one study.

    An update clears any selection in its display. So the progress, the results and the failures
    have a display each, which is sent only when it changes.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.cell = folder, kernel.current_cell()
        self._bundles: list[Bundle] = [{"text/plain": t} for t in ("gpusched: starting", "", "")]
        self._ids = [_new_id() for _ in self._bundles]
        self._failures = Failures(folder, _new_id())
        self._notes: dict[Line, None] = {}  # each once, the oldest first
        self._start: ev.RunStarted | None = None
        self._since = 0  # the first call that it shows
        self._earlier_counts: Counter[str] = Counter()
        self._earlier_warnings: set[str] = set()
        self._next_frame, self._lock = 0.0, threading.Lock()
        self._shown_in: kernel.Cell | None = None

    def show(self) -> None:
        """Shows it in the cell that runs now, unless it is there. Every copy is kept up to date."""
        with self._lock:
            if self._shown_in != (cell := kernel.current_cell()):
                self._shown_in = cell
                for bundle, display_id in zip(self._bundles, self._ids, strict=True):
                    self._publish(bundle, display_id, update=False)

    def take(self, event: ev.Event, summary: LiveSummary) -> None:
        if isinstance(event, ev.RunStarted):
            self._begin(event, summary)
        elif isinstance(event, ev.Notice | ev.GpuWithdrawn):
            colour = GREY if isinstance(event, ev.Notice) and not event.warning else AMBER
            said = lines_for(event, summary.run, self._folder)
            self._notes |= {(text, colour): None for text in said}
            self._earlier_warnings -= {text.removeprefix("Warning: ") for text in said}
            if isinstance(event, ev.Notice) and event.warning and event.printed:
                self._earlier_warnings.add(reworded(event.text))  # it stands above the display

    def _begin(self, start: ev.RunStarted, summary: LiveSummary) -> None:
        if continues_loop(start, self._start, summary.run):
            self._notes |= {(text, GREY): None for text in loop_advice(start, summary.run)}
        elif self._start is None and not start.resumed:
            self._since, self._earlier_counts = start.call, summary.totals.copy()
            self._earlier_warnings = set(map(reworded, summary.run.warnings))
        self._start = start

    def refresh(self, summary: LiveSummary) -> None:
        if time.monotonic() >= self._next_frame:
            self._draw(summary)

    def close(self, summary: LiveSummary) -> None:
        self._draw(summary)

    def _draw(self, summary: LiveSummary) -> None:
        if self._start is None:
            return
        self._next_frame = time.monotonic() + _FRAME_SECONDS
        bundles = self.bundles(summary)
        with self._lock:
            for new, old, display_id in zip(bundles, self._bundles, self._ids, strict=True):
                if new != old:
                    self._publish(new, display_id, update=True)
            self._bundles = bundles

    def bundles(self, summary: LiveSummary) -> list[Bundle]:
        """Renders the three displays: the progress, the results, and the failures with notes."""
        run, panel = summary.run, make_panel(summary, time.time(), self._earlier_counts)
        notes, headline = list(self._notes)[-_MOST_NOTES:], None
        if run.calls[-1].ended and not run.is_confirmation:
            headline, *results = closing(
                run, self._folder, self._since, in_sight=self._earlier_warnings, with_failures=False
            )
            notes = [note for note in notes if note[1] != AMBER]  # the summary has the warnings
        else:
            results = [f"Best {text}" for text in panel.best]
        gpus = lines.gpu_models(run.calls[-1].started.gpus)
        footer = "; ".join([f"Run folder: {lines.show_path(self._folder.path)}", *gpus])
        failures = self._failures.of(summary, self._since)
        return [
            markup.progress_bundle(summary, panel, headline),
            markup.messages_bundle([], [(text, "inherit") for text in results]),
            markup.messages_bundle(failures, [*notes, (footer, GREY)]),
        ]

    def _publish(self, bundle: Bundle, display_id: str, update: bool) -> None:
        kernel.publish(bundle, display_id, update)


def display_for(folder: RunFolder) -> NotebookDisplay:
    """Gives the display for a call that starts now. The calls of one cell share it."""
    display = _latest_displays.get(folder)
    if display is None or display.cell != kernel.current_cell():
        display = _latest_displays[folder] = NotebookDisplay(folder)
    display.show()  # at once, while the cell that started the run still gets the output
    return display


class LiveRun(View):
    """Brings a run back into sight when its cell is run again, which wipes the cell's output."""

    def __init__(self, recorder: Recorder, display: NotebookDisplay | None) -> None:
        self._folder, self._cell, self.display = recorder.folder, kernel.current_cell(), display
        for other in list(_live_runs.values()):
            if other._cell.name != self._cell.name:
                text = f"Another run of this kernel had not ended. {how_to_stop(other._folder)}"
                recorder.write(ev.Notice(text))
        _live_runs[self._folder] = self
        self._stop_listening = kernel.before_each_cell(self._show_again)

    def _show_again(self) -> None:
        if kernel.current_cell().name == self._cell.name:
            say([f"This cell's earlier run is still going on. {how_to_stop(self._folder)}"])
            if self.display:
                self.display.show()

    def close(self, summary: LiveSummary) -> None:
        self._stop_listening()
        del _live_runs[self._folder]


def how_to_stop(folder: RunFolder) -> str:
    """Gives a command to stop the run, since running a cell again replaces its handle."""
    program = (
        "gpusched" if shutil.which("gpusched") else f"{shlex.quote(sys.executable)} -m gpusched"
    )
    return f"To stop it, run in a cell: !{program} control stop {lines.quoted_path(folder)}"


def show(folder: RunFolder, is_live: bool) -> None:
    """Shows a live run's own display, which a reloaded page has lost, or the run as it stands."""
    run = _live_runs.get(folder) if is_live else None
    if run and run.display:
        run.display.show()
    else:
        for bundle in snapshot(folder):
            kernel.publish(bundle, _new_id(), update=False)


def snapshot(folder: RunFolder) -> list[Bundle]:
    summary = EventFeed(folder).summary
    return NotebookDisplay(folder).bundles(summary) if summary.run.calls else []
