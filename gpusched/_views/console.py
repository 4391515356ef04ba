"""Follows a live run's event log from a thread, so that a stuck terminal cannot hold up the run."""

import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from gpusched._logic.summary import summarize
from gpusched._record.eventlog import EventReader
from gpusched._record.folder import RunFolder
from gpusched._values.text import printable
from gpusched._views.lines import lines_for

_POLL_SECONDS = 0.1


def say(lines: Iterable[str], stream: TextIO | None = None) -> None:
    stream = stream or sys.stderr
    if text := "".join(printable(line) + "\n" for line in lines):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


class Console:
    """Shows the events that are written after it was made."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._reader = EventReader(folder.events)
        self._run = summarize(self._reader.read())
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="gpusched-view", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _follow(self) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            self._show_news()
        self._show_news()

    def _show_news(self) -> None:
        with suppress(Exception):  # a closed terminal, or any fault here, must not harm the run
            for event in self._reader.read():
                self._run.apply(event)
                say(lines_for(event, self._run, self._folder))
