"""Observes each attempt's files, validates what it has read, and commits what it has written."""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import anyio

from gpusched._engine.attempt import Attempt
from gpusched._engine.protocols import Hook
from gpusched._features.files import trees
from gpusched._features.files.extension import OBSERVER
from gpusched._features.files.sharing.clashes import OWN_PATHS, Clashes
from gpusched._features.files.sharing.observer import Observer
from gpusched._features.files.sharing.races import lost_race, may_be_out_of_order
from gpusched._features.files.sharing.store import Store
from gpusched._features.files.sharing.watch import Clash, Watch, WatchedTrial
from gpusched._features.files.sharing.workspace import Workspace
from gpusched._model.errors import RunFailed, one_line
from gpusched._model.outcome import Outcome

if TYPE_CHECKING:
    from gpusched._study.parts import Parts

T = TypeVar("T")

_BEST_VALUE = "the study's best value"  # a record for a trial that asks the study for results
_ENDED_BY_ITSELF = None, "exception", "exit", "bad-value"  # its files are not half written
# Attempts start again when a file has come or gone. After so many rounds of that, and with more
# attempts discarded than accepted, trials take turns.
_MOST_ROUNDS = 4
_LEAST_WAIT = 2.0  # seconds, for earlier trials to show whether they write a trial's files too


class SharedFiles(Hook):
    def __init__(
        self,
        parts: "Parts",
        observer: Observer,
        watch: Watch,
        clashes: Clashes,
        store: Store,
        shown: Callable[[str], str],
        has_callbacks: bool,
    ) -> None:
        self._isolation, self._recorder = parts.isolation, parts.recorder
        self._run, self._folder = parts.recorder.summary, parts.recorder.folder
        self._disk_thread, self._shown = parts.disk_thread, shown
        self._observer, self._watch, self._clashes, self._store = observer, watch, clashes, store
        self._trials, self._has_callbacks = clashes.trials, has_callbacks
        self._tokens: dict[int, str] = {}
        self._opened: dict[int, float] = {}  # when each open trial first began
        self._first: int | None = None
        self._highest_accepted = -1
        self._completed: set[int] = set()
        self._are_roots_only_read = False
        self._overwritten_unseen: set[str] = set()
        self._found: set[str] = set()  # the private paths that an accepted trial began with
        self._lost_races: set[tuple[int, str]] = set()
        self._outdated, self._rounds, self._round_began = 0, 0, 0.0
        # The records, for the question whose version stays.
        self._holders: dict[str, int] = {}
        self._broken_at: dict[str, float] = {}
        self._best: list[tuple[float, float, int]] = []  # when it was set, the loss, the trial
        self._in_doubt: dict[int, list[str]] = {}  # the files for which a trial is run again

    async def _on_disk(self, function: Callable[..., T], *arguments: object) -> T:
        def locked() -> T:
            with self._store.lock:
                return function(*arguments)

        return await self._disk_thread.call(locked)

    async def during_run(self) -> None:
        await self._clashes.resolve_all()

    # ---- an attempt's start ----

    async def before_attempt(self, attempt: Attempt) -> None:
        await self._clashes.until_quiet()
        number, is_alone = attempt.number, self._isolation.is_serial
        self._first = number if self._first is None else self._first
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
        if trial.workspace or may_be_discarded or self._highest_accepted > number:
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
        trial.records = frozenset(attempt.records)
        attempt.provisional |= trial.workspace is not None or self._must_wait(trial)

    def _must_wait(self, trial: WatchedTrial) -> bool:
        """Only the first trial's end shows whether trials build on each other's files."""
        is_early = self._first in self._opened and self._first != trial.number
        return is_early and not trial.is_alone and may_be_out_of_order(trial, self._watch.log)

    async def validate(self, attempt: Attempt, outcome: Outcome) -> None:
        if (trial := self._trials.get(attempt.number)) is None:  # it never started
            return
        trial.records = self._records_of(attempt, outcome)
        if trial.writes and not trial.is_alone:
            for path, rivals in await self._on_disk(self._watch.log.changed_in_place, trial):
                self._clashes.add(Clash(trial, path, rivals, has_happened=True))
        if attempt.provisional and self._must_wait(trial):
            with anyio.move_on_after(max(_LEAST_WAIT, time.monotonic() - trial.began)):
                await self._isolation.turn(trial.number)
        await self._clashes.until_resolved(trial)
        await self._discard_if_it_lost_a_race(trial, attempt, outcome)
        if not (workspace := trial.workspace) or trial.is_alone:
            return
        changes = await self._on_disk(workspace.changes) if trial.records else []
        if workspace.depends_on_order or any(self._rules(trial, path) != 1 for path in changes):
            await self._discard_if_outdated(trial, at_its_turn=False)
            await self._isolation.turn(trial.number)
        await self._discard_if_outdated(trial, at_its_turn=True)
        started = self._run.trials[trial.number].attempts[-1].started
        if any(self._broken_at.get(name, 0) > started for name in trial.records):
            self._run_again_if_in_doubt(trial, changes)

    async def _discard_if_it_lost_a_race(
        self, trial: WatchedTrial, attempt: Attempt, outcome: Outcome
    ) -> None:
        watch, transactions = self._watch, self._isolation.transactions
        if trial.is_alone or not (watch.log.all_writers() or watch.roots.paths):
            return
        error = outcome.message + attempt.ended.output_tail if outcome.cause else ""
        found = await self._disk_thread.call(lost_race, trial, error, watch.log, watch.appends)
        # Those that it raced with may have been discarded and undone by now.
        shared = set(watch.roots.paths).difference(trial.workspace.roots if trial.workspace else ())
        named = ((root, None) for root in sorted(shared) if os.path.basename(root) in error)
        found = found or next(named, None)
        if found is None or (trial.number, found[0]) in self._lost_races:
            return
        path, maker = found
        self._lost_races.add((trial.number, path))
        if maker and (making := transactions.get(maker.number)):
            await self._isolation.wait(trial.number, lambda: not making.is_running)
        self._isolation.discard(trial.number, f"another trial was making {self._shown(path)}")

    def _records_of(self, attempt: Attempt, outcome: Outcome) -> frozenset[str]:
        records = frozenset(attempt.records)
        if attempt.read_results and (loss := self._loss(outcome)) is not None:
            started = self._run.trials[attempt.number].attempts[-1].started
            if all((loss, attempt.number) < best[1:] for best in self._best if best[0] < started):
                return records | {_BEST_VALUE}
        return records

    def _loss(self, outcome: Outcome) -> float | None:
        if not outcome.values or len(outcome.values) > 1:
            return None
        return outcome.values[0] * (-1 if self._run.directions[0] == "maximize" else 1)

    def _rules(self, trial: WatchedTrial, path: str) -> int:
        return len(self._store.history(trial, path).rules_with(trial.records))

    def _run_again_if_in_doubt(self, trial: WatchedTrial, changes: list[str]) -> None:
        """It has set a record that was out of date. A second run shows what that made it write."""
        contested = (path for path in changes if self._store.history(trial, path).writers)
        if paths := [path for path in contested if self._rules(trial, path) != 1]:
            self._in_doubt[trial.number] = paths
            reason = (
                f"it may have written {self._shown(paths[0])} for a record that was out of date"
            )
            self._isolation.discard(trial.number, reason)

    async def _discard_if_outdated(self, trial: WatchedTrial, at_its_turn: bool) -> None:
        workspace = trial.workspace
        assert workspace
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
        if rewritten or (self._rounds > _MOST_ROUNDS and self._outdated >= len(self._completed)):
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
        self._note_accepted(trial, outcome)
        try:
            if trial.workspace and outcome.cause in _ENDED_BY_ITSELF:
                await self._commit(trial, trial.workspace, outcome)
            elif trial.is_alone and trial.writes:
                await self._on_disk(self._store.adopt, trial, self._holders)
        except OSError as error:
            raise RunFailed(
                f"The files of trial {trial.number} cannot be put in place: {one_line(error)}. "
                "Mend that, then resume."
            ) from None

    def _note_accepted(self, trial: WatchedTrial, outcome: Outcome) -> None:
        number, now = trial.number, time.time()
        trial.is_accepted = True
        self._highest_accepted = max(self._highest_accepted, number)
        if outcome.state == "COMPLETE":
            self._completed.add(number)
        loss = self._loss(outcome)
        if loss is not None and not (self._best and self._best[-1][1:] < (loss, number)):
            self._best.append((now, loss, number))
        holders = dict(self._isolation.record_holders)
        if self._best:
            holders[_BEST_VALUE] = self._best[-1][2]
        self._broken_at |= {name: now for name, _ in holders.items() - self._holders.items()}
        self._holders = holders

    async def _commit(self, trial: WatchedTrial, workspace: Workspace, outcome: Outcome) -> None:
        changes = await self._on_disk(self._store.commit, trial, workspace, self._holders)
        for path in set(self._in_doubt.pop(trial.number, ())).difference(changes):
            if outcome.state == "COMPLETE":
                self._store.histories[path].note_skipped(trial.records)
        self._overwritten_unseen |= workspace.overwrote_unseen()
        self._found |= (found := workspace.found_roots() - self._found)
        if workspace.read and not changes:  # as with a download, which one trial has made for all
            histories = self._store.histories.values()
            self._are_roots_only_read |= all(len(each.writers) == 1 for each in histories)
        for other in [*self._trials.values()] if changes or found else ():
            if other.workspace and not other.is_accepted:
                await self._discard_if_outdated(other, at_its_turn=False)

    async def on_discard(self, attempt: Attempt) -> None:
        self._observer.attempts.pop(self._tokens.pop(attempt.number, ""), None)
        if trial := self._trials.get(attempt.number):
            await self._clashes.undo(trial)

    @contextmanager
    def around_tell(self, number: int, outcome: Outcome) -> Iterator[None]:
        with ExitStack() as stack:
            if self._has_callbacks:
                stack.enter_context(self._watch.appends.by_the_script())
                stack.enter_context(self._store.showing(number))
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
        with self._store.lock:
            self._store.release(trial.number)

    async def after_run(self) -> None:
        if self._watch.abandoned.paths:
            await self._disk_thread.call(self._watch.abandoned.remove, "/")
        if self._store.histories:
            doubtful = await self._on_disk(self._store.close, self._completed)
            for path, last in doubtful.items():
                self._recorder.warn(
                    f"Every trial wrote {self._shown(path)}, and it holds the best one's version. "
                    f"The last one's is {self._shown(os.fspath(last))}."
                )
