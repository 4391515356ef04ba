"""Keeps some lines at the foot of a terminal, below the cursor.

The cursor stays where the program's own output left it, so prints, log handlers and tqdm
bars work as ever, and a resize or `kill -9` leaves the terminal in order. rich's Live
would replace sys.stdout, which handlers made earlier never notice and pipes must not.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TextIO

_DOWN, _SAVE, _RESTORE = "\x1bD", "\x1b7", "\x1b8"  # unlike "\n", _DOWN keeps the column
_ERASE_BELOW, _ERASE_LINE_END = "\x1b[J", "\x1b[K"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"

_one_at_a_time = threading.Lock()  # of two runs in one process, the first gets the terminal


class Screen:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._write = stream, stream.write
        self._lock = threading.RLock()
        self._shown: list[str] = []
        self._cleanup: ExitStack | None = None
        self._process, self._last_writer = os.getpid(), 0
        self._fresh_line = ""  # what takes the cursor from where it is to an empty line
        self._claim()  # now, since a tqdm bar keeps the `write` that it first finds

    def size(self) -> tuple[int, int]:
        """The room for lines: the cursor keeps a row, and the last column is left free.

        So is the first row: tmux answers an erase from there by saving the screen to its history.
        """
        columns, rows = os.get_terminal_size(self._stream.fileno())
        return (columns or 80) - 1, (rows or 24) - 2

    def show(self, lines: list[str]) -> None:
        with self._lock:
            if lines == self._shown or not self._in_foreground() or not self._claim():
                return
            self._shown = lines
            if not lines:
                self._send(_ERASE_BELOW)
                return
            make_room = f"{_DOWN * len(lines)}\x1b[{len(lines)}A"
            body = "".join(f"\r\n{line}{_ERASE_LINE_END}" for line in lines)
            self._send(f"{make_room}{_SAVE}{_NO_WRAP}{body}{_ERASE_BELOW}{_WRAP}{_RESTORE}")

    def close(self) -> None:
        with self._lock:
            if self._cleanup:
                with self._cleanup:
                    self.show([])
                self._shown, self._cleanup = [], None

    def _send(self, codes: str) -> None:
        self._write(codes)
        self._stream.flush()

    def _in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._stream.fileno()) == os.getpgrp()
        except OSError:  # not this process's controlling terminal, so no shell shares it
            return True

    def _claim(self) -> bool:
        if self._cleanup is None and _one_at_a_time.acquire(blocking=False):
            self._cleanup = ExitStack()
            self._cleanup.callback(_one_at_a_time.release)
            self._write = self._stream.write
            for stream in {self._stream, sys.stdout, sys.stderr}:
                with suppress(AttributeError, TypeError, ValueError):
                    if stream.isatty():
                        self._watch(stream, self._cleanup)
        return self._cleanup is not None

    def _watch(self, stream: TextIO, cleanup: ExitStack) -> None:
        """On the stream itself, so that it holds for all who have kept a reference to it."""
        write, own = stream.write, vars(stream)
        if "write" in own:
            cleanup.callback(own.__setitem__, "write", write)
        else:
            cleanup.callback(own.pop, "write", None)
        own["write"] = lambda text: self._make_way(write, text)

    def _make_way(self, write: Callable[[str], int], text: str) -> int:
        if os.getpid() != self._process or not isinstance(text, str) or not text:
            return write(text)
        with self._lock:
            codes = "" if threading.get_ident() == self._last_writer else self._fresh_line
            self._last_writer = threading.get_ident()
            if self._shown and "\n" in text:
                codes, self._shown = _ERASE_BELOW + codes, []
            if codes and self._in_foreground():
                self._send(codes)
            last_line = text.rpartition("\n")[2]
            self._fresh_line = f"\r{_ERASE_LINE_END}" if "\r" in last_line else last_line and "\n"
            return write(text)
