"""A run folder: the one place that knows its paths."""

import fnmatch
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpusched._model.errors import SetupError
from gpusched._model.events import Event, decode_event
from gpusched._record import lock
from gpusched._record.atomic import remove_partial_files
from gpusched._record.eventlog import EventReader
from gpusched._record.relocation import RUNS as RUNS
from gpusched._record.summary import RunSummary, summarize

FIRST_NODE = "first"  # the name of the node whose log lies in the folder itself
NODES = "nodes"
SECRETS = "gpusched-secrets"  # holds what `resume` needs and no other user may read

CONTROL_FILE = "control"  # in the run folder while the run takes orders
_OWN_NAMES = ("events.jsonl", "lock", CONTROL_FILE, "trials", NODES)
# All that a run and the commands on it write into its folder.
_WRITTEN = (
    *(*_OWN_NAMES, SECRETS, ".gitignore", ".gpusched-*", "study.journal*", "study-[0-9]*"),
    *("detached.log", "job.sh", "job.json", "report.html", "variables"),
    *(".script-state", ".resume-backup", "displaced-files"),
)
_SIGNS_OF_NODES = ("nodes/*/lock", "nodes/*/events.jsonl", "nodes/*/job")
# How the files begin that a run writes first.
_BEGINNINGS = {
    "events.jsonl": (b'{"type":"Header"',),
    "lock": (b'{"storage":', b'{"holder":'),
    "job.json": (b'{\n  "invocation"',),
}

_claimed_for_process: set[Path] = set()
os.register_at_fork(after_in_child=_claimed_for_process.clear)


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run. Nodes share the trials' folders, but have their own log and lock."""

    path: Path
    node: str | None = None

    @property
    def home(self) -> Path:
        return self.path if self.node is None else self.path / NODES / self.node

    @property
    def events(self) -> Path:
        return self.home / "events.jsonl"

    @property
    def lock(self) -> Path:
        return self.home / "lock"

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
        return RunFolder(self.path / f"study-{index + 1}", self.node) if index else self

    def later_studies(self) -> list["RunFolder"]:
        later = map(self.study, itertools.count(1))
        return list(itertools.takewhile(RunFolder.has_log, later))

    def nodes(self) -> dict[str, "RunFolder"]:
        """Returns the nodes by name. A run that has the folder to itself counts as one node."""
        first = RunFolder(self.path)
        found = {FIRST_NODE: first} if first.lock.exists() or first.events.exists() else {}
        with suppress(OSError):
            names = sorted(os.listdir(self.path / NODES), key=lambda name: (len(name), name))
            found |= {n: RunFolder(self.path, n) for n in names if not n.startswith(".")}
        return found

    @property
    def is_shared(self) -> bool:
        return os.path.isdir(self.path / NODES)

    def reader(self) -> Callable[[], Iterator[Event]]:
        """A function that gives the events written since it was last called."""
        return EventReader(self.events).read

    def read_events(self) -> Iterator[Event]:
        return self.reader()() if self.has_log() else iter(())

    def empty_summary(self) -> RunSummary:
        """Returns a summary of the kind that can take the events of `reader`."""
        return RunSummary()

    def summary(self) -> RunSummary:
        run = summarize(self.read_events(), self.empty_summary())
        run.locate(self.location)
        return run

    @property
    def location(self) -> str:
        return os.path.abspath(self.path)

    def has_log(self) -> bool:
        return self.events.exists()

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder and keep other runs out. The claim ends with this process."""
        if self.lock in _claimed_for_process:
            yield
            return
        if self.node is None and self.is_shared and not _claimed_for_process:
            raise self.in_use() if self.has_live_node() else self.already_used()
        if not self._take_lock({}):
            raise self.in_use()
        try:
            yield
        finally:
            lock.release(self.lock)

    def claim_for_process(self, facts: Mapping[str, str], only_if_new: bool) -> bool:
        """As `claim`, for the rest of this process's life. False if another was first."""
        if not self._take_lock(facts, only_if_new):
            return False
        _claimed_for_process.add(self.lock)
        return True

    def _take_lock(self, facts: Mapping[str, str], only_if_new: bool = False) -> bool:
        refuse_overwriting(self.path)
        try:
            self.home.mkdir(parents=True, exist_ok=True)
            if is_taken := lock.acquire(self.lock, facts, only_if_new):
                remove_partial_files(self.home)
            return is_taken
        except OSError as error:
            if isinstance(error, FileExistsError) and self.home.is_dir():
                return False
            reason = "a file is in the way" if self.path.is_file() else error.strerror
            raise SetupError(
                f"The run folder {self.path} cannot be written: {reason}. "
                "Choose another with --dir (run_dir=)."
            ) from None

    def lock_host(self) -> str | None:
        """The machine of the node that last had the folder. None if the run was no node."""
        return lock.read(self.lock).get("host")

    def mark_alive(self, alive: bool = True) -> None:
        """Renews or ends the heartbeat by which other machines know that the run is live."""
        if alive:
            lock.beat(self.lock)
        else:
            lock.stop_beating(self.lock)

    def in_use(self) -> SetupError:
        return SetupError(
            f"The run folder {self.path} is in use by a run that is still going. "
            "Wait for it, or choose another with --dir (run_dir=)."
        )

    def already_used(self) -> SetupError:
        return SetupError(
            f"The run folder {self.path} already holds a run. Continue it with "
            "`gpusched resume` (resume=True), or choose another folder."
        )

    def remove_if_unused(self) -> None:
        """Removes the empty folder of a run that was refused."""
        with suppress(OSError):
            if os.listdir(self.path) in ([], ["lock"]) and not self.is_live():
                (self.path / "lock").unlink(missing_ok=True)
                if self.path.parent.name == RUNS:
                    self.path.rmdir()
                    if os.listdir(self.path.parent) == [".gitignore"]:
                        (self.path.parent / ".gitignore").unlink()
                    self.path.parent.rmdir()

    def is_live(self) -> bool:
        return lock.is_held(self.lock)

    def has_live_node(self) -> bool:
        return any(node.is_live() for node in self.nodes().values())


def unmade_folder(name: str, base: Path) -> RunFolder:
    stem = re.sub(r"[^\w.-]+", "-", name)[:60].strip("-.") or "run"
    return RunFolder(base / RUNS / (stem + time.strftime("-%Y%m%d-%H%M%S")))


def new_folder(name: str, base: Path) -> RunFolder:
    path = first = unmade_folder(name, base).path
    with suppress(OSError):  # claim() explains a folder that cannot be made
        path.parent.mkdir(exist_ok=True)
        for count in itertools.count(2):
            with suppress(FileExistsError):
                path.mkdir()
                break
            path = first.with_name(f"{first.name}-{count}")
    return RunFolder(path)


def ignore_for_git(folder: Path) -> None:
    """Keeps a run's files out of `git add`, and leaves the user's own files and rules alone."""
    with suppress(OSError):
        if folder.parent.name == RUNS:
            _write_ignore_file(folder.parent, ["*"])
        names = set(os.listdir(folder))
        ours = {name for pattern in _WRITTEN for name in fnmatch.filter(names, pattern)}
        is_all_ours = names == ours or folder.parent.name == RUNS
        _write_ignore_file(folder, ["*"] if is_all_ours else [f"/{name}" for name in _WRITTEN])


def _write_ignore_file(folder: Path, patterns: list[str]) -> None:
    with suppress(FileExistsError), (folder / ".gitignore").open("x") as file:
        print("# Written by gpusched.", *patterns, sep="\n", file=file)


def in_the_way(path: Path) -> SetupError:
    return SetupError(
        f"{path} was not written by a run in this folder, and a new run would write over it. "
        "Move it, or choose another folder with --dir (run_dir=)."
    )


def refuse_overwriting(folder: Path, *further_names: str) -> None:
    """Keeps a new run out of a folder in which other files have the names of its own."""
    # In this order, since another node may be starting in the folder at this moment.
    taken = [path for name in (*_OWN_NAMES, *further_names) if _has_content(path := folder / name)]
    if taken and not _holds_a_run(folder):
        raise in_the_way(taken[0])


def _has_content(path: Path) -> bool:
    with suppress(OSError):
        if path.is_dir():
            return any(files for _, _, files in os.walk(path))
        return path.stat().st_size > 0 or path.name == CONTROL_FILE
    return False


def _holds_a_run(folder: Path) -> bool:
    if any(any(folder.glob(sign)) for sign in _SIGNS_OF_NODES):
        return True
    for name, beginnings in _BEGINNINGS.items():
        with suppress(OSError), (folder / name).open("rb") as file:
            if file.read(64).startswith(beginnings):
                return True
    with suppress(OSError), (folder / "events.jsonl").open("rb") as log:
        return any(map(decode_event, log))  # its first line may be damaged
    return False
