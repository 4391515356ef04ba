"""In the script's process: takes in each trial's changes, and offers the result to later trials."""

import os
import pickle
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy
import optuna

from gpusched._engine.mailbox import Notifier
from gpusched._engine.protocols import Hook
from gpusched._features.state import changes, gpu_values
from gpusched._features.state.changes import Changed, InPlace
from gpusched._features.state.editions import Edition, OpenFile, Publisher
from gpusched._features.state.extension import (
    CHANGES,
    CURRENT,
    SAVE_IT,
    STUDY,
    StateExtension,
    cannot_come_home,
)
from gpusched._features.state.graph import MOST_EDITED_OBJECTS, Node
from gpusched._features.state.merging import Author, Merger, merit_of
from gpusched._features.state.reach import Reach
from gpusched._features.state.resume import note_changed
from gpusched._features.state.shapes import Shape
from gpusched._model.assignment import RANK_SET_UP
from gpusched._model.errors import one_line
from gpusched._model.outcome import Outcome
from gpusched._record.recorder import Recorder
from gpusched._study.factory import directions_of

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._engine.attempt import Attempt
    from gpusched._study.parts import Parts


@contextmanager
def bringing_state_home(search: "Search") -> Iterator[Callable[["Parts"], Hook]]:
    work = search.work
    reach = Reach(work.objective)
    for node in reach.nodes:
        # A library's object is looked at in the trial, which first fits some to its GPUs.
        if node.shape or issubclass(type(node.owner), numpy.ndarray):
            node.before = node.look()
    if reach.usage.writes or len(reach.nodes) > 1:  # or each trial would import it
        import_module("gpusched._features.state.transfer")
    work.extensions.append(extension := StateExtension(work.objective, reach))
    has_callbacks = bool(search.hooks.callbacks)
    yield lambda parts: StateHook(reach, extension, work.study, has_callbacks, parts.recorder)


class StateHook(Hook):
    def __init__(
        self,
        reach: Reach,
        extension: StateExtension,
        study: optuna.Study,
        has_callbacks: bool,
        recorder: Recorder,
    ) -> None:
        self._reach, self._extension, self._recorder = reach, extension, recorder
        self._has_callbacks, self._directions = has_callbacks, directions_of(study)
        self._objects = reach.objects | {STUDY: study}
        self._nodes = {(id(node.owner), node.shape): node for node in reach.nodes}
        self._merger = Merger(reach.usage, len(self._directions) == 1, self._warn)
        keys = {id(value): key for key, value in self._objects.items()}
        self._publisher = Publisher(reach, keys, self._warn)
        self._running: dict[int, tuple[Edition, OpenFile]] = {}  # with the file for its changes
        self._for_ranks: OpenFile | None = None
        self._labels: set[str] = set()  # of all that trials and callbacks have changed
        self._has_arrivals = False
        self._unheard: list[int] = []  # trials with an attempt whose changes are lost
        self._told = Notifier()
        self._is_alone = recorder.summary.calls[-1].started.slots == 1
        for label in reach.too_large:
            reason = f"only the first {MOST_EDITED_OBJECTS:,} objects in it are compared"
            self._warn(*cannot_come_home(label, reason, SAVE_IT))

    def _warn(self, topic: str, text: str) -> None:
        self._recorder.say(text, True, topic)

    # ---- on the event loop ----

    async def before_attempt(self, attempt: "Attempt") -> None:
        trials = self._recorder.summary.trials
        while self._is_alone and any(  # another hook may be holding up the last trial's `tell`
            trials[number].outcome and (self._has_callbacks or not outbox.is_empty())
            for number, (_, outbox) in [*self._running.items()]
            if number != attempt.number
        ):
            await self._told.next_notice().wait()
        if attempt.index:
            self._unheard.append(attempt.number)
        edition, outbox = self._running[attempt.number] = self._publisher.current, OpenFile()
        attempt.variables[CHANGES] = os.fspath(outbox)
        if edition.files:
            attempt.variables[CURRENT] = os.fspath(edition.files[0])
            if len(attempt.grant.gpus) != 1:
                self._for_ranks = self._for_ranks or OpenFile(self._extension.for_started_ranks())
                attempt.variables[RANK_SET_UP] = os.fspath(self._for_ranks)

    def after_tell(self, number: int) -> None:
        self._running.pop(number, None)
        self._told.notify()

    async def after_run(self) -> None:
        if self._unheard and self._has_arrivals:
            numbers = sorted(set(self._unheard))
            which = ", ".join(map(str, numbers[:10])) + ", ..." * (len(numbers) > 10)
            self._warn(
                "state of ended attempts",
                "Your variables lack what was changed by attempts that were killed or started "
                f"again (trial{'s' * (len(numbers) > 1)} {which}). study.trials has every trial.",
            )
        with self._forgiving():
            gpu_values.open_all()

    # ---- in the study's thread ----

    @contextmanager
    def around_tell(self, number: int, outcome: Outcome) -> Iterator[None]:
        current = self._publisher.current
        began, outbox = self._running.get(number, (current, None))
        has_changes = outbox is not None and not outbox.is_empty()
        if outbox and not has_changes and outcome.cause not in (None, "exception", "bad-value"):
            self._unheard.append(number)
        if not (has_changes or self._has_callbacks):
            yield
            return
        arrived = current.arrived + 1
        merit = merit_of(number, outcome, self._directions, arrived)
        author, looks = Author(number, merit, began.arrived, arrived), []
        with self._forgiving():
            if outbox and has_changes:
                self._take_in(outbox, began, author)
            if self._has_callbacks:
                looks = [(n, n.look()) for n in (*self._reach.nodes, *current.nodes)]
        try:
            yield
        finally:
            with self._forgiving():
                by_callbacks = self._note_callbacks_changes(looks, author)
                self._merger.take_back()
                if has_changes or by_callbacks:
                    editions = [current, *(each for each, _ in [*self._running.values()])]
                    self._publisher.publish(arrived)
                    self._merger.forget_up_to(min(each.arrived for each in editions))

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(
                "state lost", f"What a trial changed in your variables is lost: {one_line(error)}"
            )

    def _take_in(self, outbox: OpenFile, began: Edition, author: Author) -> None:
        from gpusched._features.state.transfer import unpack

        try:
            with open(outbox, "rb") as file:
                parcels = pickle.load(file)
        except (EOFError, pickle.UnpicklingError):  # it was killed while it wrote
            self._unheard.append(author.number)
            return
        objects = ChainMap(self._objects, began.objects)
        nodes = ChainMap(self._nodes, {(id(n.owner), n.shape): n for n in began.nodes})
        for labels, data in parcels:
            try:
                found = unpack(data, objects)[0]
                changed = [(nodes[id(owner), shape], change) for owner, shape, change in found]
                gpu_values.name_arrivals(set().union(*(changes.names_of(*c) for c in changed)))
                for node, change in changed:
                    self._publisher.note(node, change)
                    self._merger.merge(node, change, author)
            except Exception as error:
                reason = f"the script's process cannot load it ({one_line(error)})"
                self._warn(*cannot_come_home("`, `".join(labels), reason, SAVE_IT))
                continue
            if made := [each for each in changed if not getattr(each[1], "is_implied", False)]:
                self._has_arrivals = True
                self._remember(made)

    def _remember(self, changed: list[Changed]) -> None:
        news = {changes.label_of(*each).partition("[")[0] for each in changed} - self._labels
        if news:
            self._labels |= news
            folder = self._recorder.folder
            note_changed(folder, self._recorder.summary.calls[-1].started.call, sorted(news))
            if folder.is_shared and self._has_arrivals:
                text = "Your variables get the changes of this node's trials only."
                self._warn("state of nodes", f"{text} study.trials has those of all nodes.")

    def _note_callbacks_changes(self, looks: list[tuple[Node, Any]], author: Author) -> bool:
        """Only now: what another thread changes at other times is not meant for this run."""
        found = False
        for node, before in looks:
            for change in changes.changes_in(node, before, self._reach.usage):
                if not isinstance(change, InPlace):
                    self._remember([(node, change)])
                    if node.shape is Shape.VARIABLES and not self._reach.may_name(change[0]):
                        continue
                    self._merger.note(node, change, author)
                elif id(node.owner) in self._objects:
                    self._warn(
                        f"state {node.label}",
                        f"A callback changes `{node.label}` in place, which later trials do not "
                        "see. If they need to, assign a changed copy to the variable.",
                    )
                    continue
                self._publisher.note(node, change)
                found = True
        return found
