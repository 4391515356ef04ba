"""Writes a live run's events and its trials' error logs, and keeps its summary current."""

import errno
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from gpusched._model.events import (
    AttemptStarted,
    Event,
    Header,
    JobAdded,
    Notice,
    RunEnded,
    RunStarted,
    SourcesSeen,
)
from gpusched._model.outcome import Outcome
from gpusched._model.text import known_secrets, printable, without_ansi
from gpusched._record.eventlog import EventLog
from gpusched._record.folder import RunFolder, ignore_for_git
from gpusched._record.stored_secrets import store_secrets
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary

_OUTPUT_LINES = 50


class Recorder:
    """Writes events from any thread. It passes errors, such as a full disk, to `on_error`."""

    def __init__(self, folder: RunFolder, summary: RunSummary) -> None:
        self.folder, self.summary = folder, summary
        self.secrets = known_secrets()
        self.on_error: Callable[[OSError], None] = _raise
        self.has_failed = False
        ignore_for_git(folder.path)
        self._log = EventLog(folder.events)
        self._reading = os.open(folder.events, os.O_RDONLY)
        self.log_path = Path(f"/proc/self/fd/{self._reading}")  # outlasts a move and a removal
        self.missing: Path | None = None  # the file of the run's that has gone from its place
        self._has_journal = False
        self.expected_sources: Mapping[str, str] = {}
        self._lock = threading.RLock()
        self._subscribers: dict[type[Event], list[Callable[[Event], None]]] = {}
        self._said: set[str] = set()
        self._topics: set[str] = set()

    def write(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Notice):  # each is said once a run
                if event.text in self._said:
                    return
                self._said.add(event.text)
                event.text = self.secrets.hide(event.text)
            elif isinstance(event, RunStarted):
                self.write_location()
            elif isinstance(event, RunEnded):  # sources are still expected if no trial started
                self._warn_of_changes(
                    self.expected_sources, "the results are those of the old version"
                )
            try:
                if isinstance(event, RunStarted | Header | JobAdded):
                    store_secrets(self.folder.path)
                self._log.write(event)
            except OSError as error:
                self.has_failed = True
                self.on_error(error)
            self.summary.apply(event)
            for subscriber in self._subscribers.get(type(event), ()):
                subscriber(event)
            if self.expected_sources and type(event) is AttemptStarted:
                expected, self.expected_sources = self.expected_sources, {}
                self.note_sources(expected, event.number)

    def write_location(self) -> None:
        """Records where the run folder is, if that is new, so that a later move can be followed."""
        if self.summary.unrecorded_location:
            self.write(self.summary.unrecorded_location)

    def subscribe(self, kinds: Iterable[type[Event]], subscriber: Callable[[Event], None]) -> None:
        """Has `subscriber` called with each later event of these kinds, in the writer's thread."""
        for kind in kinds:
            self._subscribers.setdefault(kind, []).append(subscriber)

    def warn(self, text: str) -> None:
        self.write(Notice(text, warning=True))

    def say(self, text: str, warning: bool, topic: str = "") -> None:
        """Only the first notice on a topic is written."""
        with self._lock:
            if not topic or topic not in self._topics:
                self._topics.add(topic)
                self.write(Notice(text, warning))

    def expect_sources(self, files: Mapping[str, str]) -> None:
        """Keeps files' digests, to be logged when the next trial starts."""
        self.expected_sources = files

    def note_sources(self, files: Mapping[str, str], number: int) -> None:
        """Logs that a trial runs the files with these digests, and warns if they have changed."""
        self._note(files, number, f"trial {number} is the first to run the new version")

    def note_inputs(self, files: Mapping[str, str]) -> None:
        self._note(files, None, "the run keeps the version that it began with")

    def _note(self, files: Mapping[str, str], number: int | None, effect: str) -> None:
        with self._lock:
            run = self.summary
            news = {path: new for path, new in files.items() if run.digest_of(path) != new}
            self._warn_of_changes(news, effect)
            if number is None:
                news = {path: new for path, new in news.items() if path not in run.sources}
            if news:
                self.write(SourcesSeen(news, number))

    def _warn_of_changes(self, files: Mapping[str, str], effect: str) -> None:
        for path, digest in files.items():
            if self.summary.digest_of(path) not in (None, digest):
                self.warn(f"{self.summary.name_of(path)} has changed: {effect}.")

    def sync(self) -> None:
        """Raises OSError, also if the run folder has been moved or removed."""
        self.missing = self.missing or self._missing_file()
        self._log.sync()
        if self.missing:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.missing))
        self.folder.mark_alive()

    def _missing_file(self) -> Path | None:
        events, journal = self.folder.events, self.folder.journal
        try:
            if not os.path.samestat(os.fstat(self._reading), events.stat()):
                return events
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                raise
            return events
        had_journal, self._has_journal = self._has_journal, os.path.exists(journal)
        return journal if had_journal and not self._has_journal else None

    def moved_to(self) -> Path | None:
        """Where the run folder is now. None if its log has been removed."""
        inside = self.folder.events.relative_to(self.folder.path)
        with suppress(OSError, IndexError):
            folder = self.log_path.readlink().parents[len(inside.parts) - 1]
            if (folder / inside).samefile(self.log_path):
                return folder
        return None

    def close(self) -> None:
        os.close(self._reading)
        self._log.close()
        self.folder.mark_alive(False)


def _raise(error: OSError) -> None:
    raise error


def append_error(
    path: Path, run: RunSummary, trial: TrialSummary, outcome: Outcome, output: str
) -> None:
    """Appends all that is known of a failed attempt to the trial's error.log."""
    gpus = trial.gpus
    device = run.where(gpus) + "".join(f" {uuid} ({run.gpus[uuid].name})" for uuid in gpus)
    params = "".join(f"\n  {name} = {value!r}" for name, value in trial.params.items())
    last_output = "\n".join(without_ansi(output).splitlines()[-_OUTPUT_LINES:])
    lines = [
        f"Trial {trial.number}, attempt {max(len(trial.attempts) - 1, 0)}",
        f"Cause: {outcome.cause}: {outcome.message}",
        outcome.advice and f"Advice: {outcome.advice}",
        f"Device: {device}",
        f"Parameters:{params or ' none yet'}",
        outcome.details and f"\n{outcome.details.rstrip()}",
        f"\nEnd of the output:\n{last_output}" if last_output else "\nThere was no output.",
    ]
    path.parent.mkdir(parents=True, exist_ok=True)  # the trial may have removed its folder
    with path.open("a", encoding="utf-8") as file:
        file.write(printable("\n".join(filter(None, lines))) + "\n\n")
