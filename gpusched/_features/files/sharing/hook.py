"""Observes each attempt's files, validates what it has read, and commits what it has written."""

import json
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import anyio.lowlevel

from gpusched._engine.attempt import Attempt
from gpusched._engine.protocols import Hook
from gpusched._features.files import trees
from gpusched._features.files.extension import OBSERVER
from gpusched._features.files.sharing.clashes import OWN_PATHS, Clashes, out_of_order
from gpusched._features.files.sharing.observer import Observer
from gpusched._features.files.sharing.races import Races
from gpusched._features.files.sharing.records import Records
from gpusched._features.files.sharing.watch import Clash, Watch, WatchedTrial
from gpusched._features.files.sharing.workspace import Workspace
from gpusched._model.errors import RunFailed, one_line
from gpusched._model.outcome import Outcome
from gpusched._tracing.syscalls import Effect
from gpusched._tracing.views import is_folder

if TYPE_CHECKING:
    from gpusched._study.parts import Parts

T = TypeVar("T")

_ENDED_BY_ITSELF = None, "exception", "exit", "bad-value"  # its files are not half written
# Attempts start again when a file has come or gone. After so many rounds of that, and with more
# attempts discarded than accepted, trials take turns.
_MOST_ROUNDS = 4


class SharedFiles(Hook):
    def __init__(
        self,
        parts: "Parts",
        observer: Observer,
        watch: Watch,
        clashes: Clashes,
        shown: Callable[[str], str],
        has_callbacks: bool,
    ) -> None:
        self._isolation, self._recorder = parts.isolation, parts.recorder
        self._run, self._folder = parts.recorder.summary, parts.recorder.folder
        self._disk_thread, self._shown = parts.disk_thread, shown
        self._observer, self._watch, self._clashes = observer, watch, clashes
        self._trials, self._has_callbacks = clashes.trials, has_callbacks
        self._races, self._records = Races(watch.log, watch.appends), Records()
        self._real_paths = threading.Lock()  # held by whoever reads or changes the private ones
        self._tokens: dict[int, str] = {}
        self._opened: dict[int, float] = {}  # when each open trial first began
        self._highest_accepted = -1
        self._completed = 0
        self._free_space = 0  # beside the versions, when a trial last ended with some
        self._writers_of_roots, self._are_roots_only_read = 0, False
        self._overwritten_unseen: set[str] = set()
        self._found: set[str] = set()  # the private paths that an accepted trial began with
        self._lost_races: set[tuple[int, str | None]] = set()
        self._outdated, self._rounds, self._round_began = 0, 0, 0.0

    async def _on_disk(self, function: Callable[..., T], *arguments: object) -> T:
        def locked() -> T:
            with self._real_paths:
                return function(*arguments)

        return await self._disk_thread.call(locked)

    async def during_run(self) -> None:
        await self._clashes.resolve_all()

    # ---- an attempt's start ----

    def holds_back_trials(self) -> bool:
        """The versions that wait behind a slow trial may take half of the space that was free."""
        waiting = (trial.size for trial in self._trials.values() if not trial.is_accepted)
        return sum(waiting) > self._free_space

    async def before_attempt(self, attempt: Attempt) -> None:
        await self._clashes.until_quiet()
        number = attempt.number
        if why := self._clashes.overtaken.get(number):
            raise RunFailed(why)
        is_late = self._highest_accepted > number and self._clashes.can_observe
        is_alone = self._isolation.is_serial and not is_late
        if number not in self._trials:
            backups = self._folder.trial(number) / "backups"
            self._trials[number] = WatchedTrial(number, backups=backups, is_alone=is_alone)
            self._opened.setdefault(number, self._trials[number].began)
        trial, roots = self._trials[number], self._watch.roots.paths
        trial.is_blocked = False
        needs_roots = self._clashes.are_roots_needed or not self._are_roots_only_read
        if roots and ((needs_roots and not is_alone) or self._predecessor(number) is not None):
            await self._on_disk(self._give_versions, trial, roots)
        may_be_discarded = not is_alone or self._isolation.may_discard_lone_attempts
        if trial.workspace or may_be_discarded:
            own = trial.workspace
            places = {root: str(own.place(root)) for root in own.roots} if own else {}
            token = self._tokens.setdefault(number, secrets.token_hex(16))
            self._observer.attempts[token] = partial(self._watch.on_uses, trial)
            attempt.variables[OBSERVER] = json.dumps([self._observer.address, token, places])

    def _workspace_of(self, number: int) -> Workspace:
        return Workspace(self._folder.trial(number).resolve() / "versions", self._shown)

    def _predecessor(self, number: int) -> int | None:
        """The interrupted trial from whose checkpoint and versions this one goes on."""
        replaced = self._run.trials[number].replaces
        if replaced is None or not self._workspace_of(replaced).folder.exists():
            return None
        checkpoint = self._folder.checkpoint(self._run.origin_of(number))
        return replaced if checkpoint.is_dir() and any(checkpoint.iterdir()) else None

    def _give_versions(self, trial: WatchedTrial, roots: Iterable[str]) -> None:
        is_new = trial.workspace is None
        workspace = trial.workspace = trial.workspace or self._workspace_of(trial.number)
        workspace.extend(roots)
        if is_new and (replaced := self._predecessor(trial.number)) is not None:
            origin = self._run.trials[self._run.origin_of(trial.number)]
            workspace.inherit(self._workspace_of(replaced), origin.attempts[0].started)

    # ---- validation ----

    def on_result(self, attempt: Attempt) -> None:
        trial = self._trials[attempt.number]
        may_wait = not (trial.is_alone or self._isolation.is_first(trial.number))
        if may_wait and (shared := self._races.changes(trial)):
            has_records = bool(attempt.records) or attempt.read_results
            attempt.provisional |= has_records or self._races.evidence_needed(trial, shared) != 0
        attempt.provisional |= trial.workspace is not None
        attempt.provisional |= may_wait and bool(self._races.may_build_on(trial, False))

    async def validate(self, attempt: Attempt, outcome: Outcome) -> None:
        if (trial := self._trials.get(attempt.number)) is None or trial.is_alone:
            return
        number, started = trial.number, self._run.trials[trial.number].attempts[-1].started
        loss = self._loss(outcome) if attempt.read_results else None
        trial.records = frozenset(attempt.records | self._records.best_value(number, loss, started))
        if trial.writes:
            for path, rivals in await self._on_disk(self._watch.log.changed_in_place, trial):
                self._clashes.add(Clash(trial, path, rivals, has_happened=True))
        await self._clashes.until_resolved(trial)
        if outcome.cause not in _ENDED_BY_ITSELF:
            return
        await self._discard_if_it_lost_a_race(trial, has_failed=outcome.cause is not None)
        await self._discard_if_it_builds_on_another(trial, has_failed=outcome.cause is not None)
        trial.is_complete = outcome.state == "COMPLETE"
        if not (trial.writes or trial.workspace):
            return
        self._isolation.notify()  # what it has written may be what another waits to see
        shared, private = await self._on_disk(self._changes, trial)
        await self._wait_for_earlier_trials(trial, shared, private)
        await self._clashes.until_resolved(trial)
        await self._discard_if_outdated(trial, at_its_turn=True)
        lost, written = attempt.lost_records, [*shared, *private]
        if paths := self._records.in_doubt(trial, started, lost, written, set(private)):
            name = self._shown(paths[0])
            self._isolation.discard(number, f"it may have written {name} for an old record")

    def _changes(self, trial: WatchedTrial) -> tuple[list[str], list[str]]:
        """The shared paths that it has changed, and the private ones."""
        private = trial.workspace.changes() if trial.workspace else []
        if trial.workspace and private:
            trial.size = trial.workspace.size(private)
            self._free_space = shutil.disk_usage(trial.workspace.folder).free
        return self._races.changes(trial), private

    async def _wait_for_earlier_trials(
        self, trial: WatchedTrial, shared: list[str], private: list[str]
    ) -> None:
        """They may yet change the same paths, and an accepted trial cannot run again."""
        count = self._races.evidence_needed(trial, shared)
        if private or (trial.workspace and trial.workspace.depends_on_order):
            await self._discard_if_outdated(trial, at_its_turn=False)
            count = None
        elif shared and trial.records:
            count = None
        elif count and await self._on_disk(self._races.has_updated_database, trial):
            return

        def may_go_on() -> bool:
            others = (each for each in self._trials.values() if each is not trial)
            return self._isolation.is_first(trial.number) or self._races.has_written(count, others)

        await self._isolation.wait(trial.number, may_go_on)

    async def _discard_if_it_lost_a_race(self, trial: WatchedTrial, has_failed: bool) -> None:
        """It runs again once for each path, and once for a failure that any path may explain."""
        number = trial.number
        if not self._watch.log.all_writers():
            return
        races = await self._disk_thread.call(lambda: [*self._races.lost(trial, has_failed)])
        races = [race for race in races if (number, race[0]) not in self._lost_races]
        is_unexplained = has_failed and not races and (number, None) not in self._lost_races
        if is_unexplained and (race := await self._disk_thread.call(self._races.suspect, trial)):
            self._lost_races.add((number, None))
            races = [race]
        if not races:
            return
        path, maker = races[0]
        self._lost_races.add((number, path))
        if maker and (making := self._isolation.transactions.get(maker.number)):
            await self._isolation.wait(number, lambda: not making.is_running)
        self._isolation.discard(number, f"another trial was changing {self._shown(path)}")
        await anyio.lowlevel.checkpoint()  # which ends the validation

    async def _discard_if_it_builds_on_another(self, trial: WatchedTrial, has_failed: bool) -> None:
        if not trial.looked_up:
            return
        if paths := await self._disk_thread.call(self._races.may_build_on, trial, has_failed):
            await self._isolation.turn(trial.number)
        if path := next(filter(partial(self._races.is_written_earlier, trial), paths), None):
            self._isolation.serialize(
                f"Trial {trial.number} looks for {self._shown(path)}, which an earlier trial "
                "writes. Trials now run one at a time. To run them side by side, let none use "
                "another's files."
            )
            self._isolation.discard(trial.number, f"it needs {self._shown(path)}")
            await anyio.lowlevel.checkpoint()  # which ends the validation

    def _loss(self, outcome: Outcome) -> float | None:
        if not outcome.values or len(outcome.values) > 1:
            return None
        return outcome.values[0] * (-1 if self._run.directions[0] == "maximize" else 1)

    async def _discard_if_outdated(self, trial: WatchedTrial, at_its_turn: bool) -> None:
        if (workspace := trial.workspace) is None:
            return
        outdated = await self._on_disk(workspace.outdated, at_its_turn)
        # Python lists the script's folder for each import, so a listing alone says little.
        glimpsed = workspace.glimpsed - self._overwritten_unseen
        if not at_its_turn:  # until a trial has found the file there, one may yet overwrite it
            glimpsed &= self._found
        if glimpsed and not outdated:
            outdated = await self._on_disk(workspace.appeared, glimpsed)
        if not outdated or trial.is_accepted or self._trials.get(trial.number) is not trial:
            return
        self._outdated += 1
        if trial.began > self._round_began:
            self._rounds, self._round_began = self._rounds + 1, time.monotonic()
        rewritten = [path for path in outdated if path in workspace.read]
        name = self._shown((rewritten or outdated)[0])
        if rewritten or (self._rounds > _MOST_ROUNDS and self._outdated >= self._completed):
            verb = "reads" if rewritten else "looks for"
            self._isolation.serialize(
                f"Trial {trial.number} {verb} {name}, which other trials write. Trials now run one "
                f"at a time. {OWN_PATHS}, or only append to the file, or use --private."
            )
        self._isolation.discard(trial.number, f"another trial has changed {name}")

    # ---- an attempt's end ----

    async def accept(self, attempt: Attempt, outcome: Outcome) -> None:
        if (trial := self._trials.get(attempt.number)) is None:
            return
        trial.is_accepted = True
        self._highest_accepted = max(self._highest_accepted, trial.number)
        self._completed += trial.is_complete
        self._races.accept(trial)
        workspace = trial.workspace if outcome.cause in _ENDED_BY_ITSELF else None
        try:
            changes = await self._on_disk(workspace.changes) if workspace else []
            written = set() if trial.is_alone else {*trial.writes, *changes}
            self._records.accept(trial, self._loss(outcome), written)
            if workspace:
                await self._commit(trial, workspace, changes)
        except OSError as error:
            raise RunFailed(
                f"The files of trial {trial.number} cannot be put in place: {one_line(error)}. "
                "Mend that, then resume."
            ) from None

    async def _commit(self, trial: WatchedTrial, workspace: Workspace, changes: list[str]) -> None:
        holders = self._isolation.record_holders
        kept = [path for path in changes if not self._records.is_superseded(trial, path, holders)]
        await self._on_disk(self._put_in_place, trial, workspace, kept)
        self._overwritten_unseen |= workspace.overwrote_unseen()
        self._found |= (found := workspace.found_roots() - self._found)
        if workspace.read and not changes:  # as with a download, which one trial has made for all
            self._are_roots_only_read |= self._writers_of_roots <= 1
        self._writers_of_roots += bool(changes)
        for other in [*self._trials.values()] if changes or found else ():
            can_wait = other.size and other.workspace and not other.workspace.depends_on_order
            if not (other.is_accepted or can_wait):
                await self._discard_if_outdated(other, at_its_turn=False)

    def _put_in_place(self, trial: WatchedTrial, workspace: Workspace, changes: list[str]) -> None:
        """A later trial may have been accepted before a path was known to be shared."""
        overwritten = set()
        for path in changes:
            rivals = self._watch.log.rivals(trial, path)
            later = [each for each in rivals if each.is_accepted and each.number > trial.number]
            if not later or is_folder(path) or workspace.has_only_appended(path):
                continue
            have_appended = all(each.writes[path].effects == {Effect.APPEND} for each in later)
            start = self._watch.appends.start_after(trial.number, path) if have_appended else None
            if workspace.builds_on(path) or (have_appended and start is None):
                raise RunFailed(out_of_order(trial.number, later[0].number, self._shown(path)))
            if start is None:
                overwritten.add(path)
            else:
                trees.append(Path(path), start, workspace.place(path))
        workspace.commit([path for path in changes if path not in overwritten])

    async def on_discard(self, attempt: Attempt) -> None:
        self._observer.attempts.pop(self._tokens.pop(attempt.number, ""), None)
        if trial := self._trials.get(attempt.number):
            await self._clashes.undo(trial)

    @contextmanager
    def around_tell(self, number: int, outcome: Outcome) -> Iterator[None]:
        if not self._has_callbacks:
            yield
            return
        lock = self._real_paths if self._watch.roots.paths else nullcontext()
        with self._watch.appends.by_the_script(), lock:
            yield

    def after_tell(self, number: int) -> None:
        self._observer.attempts.pop(self._tokens.pop(number, ""), None)
        if trial := self._trials.pop(number, None):
            trial.is_accepted = True  # or it was interrupted, and what it wrote stays as well
            self._watch.log.close(trial, oldest=min(self._opened.values()))
        self._opened.pop(number, None)
        if trial and (trial.writes or trial.workspace):
            self._disk_thread.submit(self._clear_up, trial)

    def _clear_up(self, trial: WatchedTrial) -> None:
        self._watch.appends.forget_accepted()
        trees.remove(trial.backups)

    async def after_run(self) -> None:
        if self._watch.abandoned.paths:
            await self._disk_thread.call(self._watch.abandoned.remove, "/")
