"""What `status` shows of several nodes, and how it follows them. A submitter does so too."""

import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TextIO

from gpusched._model import events as ev
from gpusched._model import features
from gpusched._model.settings import Settings
from gpusched._record.folder import RunFolder
from gpusched._record.shared_folder import node_summary
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import count_failures
from gpusched._views import lines
from gpusched._views.console import say
from gpusched._views.feed import EventFeed
from gpusched._views.live import TrialOutput, panel_on
from gpusched._views.plain_lines import PlainLines
from gpusched._views.status import RunState, outcome_lines, run_state, status_lines

_POLL_SECONDS = 0.5
_NOT_IN_EVENTS = ("queued", "unable", "failed", "cancelled", "unknown")


@dataclass(frozen=True)
class NodeState:
    name: str
    host: str | None
    job: str | None
    state: str  # a key of lines.STATE_WORDS
    message: str
    goes_on: bool

    def line(self) -> str:
        host, job = self.host and f" on {self.host}", self.job and f" (job {self.job})"
        message = f": {self.message}" if self.message else "."
        return f"Node {self.name}{host or ''}{job or ''} {lines.STATE_WORDS[self.state]}{message}"


class NodeStates:
    """What each node is doing, from its log and its lock."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def refresh(self) -> None:
        """Fetch what the folder does not tell. Called before the logs are read."""

    def expect_change(self) -> None:
        """A node has changed its state, so others may soon."""

    def of(self, run: RunSummary) -> list[NodeState]:
        return [self._state(run, name, node) for name, node in self.folder.nodes().items()]

    def _state(self, run: RunSummary, name: str, node: RunFolder) -> NodeState:
        live, logged = node.is_live(), node_summary(run, name)
        if logged is None:
            state, message = "starting" if live else "unknown", ""
        elif logged.ended:
            state, message = logged.ended.reason, logged.ended.message
        else:
            state, message = "running", ""
        return NodeState(name, node.lock_host(), None, state, message, live)


def node_states(folder: RunFolder) -> NodeStates:
    """Returns the nodes' states, with what a cluster's scheduler knows of them."""
    return features.call_first("cli", "node_states", folder) or NodeStates(folder)


def state_reader(
    folder: RunFolder, ask_cluster: bool = True
) -> Callable[[RunSummary, bool], RunState]:
    """Returns a function of the run's summary, and of whether the run is live."""
    if not folder.is_shared:
        return run_state
    states = node_states(folder)
    if ask_cluster:
        states.refresh()
    return lambda run, live: state_of_all(run, live, states.of(run))


def state_of_all(run: RunSummary, live: bool, nodes: Sequence[NodeState]) -> RunState:
    states, name = {node.state for node in nodes}, run_state(run, live).name
    if live or "starting" in states:
        name = "running"
    elif "queued" in states:
        name = "queued"
    elif nodes and not run.calls:
        name = "failed" if "unable" in states else "interrupted"
    return RunState(name, live, [node.line() for node in nodes], list(map(vars, nodes)))


def show_and_watch(states: NodeStates) -> None:
    states.refresh()
    run, live = states.folder.summary(), states.folder.is_live()
    nodes = states.of(run)
    say(status_lines(run, states.folder, state_of_all(run, live, nodes)), sys.stdout)
    if any(node.goes_on for node in nodes):
        watch_nodes(states, sys.stdout, Settings(), nodes)


def watch_nodes(
    states: NodeStates, stream: TextIO, settings: Settings, known: Sequence[NodeState] = ()
) -> int:
    """Follows the run until no node runs or is queued, and returns its exit status."""
    folder = states.folder
    feed = EventFeed(folder)
    feed.views = [
        *([TrialOutput(folder)] if settings.show_output else []),
        _NodeLines(folder, settings.quiet, stream),
        *([] if settings.quiet else panel_on(stream)),
    ]
    run, nodes, later = feed.summary.run, known, folder.later_studies()
    try:
        while True:
            states.refresh()
            was_live = folder.is_live()  # asked first, so that the nodes' last words are read
            feed.poll()
            before, nodes = nodes, states.of(run)
            if not was_live and not any(node.goes_on for node in nodes):
                break
            said = {(node.name, node.state, node.message) for node in before}
            if news := [n for n in nodes if (n.name, n.state, n.message) not in said]:
                say((node.line() for node in news if _is_untold(node, run)), stream)
                states.expect_change()
            for study in folder.later_studies()[len(later) :]:
                later.append(study)
                command = f"gpusched status --watch {lines.quoted_path(study)}"
                say([f"A further study begins. To follow it: {command}"], stream)
            time.sleep(_POLL_SECONDS)
    finally:
        feed.close()
    state = state_of_all(run, False, nodes)
    next_steps = [] if settings.quiet else lines.next_steps(run, folder)
    say([*outcome_lines(run, folder, state), *next_steps], stream)
    return exit_status(run, state.name, {node.state for node in nodes})


class _NodeLines(PlainLines):
    def lines_for(self, event: ev.Event, run: RunSummary) -> list[str]:
        if isinstance(event, ev.RunStarted | ev.RunEnded):
            return [_node_line(event)]
        is_nodes_own = isinstance(event, ev.Notice | ev.Waiting | ev.Steered)
        return [f"[{event.node}] " * is_nodes_own + line for line in super().lines_for(event, run)]


def _node_line(event: ev.RunStarted | ev.RunEnded) -> str:
    if isinstance(event, ev.RunEnded):
        how = {"finished": "has finished", "failed": "has stopped"}.get(event.reason)
        return f"Node {event.node} {how or f'was {event.reason}'}. {event.message}".rstrip()
    verb = "resumes" if event.resumed else "starts"
    return f"Node {event.node} {verb} on {event.host}, with {lines.show_devices(event)}."


def _is_untold(node: NodeState, run: RunSummary) -> bool:
    """Whether a node's state has a message that no event of its log has printed."""
    ended = logged.ended if (logged := node_summary(run, node.name)) else None
    return node.state in _NOT_IN_EVENTS and node.message not in ("", ended and ended.message)


def exit_status(run: RunSummary, state: str, states: set[str]) -> int:
    ended = run.calls[-1].ended if run.calls else None
    if states <= {"unable", "cancelled", "unknown"}:
        return 2 if "unable" in states else 128 + signal.SIGTERM
    if state == "finished":
        all_failed = run.trials and all(trial.state == "FAIL" for trial in run.trials.values())
        failed, total = count_failures(run.trials.values())
        return int(bool(all_failed) or failed > total / 2 or "finished" not in states)
    if state == "interrupted" and ended and "interrupted" in states:
        return 128 + ended.signal if ended.signal else 0
    return 1
