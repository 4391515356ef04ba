"""--private in the scheduler: what it refuses, each attempt's versions, and the run's end."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpusched._engine.protocols import Hook
from gpusched._features.files import trees
from gpusched._features.files.extension import VERSIONS
from gpusched._features.files.places import base_of, shown, storage_files
from gpusched._features.files.private.versions import Versions
from gpusched._features.files.redirection import obstacle
from gpusched._model.errors import RunFailed, SetupError, one_line
from gpusched._model.units import show_size
from gpusched._record.folder import RunFolder
from gpusched._record.trial_summary import TrialSummary

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._engine.attempt import Attempt
    from gpusched._study.parts import Parts

MOST_BYTES, MOST_FILES = 50 * 2**30, 100_000
_INSTEAD = "Have each trial write to gpusched.current().dir, or {trial_dir} in a sweep."


@contextmanager
def private_paths(search: "Search", folder: RunFolder) -> Iterator[Callable[["Parts"], Hook]]:
    paths = _outermost(search.settings.private)
    for path in paths:
        _check(path, folder, storage_files(search.work.study))
    if reason := obstacle():
        raise SetupError(f"--private (private=) cannot work: {reason}. {_INSTEAD}")
    yield partial(PrivatePaths, paths, bool(search.hooks.callbacks))


def restore_originals(paths: Sequence[Path], folder: RunFolder, call: int) -> None:
    """Makes the paths hold what the trials of that `optimize` call found there."""
    run = folder.summary()
    storage = os.path.basename(run.calls[-1].started.storage or "").partition("?")[0]
    for path in _outermost(paths):
        versions = Versions(path, shown(path, base_of(run)), folder)
        if versions.has_original(call):
            for name, _ in reversed([*trees.entries(path)]):
                entry = path / name
                is_storage = storage and entry.name.startswith(storage)
                with suppress(OSError):  # a folder that holds the storage
                    if trees.stamp(entry) == trees.FOLDER:
                        entry.rmdir()
                    elif not is_storage:
                        entry.unlink()
            trees.copy(versions.before(call), path)


def _outermost(paths: Sequence[Path]) -> list[Path]:
    return [path for path in dict.fromkeys(paths) if not set(path.parents).intersection(paths)]


def _check(path: Path, folder: RunFolder, storage: Sequence[str]) -> None:
    def refused(reason: str) -> SetupError:
        return SetupError(f"--private {path} (private=) {reason}")

    if folder.path.resolve().is_relative_to(path):
        raise refused("holds the run folder. Name the files or folders that trials write.")
    if path.is_relative_to(folder.path.resolve()):
        raise refused("lies in the run folder. Name a path outside it.")
    if str(path) in storage:
        raise refused("is the study's storage, which all trials share.")
    if set("*?").intersection(path.name) and not os.path.lexists(path):
        raise refused("is a pattern. Name each file, or have trials write them to one folder.")
    size = 0
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise refused("is neither a file nor a folder.")
        for count, (_, stamp) in enumerate(trees.entries(path)):
            if (size := size + stamp[1]) > MOST_BYTES or count > MOST_FILES:
                limits = f"{show_size(MOST_BYTES)} or {MOST_FILES:,} files"
                raise refused(f"holds over {limits}, and each trial would get a copy.")
    except OSError as error:
        raise refused(f"cannot be read: {error.strerror} ({error.filename}).") from None


class PrivatePaths(Hook):
    def __init__(self, paths: Sequence[Path], has_callbacks: bool, parts: "Parts") -> None:
        self._recorder, self._disk_thread = parts.recorder, parts.disk_thread
        self._run, self._folder = parts.recorder.summary, parts.recorder.folder
        self._call = self._run.calls[-1].started.call
        self._shown = partial(shown, base=base_of(self._run))
        self._all = [Versions(path, self._shown(path), self._folder) for path in paths]
        self._has_callbacks = has_callbacks
        self._storage = storage_files(parts.study)
        self._fail = parts.scheduler.fail

    async def before_attempt(self, attempt: "Attempt") -> None:
        places = await self._disk_thread.call(self._begin, self._run.trials[attempt.number])
        attempt.variables[VERSIONS] = json.dumps(places)

    def _begin(self, trial: TrialSummary) -> dict[str, str]:
        """A trial that goes on from its checkpoint keeps what it wrote up to there."""
        last = trial.number if len(trial.attempts) > 1 else trial.replaces
        checkpoint = self._folder.checkpoint(self._run.origin_of(trial.number))
        goes_on = checkpoint.is_dir() and any(checkpoint.iterdir())
        places = {file: file for file in self._storage}  # first, since the first match counts
        for versions in self._all:
            versions.save_original(self._call, self._storage)
            source = versions.before(self._call)
            if goes_on and last is not None and os.path.lexists(versions.of_trial(last)):
                source = versions.of_trial(last)
            places |= versions.begin(trial.number, source)
        return places

    def after_tell(self, number: int) -> None:
        for versions in self._all:
            self._disk_thread.submit(versions.drop_if_unwritten, number, self._call)

    @contextmanager
    def around_tell(self, number: int, outcome: object) -> Iterator[None]:
        """Callbacks run in the script's process, so the trial's versions are put at the paths."""
        written = (each for each in self._all if each.is_written(number, self._call))
        with ExitStack() as stack:
            for index, versions in enumerate(written if self._has_callbacks else ()):
                if index == 0:  # other nodes' callbacks use the same paths
                    lock = stack.enter_context(versions.lock_file.open("a"))
                    with suppress(OSError):
                        fcntl.lockf(lock, fcntl.LOCK_EX)
                stack.callback(self._take_back, versions, number)
                try:
                    self._on_spared(versions, versions.settle(number, self._call))
                except OSError as error:
                    raise self._not_in_place(versions, error) from None
            yield

    def _take_back(self, versions: Versions, number: int) -> None:
        self._on_spared(versions, versions.take_back(number, self._call))

    def _not_in_place(self, versions: Versions, error: OSError) -> RunFailed:
        return RunFailed(
            f"A trial's version of {versions.name} cannot be put in place: {one_line(error)}. "
            f"Each trial's is {self._of_any(versions)}. Mend that, then resume."
        )

    def _on_spared(self, versions: Versions, spare: Path | None) -> None:
        if spare:
            self._recorder.warn(
                f"{versions.name} was changed outside the trials, and another version has replaced "
                f"that. It is kept as {self._shown(spare)}."
            )

    def _of_any(self, versions: Versions) -> str:
        inside = versions.of_trial(0).relative_to(self._folder.trial(0))
        return self._shown(self._folder.trial(0).with_name("NUMBER") / inside)

    async def after_run(self) -> None:
        if self._recorder.missing:
            return
        for versions in self._all:
            try:
                await self._disk_thread.call(self._settle, versions)
            except OSError as error:
                self._fail(self._not_in_place(versions, error))

    def _settle(self, versions: Versions) -> None:
        run, name, warn = self._run, versions.name, self._recorder.warn
        where = f"Each trial's version is {self._of_any(versions)}."
        if run.is_queue or run.calls[-1].started.jobs:
            self._recorder.say(f"{name} is as it was, since no job is the best. {where}", False)
            return
        best = run.front() or [*filter(None, [run.best])]
        if len(best) != 1 or not run.has_run(best[0]):
            warn(f"{name} is as it was, since {_why_none(best)}. {where}")
            return
        number, call = best[0].number, run.trials[best[0].number].call
        self._on_spared(versions, versions.settle(number, call))
        if not versions.is_written(number, call):
            warn(f"The best trial, {number}, wrote no {name}, so that is as it was. {where}")
            return
        original = versions.before(call)
        kept = f" What it held before is {self._shown(original)}." * os.path.lexists(original)
        self._recorder.say(f"{name} holds the version of trial {number}, the best.{kept}", False)


def _why_none(best: Sequence[TrialSummary]) -> str:
    if len(best) > 1:
        return f"{len(best)} trials are best by several objectives"
    if best:
        return f"the best trial, {best[0].number}, was run by another run or node"
    return "there is no best trial"
