"""A run's sign of life in a stored study, by which any later run tells whether it is dead.

The lease and the run's turn, at what only one may do at a time, are system attributes of the study,
so they work on any storage. A run that is alone only announces its turns, for a newcomer to see.
"""

import random
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import optuna
from msgspec import Struct

from gpusched._record import processes
from gpusched._study import compat, system_attrs
from gpusched._study.storage.proxy import RetryingStorage, real_storage
from gpusched._study.system_attrs import node_of

BEATS_PER_LEASE = 6
_LEAVING_SECONDS = 3.0
_LONGEST_PAUSE = 0.5
_jitter = random.SystemRandom()  # the script's own random numbers are left alone

Beat = Mapping[str, Any] | None
"""What a node last wrote of itself, which differs each time. None once it has left."""


class _Silence(Struct):
    last: Beat
    seconds: float = 0.0


class Silences:
    """How long each node has not been heard, counting only time in which it could have been.

    No clocks of two machines are compared.
    """

    def __init__(self, own_lease: float) -> None:
        self._own_lease = own_lease
        self._nodes: dict[str, _Silence] = {}

    def observe(self, beats: Mapping[str, Beat], passed: float) -> None:
        """Takes in the leases of a round in which the storage could be read and written."""
        for node in self._nodes.keys() | beats.keys():
            silence = self._nodes.get(node)
            if silence is None or silence.last != beats.get(node):
                self._nodes[node] = _Silence(beats.get(node))
            else:  # a long round means that the storage hung, or the observer itself
                longest = 2 * min(self._own_lease, self._lease(silence)) / BEATS_PER_LEASE
                silence.seconds += min(passed, longest)

    def start_over(self) -> None:
        """Resets all silences, since the storage may have been out of reach for everyone."""
        for silence in self._nodes.values():
            silence.seconds = 0.0

    def is_overdue(self, node: str) -> bool:
        silence = self._nodes.setdefault(node, _Silence(None))
        return silence.seconds >= self._lease(silence)

    def has_expired(self, node: str, latest: Beat) -> bool:
        return self.is_overdue(node) and self._nodes[node].last == latest

    def _lease(self, silence: _Silence) -> float:
        return float(silence.last["lease"]) if silence.last else self._own_lease


class Lease:
    """Renews the lease in a thread of its own, so that a slow sampler cannot delay it."""

    def __init__(
        self, study: optuna.Study, retrying: RetryingStorage, node: str, seconds: float
    ) -> None:
        self.study, self.retrying, self.node = study, retrying, node
        self.met: set[str] = set()  # the nodes that may have been alive while this one was
        self.on_revoked: Callable[[], None] = lambda: None  # in any thread
        self.is_announced = False
        self._seconds = seconds
        self._id, self._real = compat.study_id(study), real_storage(study)
        self._facts = processes.process_mark() | {"lease": seconds}
        self._silences, self._judging = Silences(seconds), threading.Lock()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="gpusched-lease", daemon=True)

    def acquire(self) -> None:
        self.renew()
        self._observe(self.beats(), 0.0)
        self._thread.start()

    def release(self) -> None:
        self._leaving.set()
        if self._thread.is_alive():
            self._thread.join(_LEAVING_SECONDS)

    # ---- the leases of others ----

    def beats(self) -> dict[str, Beat]:
        return _under(system_attrs.LEASE, self.retrying("get_study_system_attrs", self._id))

    def is_dead(self, node: str, latest: Beat) -> bool:
        with self._judging:
            return self._silences.has_expired(node, latest) or processes.process_is_dead(latest)

    def dead_among(self, nodes: set[str]) -> set[str]:
        """Returns the dead nodes. It reads the storage only if one of them is overdue."""
        with self._judging:
            silent = {node for node in nodes if self._silences.is_overdue(node)}
        beats = self.beats() if silent else {}
        return {node for node in silent if self.is_dead(node, beats.get(node))}

    def revoke(self, node: str) -> None:
        """Ends a node's lease, so that no other waits for it. The node sees that if it returns."""
        self._write(system_attrs.LEASE + node, None)

    # ---- turns ----

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """No other run has a turn during this block."""
        with self.turn():
            self.wait_until_alone(self.announce())
            yield

    def wait_until_alone(self, rivals: list[str]) -> None:
        """Waits until no other node has a turn. The lower name goes first (Burns and Lamport)."""
        pause = 0.005
        while rivals or not self.is_announced:
            self.set_announced(not rivals or self.node < min(rivals))
            if rivals:
                self.retrying.wait(_jitter.uniform(pause / 2, pause), "another node has its turn")
            pause, rivals = min(pause * 1.3, _LONGEST_PAUSE), self.rivals()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A turn that is announced in this block lasts until its end."""
        try:
            yield
        finally:
            self.set_announced(False)

    def announce(self) -> list[str]:
        """Announces this node's turn, and returns the other nodes that are taking one."""
        self.set_announced(True)
        return self.rivals()

    def set_announced(self, announced: bool) -> None:
        if announced != self.is_announced:
            self.is_announced = announced
            self._write(system_attrs.TURN + self.node, announced)

    def rivals(self) -> list[str]:
        attrs = self.retrying("get_study_system_attrs", self._id)
        beats = _under(system_attrs.LEASE, attrs)
        if beats.get(self.node) is None:  # revoked, so nobody would heed this node's turn
            self.renew()
            self.on_revoked()
            return self.rivals()
        self._meet(beats)
        taking = (node for node, has_turn in _under(system_attrs.TURN, attrs).items() if has_turn)
        others = {node for node in taking if node != self.node and beats.get(node)}
        dead = {node for node in others if self.is_dead(node, beats[node])}
        for node in dead:  # or each later node would wait a whole lease for it
            self._write(system_attrs.TURN + node, False)
        return sorted(others - dead)

    def _write(self, key: str, value: object) -> None:
        self.retrying("set_study_system_attr", self._id, key, value)

    # ---- this run's own lease ----

    def renew(self, **facts: object) -> None:
        self._facts = self._facts | facts
        self._write(system_attrs.LEASE + self.node, self._beat())

    def _beat(self) -> dict[str, Any]:
        return self._facts | {"beat": secrets.token_hex(4)}

    def _meet(self, beats: dict[str, Beat]) -> None:
        new = beats.keys() - self.met - {self.node}
        self.met |= {
            node for node in new if beats[node] and not processes.process_is_dead(beats[node])
        }

    def _observe(self, beats: dict[str, Beat], passed: float) -> None:
        self._meet(beats)
        with self._judging:
            self._silences.observe(beats, passed)

    def _keep(self) -> None:
        """Renews the lease until the run ends. A failed call is left to the next round."""
        key, last = system_attrs.LEASE + self.node, time.monotonic()
        while not self._leaving.wait(self._seconds / BEATS_PER_LEASE):
            try:
                beats = _under(system_attrs.LEASE, self._real.get_study_system_attrs(self._id))
                self._real.set_study_system_attr(self._id, key, self._beat())
                self._observe(beats, time.monotonic() - last)
                if beats.get(self.node) is None:
                    self.on_revoked()
            except Exception:
                with self._judging:
                    self._silences.start_over()
            last = time.monotonic()
        with suppress(Exception):  # then the lease runs out
            self._real.set_study_system_attr(self._id, key, None)
            self._real.remove_session()


def _under(prefix: str, attrs: dict[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) :]: value for key, value in attrs.items() if key.startswith(prefix)}


class Heartbeat:
    """Optuna's sign of life for each trial, which it records only inside its own `optimize`."""

    def __init__(self, study: optuna.Study, running: dict[int, optuna.Trial]) -> None:
        self._study, self._running = study, running
        self._storage: Any = compat.storage_of(study)  # not retried: the next beat is the retry
        self._enabled = compat.has_heartbeats(self._storage)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="gpusched-heartbeat", daemon=True)

    def start(self) -> None:
        if self._enabled:
            self._thread.start()

    def fail_stale(self) -> None:
        """Fail other workers' stale trials, which calls the storage's retry callback."""
        if self._enabled:
            self.record(*self._running.values())  # after an outage, ours look stale as well
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                optuna.storages.fail_stale_trials(self._study)

    def leave_leased_trials_alone(self) -> None:
        """Keeps Optuna from failing a node's trials whose heartbeats an outage has delayed."""
        storage: Any = compat.storage_of(self._study)
        if self._enabled:
            stale = getattr(storage, compat.STALE_TRIALS_METHOD)

            def without_leased(study_id: int) -> list[int]:
                return [each for each in stale(study_id) if not node_of(storage.get_trial(each))]

            setattr(storage, compat.STALE_TRIALS_METHOD, without_leased)

    def record(self, *trials: optuna.Trial) -> None:
        for trial in trials if self._enabled else ():
            with suppress(Exception):
                self._storage.record_heartbeat(compat.trial_id(trial))

    def close(self) -> None:
        self._stopped.set()
        if self._enabled:
            self._thread.join()

    def _beat(self) -> None:
        while not self._stopped.wait(self._storage.get_heartbeat_interval()):
            self.record(*self._running.values())
        self._storage.remove_session()
