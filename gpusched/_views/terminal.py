"""The panel in a terminal: laid out for its size, and kept below the other output."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TextIO

from rich.console import Console
from rich.text import Text

from gpusched._views.console import encodable
from gpusched._views.feed import LiveSummary, View
from gpusched._views.panel import Panel, Row, Running, make_panel

_FRAME_SECONDS = 1.0
_MOST_FAILURES = 3
_LONGEST_BAR = 40
_BETWEEN = " | "
_DOWN, _SAVE, _RESTORE = "\x1bD", "\x1b7", "\x1b8"  # unlike "\n", _DOWN keeps the column
_ERASE_BELOW, _ERASE_LINE_END = "\x1b[J", "\x1b[K"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"

_one_at_a_time = threading.Lock()  # of two runs in one process, the first gets the terminal


class TerminalPanel(View):
    def __init__(self, stream: TextIO) -> None:
        self._console = Console(file=stream, color_system=None if os.getenv("NO_COLOR") else "auto")
        self._stream = stream
        self._footer = Footer(stream)
        self._frame: list[str] = []
        self._size, self._next_frame = (0, 0), 0.0

    def refresh(self, summary: LiveSummary) -> None:
        calls, size = summary.run.calls, self._footer.size()
        if not calls or calls[-1].ended:
            self._frame = []
        elif size != self._size or time.monotonic() >= self._next_frame:
            self._size, self._next_frame = size, time.monotonic() + _FRAME_SECONDS
            unicode = self._console.encoding.startswith("utf")
            lines = lay_out(make_panel(summary, time.time()), *size, unicode=unicode)
            self._frame = list(map(self._render, lines))
        self._footer.show(self._frame)

    def close(self, summary: LiveSummary) -> None:
        self._footer.close()

    def _render(self, line: Text) -> str:
        with self._console.capture() as captured:
            self._console.print(line, end="", soft_wrap=True)
        return encodable(captured.get(), self._stream)


def lay_out(panel: Panel, width: int, height: int, unicode: bool = True) -> list[Text]:
    """Fits the panel into a width and a height. GPUs get room before older failures."""
    head = [_progress(panel, width, unicode), _tally(panel)]
    best = [Text.assemble(("Best   ", "bold green"), text) for text in panel.best[:3]]
    spare = height - len(head) - len(best) - len(panel.rows)
    failures = [
        Text.assemble(("Failed ", "bold red"), text)
        for text in panel.failures[: max(1, min(_MOST_FAILURES, spare))]
    ]
    rows = _rows(panel.rows, width, height - len(head) - len(best) - len(failures))
    lines = [*head, *rows, *best, *failures][: max(0, height)]
    for line in lines:
        line.truncate(width, overflow="ellipsis" if unicode else "crop")
    return lines


def _progress(panel: Panel, width: int, unicode: bool) -> Text:
    words = Text.assemble((panel.count, "bold"), f"  {panel.times}")
    length = min(_LONGEST_BAR, width - words.cell_len - 1)
    if panel.share is None or length < 5:
        return words
    full, (done, rest) = int(panel.share * length), "━─" if unicode else "#-"
    return Text.assemble((done * full, "cyan"), (rest * (length - full), "dim"), " ", words)


def _tally(panel: Panel) -> Text:
    condition = panel.condition and f"{panel.condition.capitalize()}: "
    return Text.assemble((condition, "bold yellow"), panel.tally)


def _rows(rows: list[Row], width: int, height: int) -> list[Text]:
    """Makes a line for each trial if there is room, or else one for each GPU that fits."""
    label, memory = (
        max((len(getattr(r, n)) for r in rows), default=0) for n in ("label", "memory")
    )
    roomy = sum(len(row.trials) or 1 for row in rows) <= height
    shown = rows if len(rows) <= height else rows[: max(0, height - 1)]
    lines = []
    for row in shown:
        meters = f"  {row.memory:>{memory}} {row.utilization:>4}  " if memory else "  "
        line = Text.assemble((row.label.ljust(label), "bold"), meters)
        indent = line.cell_len
        if not row.trials:
            line.append(f"idle: {row.why_idle}", "yellow")
        elif roomy or len(row.trials) == 1:
            line.append(_in_full(row.trials[0]))
        else:
            line.append(_side_by_side(row.trials, width - indent))
        if row.trials and row.why_idle:
            line.append(f"  {row.why_idle}", "yellow")
        lines.append(line)
        lines += [Text(" " * indent + _in_full(trial)) for trial in row.trials[1:] if roomy]
    if rest := rows[len(shown) :]:
        busy = sum(bool(row.trials) for row in rest)
        lines.append(Text(f"and {len(rest)} more, of which {busy} busy", "dim"))
    return lines


def _in_full(trial: Running) -> str:
    step = trial.step and f"step {trial.step}"
    return f"#{trial.number:<5} {step:<11} {trial.value:<10} {trial.age:>6}"


def _side_by_side(trials: list[Running], width: int) -> str:
    parts = [
        f"#{t.number} {t.step}:{t.value} {t.age}" if t.step else f"#{t.number} {t.age}"
        for t in trials
    ]
    for count in range(len(parts), 0, -1):
        more = f" +{len(parts) - count} more" if count < len(parts) else ""
        if len(text := _BETWEEN.join(parts[:count]) + more) <= width:
            break
    return text


class Footer:
    """Keeps some lines at the foot of a terminal, below the cursor.

    The cursor stays where the program's own output left it, so prints, log handlers and tqdm
    bars work as ever, and a resize or `kill -9` leaves the terminal in order. rich's Live
    would replace sys.stdout, which handlers made earlier never notice and pipes must not.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._write = stream, stream.write
        self._lock = threading.RLock()
        self._shown: list[str] = []
        self._cleanup: ExitStack | None = None
        self._process, self._last_writer = os.getpid(), 0
        self._fresh_line = ""  # what takes the cursor from where it is to an empty line
        self._claim()  # at once, since a tqdm bar keeps the `write` that it first finds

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
                        self._intercept_writes(stream, self._cleanup)
        return self._cleanup is not None

    def _intercept_writes(self, stream: TextIO, cleanup: ExitStack) -> None:
        """Replaces `write` on the stream itself, since log handlers keep a reference to it."""
        write, own = stream.write, vars(stream)
        if "write" in own:
            cleanup.callback(own.__setitem__, "write", write)
        else:
            cleanup.callback(own.pop, "write", None)
        own["write"] = lambda text: self._write_above(write, text)

    def _write_above(self, write: Callable[[str], int], text: str) -> int:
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
