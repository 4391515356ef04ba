"""In a trial's process: has a command's shells and Pythons note their failures."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gpusched._features.commands.crashes.python_exit import FILE
from gpusched._features.commands.crashes.records import read_records
from gpusched._features.commands.crashes.verdict import Failure, failures, shown_by_output
from gpusched._worker import patches, process_tree

_BASH_FILE = str(Path(__file__).with_name("watch.bash"))


class Watch:
    def __init__(self, notes: BinaryIO) -> None:
        self._notes = notes
        self.variables = {FILE: f"/proc/{os.getpid()}/fd/{notes.fileno()}", "BASH_ENV": _BASH_FILE}
        if os.environ.get("BASH_ENV", _BASH_FILE) != _BASH_FILE:
            self.variables["GPUSCHED_USERS_BASH_ENV"] = os.environ["BASH_ENV"]

    def failures(
        self,
        is_ranked: bool,
        command: Sequence[str],
        last_lines: Sequence[str],
        ends_in_traceback: bool,
    ) -> list[Failure]:
        records = read_records(self._notes.read())
        found = list(failures(records, is_ranked, ends_in_traceback))
        return found if records.pythons else [*found, *shown_by_output(command, last_lines)]


@contextmanager
def watching() -> Iterator[Watch]:
    patches.enable_in_children("commands")
    with open(process_tree.anonymous_file(), "rb") as notes:
        yield Watch(notes)
