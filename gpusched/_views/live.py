"""Chooses the views that follow a run while it lasts."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TextIO

from gpusched._model import events as ev
from gpusched._model.interpreter import in_notebook, is_interactive
from gpusched._model.settings import Settings
from gpusched._model.text import shorten
from gpusched._record.folder import RunFolder
from gpusched._record.recorder import Recorder
from gpusched._views.console import say
from gpusched._views.feed import EventFeed, LiveSummary, View, feeding_in_thread, warn_of
from gpusched._views.logs import Tail, without_styles
from gpusched._views.plain_lines import OwnLines, printed_of

_LONGEST_LINE = 10_000
_MOST_UNREAD = 2**20


def check_views(settings: Settings) -> None:
    """Raises SetupError, before the run has left any trace, if a view cannot be had."""
    if settings.tensorboard:
        from gpusched._views.tensorboard_files import require_tensorboard

        require_tensorboard()


def open_views(recorder: Recorder, settings: Settings) -> AbstractContextManager[object]:
    """Starts the views. Enter it before the run's first event, and leave it after the last."""
    folder = recorder.folder
    try:
        feed = EventFeed(folder, own=recorder)
    except Exception as error:
        warn_of("EventFeed", error, recorder)
        return nullcontext()
    try:
        views = (_notebook_views if in_notebook() else _terminal_views)(recorder, settings)
    except Exception as error:
        warn_of("display", error, recorder)
        views = _line_views(folder, settings)
    if settings.tensorboard:
        from gpusched._views.tensorboard_files import TensorBoardFiles

        views.insert(0, TensorBoardFiles(folder))
    feed.views = views
    return feeding_in_thread(feed)


def _line_views(folder: RunFolder, settings: Settings, stream: TextIO | None = None) -> list[View]:
    output = [TrialOutput(folder, stream)] if settings.show_output else []
    return [*output, OwnLines(folder, settings.quiet, stream)]


def _terminal_views(recorder: Recorder, settings: Settings) -> list[View]:
    # An interactive prompt draws below its cursor, where the panel would be.
    panel = [] if settings.quiet or is_interactive() else panel_on(sys.stderr)
    return [*_line_views(recorder.folder, settings), *panel]


def _notebook_views(recorder: Recorder, settings: Settings) -> list[View]:
    from gpusched._views.notebook.display import LiveRun, display_for
    from gpusched._views.notebook.kernel import cell_stream

    *output, plain = _line_views(recorder.folder, settings, cell_stream())
    display = None if settings.quiet else display_for(recorder.folder)
    return [*output, display or plain, LiveRun(recorder, display)]


def panel_on(stream: TextIO | None) -> list[View]:
    """Makes a list with the panel, or an empty one if the stream is no terminal."""
    if stream is None or not stream.isatty() or os.environ.get("TERM", "dumb") in ("dumb", ""):
        return []
    from gpusched._views.terminal import TerminalPanel

    return [TerminalPanel(stream)]


class TrialOutput(View):
    """Prints the trials' output in whole lines, and only the last state of a progress bar."""

    def __init__(self, folder: RunFolder, stream: TextIO | None = None) -> None:
        self._folder, self._stream = folder, stream
        self._tails: dict[int, Tail] = {}
        self._unfinished: dict[int, str] = {}

    def take(self, event: ev.Event, summary: LiveSummary) -> None:
        if isinstance(event, ev.AttemptStarted) and event.number not in self._tails:
            self._tails[event.number] = Tail(self._folder.output(event.number))
        elif isinstance(event, ev.AttemptEnded) and event.number in self._tails:
            self._say(self._new_lines(event.number, to_the_end=True))
        elif isinstance(event, ev.TrialFinished):
            self._tails.pop(event.number, None)

    def refresh(self, summary: LiveSummary) -> None:
        self._say([line for number in self._tails for line in self._new_lines(number)])

    def _say(self, lines: list[str]) -> None:
        say(lines, self._stream)
        printed_of(self._folder).latest += lines

    def _new_lines(self, number: int, to_the_end: bool = False) -> list[str]:
        tail = self._tails[number]
        if not (unread := tail.unread()) and not to_the_end:
            return []
        text = self._unfinished.pop(number, "")
        if unread > _MOST_UNREAD:
            tail.offset += (skipped := unread - _MOST_UNREAD)
            text = f"[{skipped} bytes are not shown; see `gpusched logs {number}`]\n"
        *lines, rest = (text + "".join(tail.read())).split("\n")
        if rest and to_the_end:
            lines.append(rest)
        elif rest:
            self._unfinished[number] = rest[-_LONGEST_LINE:]
        shown = (without_styles(line).rstrip("\r").rpartition("\r")[2] for line in lines)
        return [f"[trial {number}] {shorten(line, _LONGEST_LINE)}" for line in shown]
