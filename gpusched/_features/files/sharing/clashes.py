"""Resolves clashes on shared paths: makes the path private, and undoes the discarded attempts."""

import os
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import anyio

from gpusched._features.files import trees
from gpusched._features.files.redirection import obstacle
from gpusched._features.files.sharing.roots import numbered_part
from gpusched._features.files.sharing.undo import undo
from gpusched._features.files.sharing.watch import Clash, Watch, WatchedTrial
from gpusched._features.files.sharing.writes import Writer
from gpusched._tracing.syscalls import Effect

if TYPE_CHECKING:
    from gpusched._study.parts import Parts

OWN_PATHS = (
    "To run them side by side, give each trial a path of its own, such as one in "
    "gpusched.current().dir or {trial_dir}"
)
_MOST_ROOTS = 10  # each costs a restart
_RACE_SECONDS = 10.0  # between two programs that take the same "next free" name
# A rival may go on for a moment, since it is likely to be saving further files.
_GRACE_SECONDS, _GRACE_SHARE = 0.5, 0.02


def out_of_order(number: int, later: int, path: str) -> str:
    return (
        f"Trials {number} and {later} both change {path}, and trial {later} has ended before trial "
        f"{number} came to it, so the file cannot be what plain Python would leave. {OWN_PATHS}. "
        "Or run one trial at a time. With resume, the search goes on from the file as it is."
    )


def _has_changed(writer: Writer, is_private: Callable[[str], object]) -> bool:
    writes = (write for path, write in [*writer.writes.items()] if is_private(path))
    return any(write.effects != {Effect.MAKE_FOLDER} for write in writes)


class Clashes:
    """All is called on the event loop."""

    def __init__(self, parts: "Parts", watch: Watch, shown: Callable[[str], str]) -> None:
        self.trials: dict[int, WatchedTrial] = {}  # the open ones
        self.are_roots_needed = False  # a trial without versions has written one
        self.can_observe = True
        self.overtaken: dict[int, str] = {}  # why each of these trials cannot run again
        self._isolation, self._recorder = parts.isolation, parts.recorder
        self._changed, self._disk_thread = parts.pool.changed, parts.disk_thread
        self._watch, self._shown = watch, shown
        self._pending: list[Clash] = []
        self._to_undo: list[WatchedTrial] = []
        self._undoing = anyio.Lock()
        self._raced: dict[int, set[str]] = {}  # the names that each trial has lost to another
        self._roots_added = 0

    def add(self, clash: Clash) -> None:
        self._pending.append(clash)
        self._changed.notify()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.next_notice().wait()

    async def until_resolved(self, trial: WatchedTrial) -> None:
        def involves_it(clash: Clash) -> bool:
            return trial is clash.trial or trial in clash.rivals

        if self._pending:
            self._changed.notify()  # a rival's end cuts its grace short
            await self._until(lambda: not any(map(involves_it, self._pending)))

    async def until_quiet(self) -> None:
        """Waits until the real paths hold no work of a discarded attempt."""
        await self._until(lambda: not (self._pending or self._discarded()))

    def _discarded(self) -> list[WatchedTrial]:
        transactions = self._isolation.transactions
        numbers = (n for n, transaction in transactions.items() if transaction.conflict)
        return [trial for n in numbers if (trial := self.trials.get(n)) and trial.writes]

    def _is_running(self, writer: Writer) -> bool:
        transaction = self._isolation.transactions.get(writer.number)
        return transaction is not None and transaction.is_running and not writer.is_accepted

    async def resolve_all(self) -> None:
        while True:
            await self._until(lambda: self._pending)
            clash = self._pending[0]
            transaction = self._isolation.transactions.get(clash.trial.number)
            is_current = self.trials.get(clash.trial.number) is clash.trial
            if is_current and transaction and not transaction.conflict:
                await self._resolve(clash)
            self._pending.remove(clash)
            self._changed.notify()

    async def _resolve(self, clash: Clash) -> None:
        path, number, roots = clash.path, clash.trial.number, self._watch.roots
        if path is None:
            self.can_observe = False
            self._isolation.serialize(
                "The files that trials write cannot be observed here, so trials run one at a time. "
                "If no two trials write one path, --shared / runs them side by side."
            )
            self._isolation.discard(number, "its writes cannot be observed")
            return
        reason = f"another trial writes {self._shown(path)} too"
        later = [each.number for each in clash.rivals if each.is_accepted and each.number > number]
        is_serial = self._isolation.is_serial and not later
        if roots.around(path):
            self.are_roots_needed = True
        elif not (is_serial or self._is_race_for_a_name(clash, path)):
            await self._make_private(clash, path)
            if later and not roots.around(path):
                self.overtaken[number] = out_of_order(number, later[0], self._shown(path))
            sharers = [clash.trial, *self._may_have_read()]
            for trial in [*sharers, *self._watch.appends.mixed_with(sharers)]:
                self._isolation.discard(trial.number, reason)
        self._isolation.discard(number, reason)
        for rival in clash.rivals if clash.has_happened else ():
            self._isolation.discard(rival.number, reason)

    def _is_race_for_a_name(self, clash: Clash, path: str) -> bool:
        """Whether the trial may take another name if it starts again, as with `run3` and `run4`."""
        lost = self._raced.setdefault(clash.trial.number, set())
        name = numbered_part(path, clash.rivals)
        if name is None or name in lost or len(lost) > len(self.trials) or clash.is_removal:
            return False
        lost.add(name)
        recently = time.monotonic() - _RACE_SECONDS
        writes = [rival.writes[name] for rival in clash.rivals if name in rival.writes]
        return any(write.before is None and write.at > recently for write in writes)

    async def _make_private(self, clash: Clash, path: str) -> None:
        others = sorted(rival.number for rival in clash.rivals)
        pair = sorted([*others[:1], clash.trial.number])
        who = f"Trials {pair[0]} and {pair[1]} both" if others else "Several trials"
        if why := await self._disk_thread.call(obstacle):
            why = f"they cannot have a version each, since {why}"
        elif self._roots_added >= _MOST_ROOTS:
            why = "ever more paths clash"
        else:
            with anyio.move_on_after(
                _GRACE_SECONDS + _GRACE_SHARE * (time.monotonic() - clash.trial.began)
            ):
                await self._until(lambda: not any(map(self._is_running, clash.rivals)))
            if root := await self._disk_thread.call(self._watch.roots.add, path, clash.rivals):
                self._roots_added += 1
                text = f"{who} write {self._shown(path)}, so each trial gets its own version of "
                text += "it" if root == path else self._shown(root)
                self._recorder.say(f"{text}. The open trials start again.", warning=False)
                return
            why = "it holds too much to give each a version"
        self._isolation.serialize(
            f"{who} write {self._shown(path)}, and {why}. Trials now run one at a time. "
            f"{OWN_PATHS}."
        )

    def _may_have_read(self) -> list[WatchedTrial]:
        """The open trials that had a path while it was shared: all, unless one had it to itself."""
        around = self._watch.roots.around
        writers = [each for each in self._watch.log.all_writers() if _has_changed(each, around)]

        def can_stand(trial: WatchedTrial) -> bool:
            has_ended = self._isolation.is_first(trial.number) and not self._is_running(trial)
            return has_ended and not any(map(trial.overlaps, writers))

        return [each for each in self.trials.values() if not can_stand(each)]

    async def undo(self, trial: WatchedTrial) -> None:
        """Waits for the others that are being discarded, since their writes may lie between."""
        self._to_undo.append(trial)
        self._changed.notify()
        await self._until(
            lambda: trial not in self._to_undo or set(self._discarded()) <= set(self._to_undo)
        )
        async with self._undoing:
            batch = self._to_undo.copy()
            try:
                lost = await self._disk_thread.call(self._undo, batch) if batch else []
            finally:
                self._to_undo = [each for each in self._to_undo if each not in batch]
                for each in batch:
                    del self.trials[each.number]
                self._changed.notify()
        for path in lost:
            self._recorder.warn(
                f"{self._shown(path)} keeps what a discarded attempt wrote there, since that "
                "cannot be told from the work of others. The trial may write it twice."
            )

    def _undo(self, batch: list[WatchedTrial]) -> list[str]:
        watch, lost = self._watch, []
        if written := [trial for trial in batch if trial.writes]:
            cut_lines = self._recorder.folder.trial(written[0].number) / "discarded.txt"
            lost = undo(written, watch.log, watch.abandoned) + watch.appends.cut(written, cut_lines)
            is_all = len(batch) == len(self.trials)
            numbers = {trial.number for trial in written}
            for path in watch.abandoned.paths.copy():
                is_own = numbers.intersection(map(int, re.findall(r"\d+", os.path.basename(path))))
                if is_all or is_own or watch.roots.around(path):
                    watch.abandoned.remove(path)
        for trial in batch:
            watch.log.forget(trial)
            trees.remove(trial.backups)
            if trial.workspace:
                trees.remove(trial.workspace.folder)
        return [path for path in lost if os.path.lexists(path)]
