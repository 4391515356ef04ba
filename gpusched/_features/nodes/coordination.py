"""Shares a study's budget and grid with the other live runs on its storage."""

import random
import socket
from collections.abc import Callable

from gpusched._model.errors import SetupError
from gpusched._model.events import Notice
from gpusched._model.outcome import Supply
from gpusched._record import processes
from gpusched._record.recorder import Recorder
from gpusched._study import system_attrs
from gpusched._study.exhaustive import grid_size, is_exhaustive, supply
from gpusched._study.lease import Beat, Coordinator, Lease, ReadTrials
from gpusched._study.planning import Budget, Plan

_LONGEST_PAUSE = 0.5
_jitter = random.SystemRandom()  # the script's own random numbers are left alone


class NodeCoordinator(Coordinator):
    def __init__(self, lease: Lease) -> None:
        self._lease, self._study = lease, lease.study

    def wait_until_alone(self, rivals: list[str]) -> None:
        """Waits until no other node has a turn. The lower name goes first (Burns and Lamport)."""
        lease, pause = self._lease, 0.005
        while rivals or not lease.is_announced:
            lease.set_announced(not rivals or lease.node < min(rivals))
            if rivals:
                lease.retrying.wait(_jitter.uniform(pause / 2, pause), "another node has its turn")
            pause, rivals = min(pause * 1.3, _LONGEST_PAUSE), lease.rivals()

    def plan(self, rivals: list[str], budget: Budget, make_plan: Callable[[Budget], Plan]) -> Plan:
        """Nodes start trials side by side for as long as the total has room for them all."""
        if rivals and budget.total is not None and not is_exhaustive(self._study):
            plan = make_plan(budget)
            is_contested = plan.replaces or budget.room(plan.seen) <= len(rivals)
            if not (plan.supply is Supply.READY and is_contested):
                return plan
            rivals = self._lease.rivals()
        self.wait_until_alone(rivals)
        return make_plan(budget)

    def is_surplus(self, number: int, plan: Plan, budget: Budget, read: ReadTrials) -> bool:
        """Whether others did the planned work while this node was frozen in its turn."""
        unseen, has_grid = number - len(plan.seen), grid_size(self._study) is not None
        if unseen <= 0 or not (plan.replaces or has_grid or unseen >= budget.room(plan.seen)):
            return False
        earlier = read()[:number]
        if plan.replaces:
            return plan.replaces.number in system_attrs.replaced_numbers(earlier)
        no_point = has_grid and supply(self._study, (), earlier) is Supply.SPENT
        return no_point or budget.room(earlier) <= 0

    def check_sqlite(self, recorder: Recorder, has_total: bool) -> None:
        """Refuses to share a SQLite file, except on one machine and with separate budgets."""
        for node, beat in self._lease.beats().items():
            if node == self._lease.node or not beat or not beat.get("admitted"):
                continue
            is_barred = has_total or not processes.is_this_machine(beat)
            if is_barred and self._is_alive(node, beat, recorder):
                raise SetupError(
                    f"A run on {beat['host']} (process {beat['pid']}) is working on this study, "
                    f"and one on {socket.gethostname()} cannot join it: SQLite is for one node. "
                    "Its locks do not hold on network file systems, and it cannot lock a row, so "
                    "nodes could take the same trial or damage the file. Use PostgreSQL, or a "
                    "journal file (--storage study.journal)."
                )

    def _is_alive(self, node: str, first: Beat, recorder: Recorder) -> bool:
        lease, latest = self._lease, first
        while latest and not lease.is_dead(node, latest):
            if latest != first or processes.can_see_process(latest):
                return True
            text = f"Waiting to hear whether the run on {latest['host']} is still alive."
            recorder.write(Notice(text))
            lease.retrying.wait(0.2, "another run may be using it")
            latest = lease.beats().get(node)
        lease.revoke(node)
        return False
