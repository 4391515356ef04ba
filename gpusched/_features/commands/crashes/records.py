"""Reads the notes that `watch.bash` and `python_exit.py` have added to one file."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpusched._features.commands.crashes.python_exit import SHELLS

_NOTE = re.compile(rb"\x1e(?:exit (\d+) (.)|(\w+) (\d+)\0([^\x1e]*))", re.DOTALL)
_LARGEST_SCRIPT = 2**18


@dataclass(frozen=True)
class Caller:
    """An ancestor of a program."""

    program: str
    arguments: Sequence[str]
    open_files: Sequence[str] = ()

    def script(self) -> str:
        """The text that it runs. Empty if it is no shell, or if the text cannot be read."""
        if self.program not in SHELLS:
            return ""
        operands = [word for word in self.arguments[1:] if not word.startswith("-")]
        for option, text in zip(self.arguments, self.arguments[1:], strict=False):
            if re.fullmatch(r"-[a-z]*c", option):
                return text
        return next(filter(None, map(_read, [*self.open_files, *operands[:1]])), "")


@dataclass
class PythonRun:
    pid: int
    arguments: Sequence[str]
    callers: Sequence[Caller]  # the nearest first
    is_in_background: bool
    status: int | None = None  # None while it runs, and after a signal has ended it
    traceback: str = ""


@dataclass(frozen=True)
class FailedPipeline:
    """As bash saw it. A single command counts as a pipeline."""

    shell: int  # its pid
    script: str
    is_own_line: bool  # the script is a job, or the text after `bash -c`, and no file of the user's
    commands: Sequence[str]  # as typed
    statuses: Sequence[int]


@dataclass
class Records:
    pythons: list[PythonRun] = field(default_factory=list)  # in the order of their starts
    pipelines: list[FailedPipeline] = field(default_factory=list)  # of shells that ended with 0


def read_records(notes: bytes) -> Records:
    records, runs, failed_shells = Records(), dict[int, PythonRun](), set[int]()
    for kind, pid, content in _notes(notes):
        with suppress(ValueError, SyntaxError):  # its writer was killed halfway
            if kind == "start":
                arguments, callers, is_in_background = ast.literal_eval(content)
                runs[pid] = PythonRun(
                    pid, arguments, [Caller(*c) for c in callers], is_in_background
                )
                records.pythons.append(runs[pid])
            elif kind == "status" and pid in runs:
                runs[pid].status = int(content)
            elif kind == "traceback" and pid in runs:
                runs[pid].traceback = ast.literal_eval(content)
            elif kind == "failed":
                failed_shells.add(pid)
            elif kind == "bash":
                records.pipelines.append(_pipeline(pid, content))
    records.pipelines = [each for each in records.pipelines if each.shell not in failed_shells]
    return records


def _notes(notes: bytes) -> Iterator[tuple[str, int, str]]:
    for found in _NOTE.finditer(notes):
        if found[1]:
            yield "status", int(found[1]), str(ord(found[2]))
        else:
            yield found[3].decode(), int(found[4]), os.fsdecode(found[5])


def _pipeline(pid: int, content: str) -> FailedPipeline:
    folder, source, text, statuses, commands, _ = content.split("\0")
    script = (source and _read(os.path.join(folder, source))) or text
    is_own_line = not source or source.startswith("/proc/")
    return FailedPipeline(
        pid, script, is_own_line, commands.split("\x1f")[:-1], [*map(int, statuses.split())]
    )


def _read(path: str) -> str:
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SCRIPT:
            return Path(path).read_text(errors="replace")
    return ""
