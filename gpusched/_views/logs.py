"""`gpusched logs`: a trial's output, and why it failed."""

import codecs
import time
from collections.abc import Iterator
from pathlib import Path

from gpusched._model.errors import SetupError
from gpusched._model.text import printable, without_ansi
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary

_POLL_SECONDS = 0.1


def no_such_trial(number: int, run: RunSummary, folder: RunFolder) -> SetupError:
    known = f"trials {min(run.trials)} to {max(run.trials)}" if run.trials else "no trials"
    return SetupError(f"There is no trial {number} in {folder.path}, which has {known}.")


def without_styles(output: str) -> str:
    """Removes colours and cursor moves. A title's or link's code holds text, so it is shown."""
    return without_ansi(output.replace("\x1b]", r"\x1b]")).replace("\b", "")


def for_terminal(output: str) -> str:
    """Makes a trial's output safe for a terminal. Progress bars still redraw."""
    return "\r".join(map(printable, without_styles(output).split("\r")))


class Tail:
    """Reads a file as it grows."""

    def __init__(self, path: Path) -> None:
        self._path, self.offset = path, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def unread(self) -> int:
        try:
            return max(0, self._path.stat().st_size - self.offset)
        except FileNotFoundError:
            return 0

    def read(self) -> Iterator[str]:
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self.offset)
                while data := file.read(2**16):
                    self.offset += len(data)
                    yield self._decoder.decode(data)


def trial_log(folder: RunFolder, number: int, follow: bool) -> Iterator[str]:
    read, run, output = folder.reader(), folder.empty_summary(), Tail(folder.output(number))
    while True:
        live = folder.is_live()
        for event in read():
            run.apply(event)
        trial = run.trials.get(number)
        if trial is None and not (follow and live):
            raise no_such_trial(number, run, folder)
        yield from output.read()
        if not (follow and live) or (trial and trial.finished):
            break
        time.sleep(_POLL_SECONDS)
    if trial and trial.node and trial.attempts and not folder.trial(number).exists():
        raise SetupError(f"{folder.trial(number)} is missing here. The trial ran on {trial.host}.")
    if folder.error(number).exists():
        yield f"\n--- {folder.error(number)} ---\n"
        yield from Tail(folder.error(number)).read()
