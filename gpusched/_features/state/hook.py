"""In the scheduler: accepts or discards each attempt's changes to the script's variables."""

import math
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from gpusched._engine.attempt import Attempt
from gpusched._engine.protocols import Hook
from gpusched._features.state import (
    conflicts,
    environment,
    forecast,
    gpu_values,
    results,
)
from gpusched._features.state.callbacks import CallbackWatch
from gpusched._features.state.conflicts import EXCLUSIVE, Finding
from gpusched._features.state.deltas import CannotCarry, cannot_carry, show_site
from gpusched._features.state.extension import (
    VIEW,
    Variables,
    VariablesExtension,
    View,
    catch_up_in_rank,
)
from gpusched._features.state.log import (
    COMPARED,
    Accepted,
    Delta,
    Dropped,
    Form,
    Manifest,
    Sweeper,
    private,
)
from gpusched._features.state.replay import Replay
from gpusched._features.state.study_attrs import StudyAttrsHook
from gpusched._model.assignment import RANK_SET_UP
from gpusched._model.errors import RunFailed, one_line
from gpusched._model.outcome import Outcome
from gpusched._study.parts import Parts
from gpusched._worker import environ

if TYPE_CHECKING:
    from gpusched._api.search import Search


@contextmanager
def tracking_variables(search: "Search") -> Iterator[Callable[[Parts], Hook]]:
    work = search.work
    gpu_values.leave_gpu()
    variables = Variables(work.objective, work.snapshot)
    work.extensions.append(extension := VariablesExtension(work.objective, variables))
    work.between_trials.append(extension.advance)
    search.program_state[results.STORED] = True
    callbacks = CallbackWatch(variables, search.hooks.callbacks)

    def make_hook(parts: Parts) -> Hook:
        parts.scheduler.hooks.append(StudyAttrsHook(parts))  # It waits before others validate.
        return VariablesHook(variables, callbacks, parts)

    yield make_hook


@dataclass
class _Start:
    """What an attempt began with, and what it has sent."""

    view: View
    entries: int
    manifest: Manifest | None = None  # once its objective has ended
    recheck: Callable[[], None] | None = None  # set while it is valid, but not yet accepted


@dataclass
class _OpenTrial:
    order: int  # where its changes go in the log
    overtaken_by: int | None = None  # a later trial that has been accepted
    is_seen_by_callbacks: bool = False
    from_callbacks: Sequence[Accepted] = ()


class VariablesHook(Hook):
    def __init__(self, variables: Variables, callbacks: CallbackWatch, parts: Parts) -> None:
        self._variables, self._callbacks = variables, callbacks
        self._recorder, self._isolation = parts.recorder, parts.isolation
        self._study_thread, self._disk_thread = parts.study_thread, parts.disk_thread
        call = self._recorder.summary.calls[-1].started.call
        self._log = results.new_log(self._recorder.folder, call)
        self._replay, self._sweeper = Replay(variables.snapshot, self._log), Sweeper(self._log)
        self._starts: dict[int, _Start] = {}
        self._changed_by: dict[str, int] = {}  # for exclusive changes, the index of the last entry
        self._open: dict[int, _OpenTrial] = {}
        self._unread: set[str] = set()  # variables with changes that trials have not loaded
        self._also_read: frozenset[str] = frozenset()
        self._needless: deque[tuple[int, str]] = deque()  # files, with the log's size then
        self._fail = parts.scheduler.fail
        self._environment: dict[str, str] = {}  # the digests of the variables that trials have set
        self._told = 0
        for change in forecast.expected_changes(variables):
            # An attempt that is bound to be discarded would only waste its GPU and litter files.
            self._isolation.expect(change, alone=change == forecast.IN_EVERY_TRIAL)
        if callbacks.need_order:
            self._isolation.expect(forecast.AT_ANY_TIME)

    # ---- an attempt's start ----

    async def before_attempt(self, attempt: Attempt) -> None:
        number, log = attempt.number, self._log
        if self._isolation.is_serial and self._callbacks.may_write:
            await self._isolation.turn(number)  # another hook may be holding up the last `tell`
        if attempt.index:
            self._forget_attempt(number, attempt.index - 1)
        lowest = min(self._isolation.open_trials)
        # After a resume, a queued trial may start after a higher one, and must then build on it.
        last = max((log.entries[index].order for index in self._changed_by.values()), default=0)
        order = self._open.setdefault(number, _OpenTrial(max(number, last))).order
        view = View(
            number, attempt.index, str(log.folder), log.size, order, lowest, self._also_read
        )
        self._starts[number] = _Start(view, len(log.entries))
        attempt.variables[VIEW] = msgspec.json.encode(view).decode()
        if self._environment:
            attempt.variables[environ.CHANGED] = "1"
        if log.size and len(attempt.grant.gpus) != 1:
            attempt.variables[RANK_SET_UP] = set_up = str(log.folder / "rank")
            if not os.path.exists(set_up):
                with open(set_up, "wb", opener=private) as file:
                    pickle.dump(catch_up_in_rank, file)

    async def on_discard(self, attempt: Attempt) -> None:
        self._starts.pop(attempt.number, None)

    def _forget_attempt(self, number: int, index: int) -> None:
        was_resized = self._recorder.summary.trials[number].attempts[index].resized
        if was_resized and self._log.manifest(number, index).exists():
            text = "Your variables get only what a trial changes after its last change of GPUs."
            self._recorder.warn(text)
        self._disk_thread.submit(self._log.delete, f"{number}-{index}-*")

    # ---- its end ----

    def on_result(self, attempt: Attempt) -> None:
        manifest = self._manifest(attempt)
        attempt.records = {each.record[0] for each in manifest.deltas if each.record}
        is_open = self._isolation.keeps_order or manifest != Manifest() or self._unseen(attempt)
        attempt.provisional |= bool(is_open)

    def _manifest(self, attempt: Attempt) -> Manifest:
        """Empty unless the objective has ended by itself, and has changed something."""
        if (start := self._starts.get(attempt.number)) is None:
            return Manifest()
        if start.manifest is None:
            # A rank's result may come before rank 0 has written its manifest.
            start.manifest = Manifest() if len(attempt.grant.gpus) < 2 else None
            with suppress(FileNotFoundError, msgspec.DecodeError):  # it was killed while it wrote
                text = self._log.manifest(attempt.number, attempt.index).read_bytes()
                start.manifest = msgspec.json.decode(text, type=Manifest)
        return start.manifest or Manifest()

    def _unseen(self, attempt: Attempt) -> conflicts.Unseen:
        if (start := self._starts.get(attempt.number)) is None:
            return []
        entries, order = self._log.entries, start.view.order
        earlier = entries[: start.entries] if attempt.index else ()
        later = [entry for entry in earlier if entry.order > order and entry.attempt is not None]
        return [(e, d) for e in [*later, *entries[start.entries :]] for d in self._log.unvoided(e)]

    async def validate(self, attempt: Attempt, outcome: Outcome) -> None:
        number, isolation, manifest = attempt.number, self._isolation, self._manifest(attempt)
        own = manifest.deltas
        self._refuse_what_is_lost(manifest)
        exclusive = [each for each in own if conflicts.is_exclusive(each, attempt.read_results)]
        if (start := self._starts.get(number)) is None:
            return
        self._learn_from(start, exclusive)
        trial = self._open[number]
        trial.is_seen_by_callbacks = any(self._callbacks.may_see(each, number) for each in own)
        if any(each.form in (Form.EXCLUSIVE, Form.ASSIGNED) for each in own):
            isolation.expect(forecast.AT_ANY_TIME)
        is_ordered = exclusive or any(each.is_exact or each.form in COMPARED for each in own)
        if is_ordered or isolation.keeps_order or trial.is_seen_by_callbacks:
            await isolation.turn(number)
        self._refuse_what_is_late(number, own)

        def check() -> None:
            unseen = self._unseen(attempt)
            void = conflicts.voids(number, own, unseen)
            attempt.lost_records = {d.record[0] for d in own if d.record and d.key in void}
            if found := conflicts.disagreement(own, unseen, attempt.read_results):
                self._discard(number, *found)
            elif lost := [each.label for each in own if each.is_exact and each.key in void]:
                isolation.discard(number, f"an earlier trial has a better `{lost[0]}`")

        check()
        start.recheck = check  # another hook may hold the attempt while others are accepted
        if unread := {d.label for d in own if d.form in EXCLUSIVE} & self._unread:
            self._also_read |= unread
            self._unread -= unread
            isolation.discard(number, f"it needs what earlier trials did to `{min(unread)}`")

    def _learn_from(self, start: _Start, exclusive: list[Delta]) -> None:
        """Tells a variable that changes once from one that every trial changes."""
        seen = {label for label, index in self._changed_by.items() if index < start.entries}
        others = (each.manifest for each in self._starts.values() if each is not start)
        theirs = [delta for manifest in filter(None, others) for delta in manifest.deltas]
        for delta in (each for each in exclusive if each.form is Form.EXCLUSIVE):
            rivals = (d for d in theirs if (d.label, d.form) == (delta.label, delta.form))
            if delta.label in seen or any(each.digest != delta.digest for each in rivals):
                self._serialize(delta)

    def _refuse_what_is_lost(self, manifest: Manifest) -> None:
        if manifest.obstacle:
            raise RunFailed(manifest.obstacle)
        for delta in manifest.deltas:
            if delta.left_behind and results.is_used_by_script(delta.label, self._variables):
                raise RunFailed(delta.left_behind)
            if self._has_other_nodes() and results.is_used_by_script(delta.label, self._variables):
                reason = "each node runs the script, and would have only its own trials' changes"
                raise RunFailed(cannot_carry(delta.label, delta.site, reason))

    def _refuse_what_is_late(self, number: int, own: tuple[Delta, ...]) -> None:
        """The study cannot take back the result of a trial that should have seen the change."""
        first = (d for d in own if d.form is not Form.FILLED or d.label not in self._changed_by)
        late = [each for each in first if each.form in (*EXCLUSIVE, Form.ASSIGNED)]
        if late and (later := self._open[number].overtaken_by) is not None:
            raise RunFailed(
                f"Trial {number} was the first to change `{late[0].label}`"
                f"{show_site(late[0].site)}, but trial {later} has been recorded "
                "already without that change. Resume the run, and the trial runs again after the "
                "others. To avoid this, make the object in the objective."
            )

    def _has_other_nodes(self) -> bool:
        folder = self._recorder.folder
        return folder.is_shared and len(folder.nodes()) > 1

    def _discard(self, number: int, finding: Finding, delta: Delta) -> None:
        if finding is Finding.CONFLICT:
            self._serialize(delta)
        elif not self._isolation.is_serial:
            changed = f"`{delta.label}`{show_site(delta.site)}"
            text = f"A trial has changed {changed}, so those that ran beside it run again."
            self._recorder.say(text, warning=False, topic="stale variables")
        self._isolation.discard(number, f"another trial changed `{delta.label}`")

    def _serialize(self, delta: Delta) -> None:
        self._isolation.serialize(
            f"Trials run one at a time from now on, since each depends on what others do to "
            f"`{delta.label}`{show_site(delta.site)}. To use all GPUs, make it a local variable, "
            "or only append to a list, and read that after optimize. With --discard-state, trials "
            "change no variable."
        )

    async def accept(self, attempt: Attempt, outcome: Outcome) -> None:
        number, own = attempt.number, self._manifest(attempt).deltas
        if start := self._starts.get(number):
            start.recheck = None
        order = self._open[number].order if number in self._open else number
        for earlier in (each for each in self._open.values() if each.order < order):
            earlier.overtaken_by = number
        if own:
            voids = conflicts.voids(number, own, self._unseen(attempt))
            assigned = (each for each in own if each.form is Form.ASSIGNED)
            voids |= {d.key for d in assigned if self._environment.get(d.label) == d.digest}
            self._write(Accepted(number, attempt.index, order, own, tuple(sorted(voids))))
            self._disk_thread.submit(self._log.manifest(number, attempt.index).unlink)
        if not any(each.form in EXCLUSIVE for each in own):
            self._isolation.settle(forecast.IN_EVERY_TRIAL)

    def _write(self, entry: Accepted) -> None:
        self._log.write(entry)
        holders = self._isolation.record_holders
        for delta in self._log.live(entry):
            self._isolation.settle(delta.label)
            if delta.label.startswith(environment.LABEL):
                self._environment[delta.label] = delta.digest
            if delta.record:
                holder = holders.get(delta.record[0], -1)
                has_lost = any(file.startswith(f"{holder}-") for file, _ in entry.voids)
                holders[delta.record[0]] = entry.number if has_lost else max(holder, entry.number)
            if not (delta.is_read or delta.label in self._also_read):
                self._unread.add(delta.label)
                self._isolation.may_discard_lone_attempts = True
            if (
                entry.attempt is None
                and delta.form in EXCLUSIVE
                and delta.label in self._changed_by
            ):
                self._serialize(delta)
            if delta.form in EXCLUSIVE:
                self._changed_by[delta.label] = len(self._log.entries) - 1
            if delta.form is Form.EXCLUSIVE:
                self._isolation.expect(forecast.AT_ANY_TIME)
                for number in self._starts.keys() - {entry.number}:
                    self._discard(number, Finding.STALE, delta)  # It began with an older value.
        for recheck in [*filter(None, (start.recheck for start in self._starts.values()))]:
            recheck()

    # ---- its callbacks ----

    async def before_tell(self, number: int, outcome: Outcome) -> None:
        self._open.setdefault(number, _OpenTrial(number))  # It may never have had an attempt.

    @contextmanager
    def around_tell(self, number: int, outcome: Outcome) -> Iterator[None]:
        if not self._callbacks.is_needed:
            yield
            return
        trial = self._open[number]
        catch_up = trial.is_seen_by_callbacks
        try:
            with self._callbacks.watching(number, self._replay, catch_up) as entries:
                trial.from_callbacks = entries
                yield
        except CannotCarry as obstacle:
            raise RunFailed(str(obstacle)) from None

    def after_tell(self, number: int) -> None:
        self._starts.pop(number, None)
        trial = self._open.pop(number)
        self._told += 1
        if self._told == forecast.FIRST_TRIALS:
            self._isolation.settle(forecast.BY_A_LIBRARY)
        try:
            for entry in trial.from_callbacks:
                self._write(entry)
            self._drop_needless_files(self._isolation.open_trials - {number})
        except OSError as error:
            self._recorder.on_error(error)

    def _drop_needless_files(self, open_trials: set[int]) -> None:
        """Attempts that run now may still refer to such a file, and the next ones may load it."""
        log, lowest_open = self._log, min(open_trials, default=math.inf)
        oldest = min((start.view.size for start in self._starts.values()), default=math.inf)
        self._needless += ((log.size, file) for file in self._sweeper.needless_files(lowest_open))
        while self._needless and self._needless[0][0] <= oldest:
            _, file = self._needless.popleft()
            if file in log.dropped:
                self._study_thread.post(partial(log.delete, file))
            elif not self._sweeper.is_needed(file):
                log.write(Dropped(file))
                self._needless.append((log.size, file))

    async def after_run(self) -> None:
        recorder = self._recorder
        if recorder.missing:
            return
        try:
            await self._study_thread.call(
                results.finish, self._replay, recorder.folder, recorder.summary
            )
        except CannotCarry as obstacle:
            self._fail(RunFailed(str(obstacle)))
        except Exception as error:
            self._fail(RunFailed(f"Your variables could not be brought back: {one_line(error)}"))
