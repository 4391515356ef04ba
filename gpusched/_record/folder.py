"""A run folder: the one place that knows its paths and its lock."""

import fcntl
import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpusched._logic.summary import RunSummary, summarize
from gpusched._record.eventlog import EventReader
from gpusched._values.errors import SetupError

RUNS = "gpusched-runs"

_held_locks: set[int] = set()


def _drop_locks() -> None:
    """A forked child shares its parent's locks, and would keep a dead run looking alive."""
    while _held_locks:
        os.close(_held_locks.pop())


os.register_at_fork(after_in_child=_drop_locks)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def journal(self) -> Path:
        return self.path / "study.journal"

    def trial(self, number: int) -> Path:
        return self.path / "trials" / str(number)

    def output(self, number: int) -> Path:
        return self.trial(number) / "output.log"

    def error(self, number: int) -> Path:
        return self.trial(number) / "error.log"

    def checkpoint(self, number: int) -> Path:
        return self.trial(number) / "checkpoint"

    def study(self, index: int) -> "RunFolder":
        """The folder of a script's first, second, ... study; index counts from 0."""
        return RunFolder(self.path / f"study-{index + 1}") if index else self

    def later_studies(self) -> list["RunFolder"]:
        later = map(self.study, itertools.count(1))
        return list(itertools.takewhile(lambda folder: folder.events.exists(), later))

    def summary(self) -> RunSummary:
        return summarize(EventReader(self.events).read()) if self.events.exists() else RunSummary()

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder and keep other runs out. The claim ends with this process."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            reason = "a file is in the way" if self.path.is_file() else error.strerror
            raise SetupError(
                f"The run folder {self.path} cannot be written: {reason}. "
                "Choose another with --dir (run_dir=)."
            ) from None
        _held_locks.add(descriptor)
        try:
            if not _lock(descriptor, fcntl.LOCK_EX, tries=10):  # is_live holds it for a moment
                raise SetupError(
                    f"The run folder {self.path} is in use by a run that is still going. "
                    "Wait for it, or choose another with --dir (run_dir=)."
                )
            yield
        finally:
            _held_locks.discard(descriptor)
            os.close(descriptor)

    def already_used(self) -> SetupError:
        return SetupError(
            f"The run folder {self.path} already holds a run. Continue it with "
            "`gpusched resume` (resume=True), or choose another folder."
        )

    def remove_if_unused(self) -> None:
        """A run that was refused leaves no empty folder behind."""
        with suppress(OSError):
            if os.listdir(self.path) in ([], ["lock"]) and not self.is_live():
                (self.path / "lock").unlink(missing_ok=True)
                if self.path.parent.name == RUNS:
                    self.path.rmdir()
                    self.path.parent.rmdir()

    def is_live(self) -> bool:
        try:
            with (self.path / "lock").open("rb") as file:
                return not _lock(file.fileno(), fcntl.LOCK_SH, tries=1)
        except OSError:
            return False


def _lock(descriptor: int, kind: int, tries: int) -> bool:
    for attempt in range(tries):
        time.sleep(0.02 if attempt else 0)
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        except OSError:  # a file system without locks must not bar the run
            return True
        return True
    return False


def new_folder(name: str, base: Path) -> RunFolder:
    stem = re.sub(r"[^\w.-]+", "-", name)[:60].strip("-.") or "run"
    stem += time.strftime("-%Y%m%d-%H%M%S")
    for count in itertools.count(1):
        path = base / RUNS / (stem if count == 1 else f"{stem}-{count}")
        with suppress(OSError):  # claim() explains a folder that cannot be made
            path.parent.mkdir(exist_ok=True)
        try:
            path.mkdir()
        except FileExistsError:
            continue
        except OSError:
            pass
        break
    return RunFolder(path)


def recent_folders() -> list[RunFolder]:
    """The runs below the working folder, the one last written to first."""
    logs = sorted(Path.cwd().glob(f"{RUNS}/*/events.jsonl"), key=os.path.getmtime, reverse=True)
    return [RunFolder(log.parent) for log in logs]


def find_folder(path: str | os.PathLike[str] | None) -> RunFolder:
    """An existing run: the one named, or the latest."""
    if path is None:
        if recent := recent_folders():
            return recent[0]
        raise SetupError(f"There is no run in {Path.cwd() / RUNS}. Name the run's folder.")
    folder = RunFolder(Path(path).expanduser().absolute())
    if not os.path.isfile(folder.events):
        fault = "has no events.jsonl" if os.path.exists(folder.path) else "does not exist"
        raise SetupError(f"{folder.path} is no run folder: it {fault}.")
    return folder
