"""Reads the folder that several nodes share as one run, with one log and one summary."""

import heapq
import itertools
from collections.abc import Callable, Iterator

from msgspec import Struct, field
from msgspec.structs import replace

from gpusched._model import events as ev
from gpusched._record.eventlog import EventReader
from gpusched._record.folder import RunFolder
from gpusched._record.summary import CallSummary, RunSummary
from gpusched._record.trial_summary import TrialSummary


class NodeSummary(Struct):
    """One of several nodes, since it last started."""

    started: ev.RunStarted
    gpus: set[str]
    ended: ev.RunEnded | None = None
    steering: ev.Steered | None = None
    waiting: dict[str, str] = {}


class SharedSummary(RunSummary):
    """The nodes appear as one call, which lasts for as long as any of them runs."""

    nodes: dict[str, NodeSummary] = field(default_factory=dict)
    _finish: ev.RunEnded | None = None  # a node's, since all of them last stood still

    def current_starts(self) -> list[ev.RunStarted]:
        return [node.started for node in self._running()]

    def seeds_for(self, trial: TrialSummary) -> dict[str, int]:
        return self.nodes[trial.node].started.seeds if trial.node else super().seeds_for(trial)

    def _running(self) -> list[NodeSummary]:
        return [node for node in self.nodes.values() if not node.ended]

    def _advance_clock(self, event: ev.Event) -> None:
        self._add_time(event.time - self.last_time)
        self.last_time = max(self.last_time, event.time)  # the machines' clocks differ

    def _apply(self, event: ev.Event) -> None:
        node = self.nodes.get(event.node)
        match event:
            case ev.RunStarted():
                self._node_joins(event)
            case ev.RunEnded() if node:
                self._node_leaves(node, event)
            case ev.Steered() if node:
                node.steering = event
            case ev.Waiting() if node:
                node.waiting = event.reasons
            case _:
                if node and isinstance(event, ev.GpuAdded):
                    node.gpus.add(event.gpu.uuid)
                super()._apply(event)
                return
        running = self._running()
        self.waiting = {
            f"{n.started.host} {what}": why for n in running for what, why in n.waiting.items()
        }
        kinds = {n.steering and (n.steering.paused, n.steering.draining) for n in running}
        self.calls[-1].steering = running[0].steering if len(kinds) == 1 else None

    def _node_joins(self, event: ev.RunStarted) -> None:
        own = {gpu.uuid for gpu in event.gpus}
        self.nodes[event.node] = NodeSummary(event, own)
        starts = [node.started for node in self.nodes.values()]
        together = replace(
            event,
            gpus=tuple({gpu.uuid: gpu for start in starts for gpu in start.gpus}.values()),
            slots=sum(start.slots for start in starts),
            at_once=sum(start.at_once for start in starts),
            host=", ".join(dict.fromkeys(start.host for start in starts)),
            limited_by=None,
            resumed=False,
            node="",
        )
        self.calls = self.calls or [CallSummary(together)]
        self.calls[-1].started, self.calls[-1].ended = together, None
        self.gpus.update((gpu.uuid, gpu) for gpu in event.gpus)
        self.pool |= own
        self.withdrawn = {uuid: why for uuid, why in self.withdrawn.items() if uuid not in own}

    def _node_leaves(self, node: NodeSummary, event: ev.RunEnded) -> None:
        node.ended = event
        others = self._running()
        self.pool -= node.gpus.difference(*(other.gpus for other in others))
        self.active = {n: trial for n, trial in self.active.items() if trial.node != event.node}
        self._finish = event if event.reason == "finished" else self._finish
        if not others:
            self.calls[-1].ended = self._finish or event
            self._finish = None
            if self.calls[-1].ended.reason == "finished" and self.has_trials_to_rerun():
                self.calls[-1].ended = replace(event, reason="interrupted")

    def _open_trial(self, number: int, event: ev.Event) -> TrialSummary:
        trial = super()._open_trial(number, event)
        if node := self.nodes.get(event.node):
            trial.call, trial.node, trial.host = node.started.call, event.node, node.started.host
        old = None if trial.replaces is None else self.trials.get(trial.replaces)
        if old and not old.finished:  # its own node died, and could not say so
            old.state, old.cause = "FAIL", "interrupted"
            self.active.pop(old.number, None)
        return trial


def node_summary(run: RunSummary, name: str) -> NodeSummary | None:
    """None if the node has not begun."""
    return run.nodes.get(name) if isinstance(run, SharedSummary) else None


class SharedFolder(RunFolder):
    def reader(self) -> Callable[[], Iterator[ev.Event]]:
        """In order of time. Each event bears its node's name, and each GPU its host's."""
        logs: dict[str, _NodeLog] = {}

        def read() -> Iterator[ev.Event]:
            for name, node in self.nodes().items():
                if name not in logs and node.has_log():
                    logs[name] = _NodeLog(name, node)
            return heapq.merge(*(log.read() for log in logs.values()), key=lambda e: e.time)

        return read

    def empty_summary(self) -> SharedSummary:
        return SharedSummary()

    def has_log(self) -> bool:
        return any(node.has_log() for node in self.nodes().values())

    def is_live(self) -> bool:
        return self.has_live_node()

    def later_studies(self) -> list[RunFolder]:
        later = (self.study(index) for index in itertools.count(1))
        begun = itertools.takewhile(RunFolder.nodes, later)
        return [SharedFolder(study.path) if study.is_shared else study for study in begun]


class _NodeLog:
    """A node that was killed wrote no last event, so it is given one."""

    def __init__(self, name: str, node: RunFolder) -> None:
        self._name, self._node, self._reader = name, node, EventReader(node.events)
        self._host, self._time, self._is_open = "", 0.0, False

    def read(self) -> Iterator[ev.Event]:
        was_live = self._node.is_live()
        for event in self._reader.read():
            if isinstance(event, ev.RunStarted):
                yield from self._killed()
                self._host, self._is_open = event.host, True
            if isinstance(event, ev.RunStarted | ev.GpusSampled):
                event.gpus = tuple(replace(gpu, host=self._host) for gpu in event.gpus)
            elif isinstance(event, ev.GpuAdded):
                event.gpu = replace(event.gpu, host=self._host)
            elif isinstance(event, ev.RunEnded):
                self._is_open = False
            event.node, self._time = self._name, event.time
            yield event
        if self._is_open and not was_live and not self._node.is_live():
            yield from self._killed()

    def _killed(self) -> Iterator[ev.Event]:
        if self._is_open:
            self._is_open = False
            yield ev.RunEnded("killed", 0, time=self._time, node=self._name)
