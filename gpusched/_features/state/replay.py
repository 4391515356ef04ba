"""Makes the changes in a log in this process, in the order of the trials' numbers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpusched._features.state import changes, pickling
from gpusched._features.state.changes import Change, Op
from gpusched._features.state.deltas import CannotCarry
from gpusched._features.state.log import Accepted, ChangeLog, Delta
from gpusched._model.errors import one_line
from gpusched._record.relocation import Move
from gpusched._worker.objects.snapshot import Snapshot


class Replay:
    def __init__(self, snapshot: Snapshot, log: ChangeLog, moves: Sequence[Move] = ()) -> None:
        self.snapshot, self.log, self._moves = snapshot, log, moves
        self._done: set[tuple[str, int]] = set()
        self._loaded: dict[str, list[list[Change]]] = {}

    def catch_up(
        self, is_wanted: Callable[[Accepted, Delta], bool], plain_only: bool = False
    ) -> None:
        """Raises CannotCarry. With `plain_only` it ends at the first entry that is not plain."""
        for file in self.log.dropped.intersection(self._loaded):
            del self._loaded[file]
            self.snapshot.remove_root(file)
        touched: dict[int, Any] = {}
        for entry in sorted(self.log.entries, key=lambda each: each.order):
            new = (each for each in self.log.live(entry) if each.key not in self._done)
            deltas = [each for each in new if is_wanted(entry, each)]
            if plain_only and not all(
                d.is_plain and self._loaded.keys() >= {*d.needs} for d in deltas
            ):
                break
            touched |= {id(each.owner): each.owner for each in self._apply(deltas)}
        self.snapshot.refresh(touched.values())

    def _apply(self, deltas: list[Delta]) -> list[Change]:
        made: list[tuple[Change, Delta]] = []
        try:
            for delta in deltas:
                made += ((change, delta) for change in self._load(delta.file)[delta.index])
            # Where two names lead to one place, a plain value overrides the sum.
            for change, delta in sorted(made, key=lambda pair: pair[0].op is not Op.ADD):  # noqa: B007
                changes.apply(change)
        except Exception as error:
            reason = f"its stored value cannot be loaded ({one_line(error)})"
            raise CannotCarry(delta.label, delta.site, reason) from error
        for delta in deltas:
            self._loaded[delta.file][delta.index] = []
        self._done.update(delta.key for delta in deltas)
        return [change for change, _ in made]

    def _load(self, file: str) -> list[list[Change]]:
        if file not in self._loaded:
            with open(self.log.folder / file, "rb") as stream:
                self._loaded[file] = pickling.load(stream, self._find, self._moves)
            self.snapshot.add_root(file, changes.sent_values(self._loaded[file]))
        return self._loaded[file]

    def _find(self, address: Any) -> Any:
        if str(root := address[0][1]).endswith(".pickle"):
            self._load(root)
        return self.snapshot.find(address)

    def note_made_here(self, deltas: Iterable[Delta], values: dict[str, tuple[Any, ...]]) -> None:
        """Takes note of changes that this process has made itself."""
        self._done.update(delta.key for delta in deltas)
        for file, sent in values.items():
            self._loaded[file] = []
            self.snapshot.add_root(file, sent)
