"""Shares a study's budget and grid with the other live runs on its storage."""

import socket
from collections.abc import Callable

from gpusched._model.errors import SetupError
from gpusched._model.events import Notice
from gpusched._model.outcome import Supply
from gpusched._record import processes
from gpusched._record.recorder import Recorder
from gpusched._study import system_attrs
from gpusched._study.nodes.lease import Beat, Lease
from gpusched._study.planning import Budget, Plan
from gpusched._study.sampling.exhaustive import grid_size, is_exhaustive, supply
from gpusched._study.trial_store import TrialStore


def plan_in_turn(lease: Lease, budget: Budget, make_plan: Callable[[Budget], Plan]) -> Plan:
    """Announces a turn, and makes a plan that holds until its end.

    Nodes start trials side by side for as long as the total has room for them all.
    """
    rivals = lease.announce()
    if rivals and budget.total is not None and not is_exhaustive(lease.study):
        plan = make_plan(budget)
        is_contested = plan.replaces or budget.room(plan.seen) <= len(rivals)
        if not (plan.supply is Supply.READY and is_contested):
            return plan
        rivals = lease.rivals()
    lease.wait_until_alone(rivals)
    return make_plan(budget)


def is_surplus(store: TrialStore, number: int, plan: Plan, budget: Budget) -> bool:
    """Whether others did the planned work while this node was frozen in its turn."""
    unseen, has_grid = number - len(plan.seen), grid_size(store.study) is not None
    if unseen <= 0 or not (plan.replaces or has_grid or unseen >= budget.room(plan.seen)):
        return False
    earlier = store.all_trials()[:number]
    if plan.replaces:
        return plan.replaces.number in system_attrs.replaced_numbers(earlier)
    no_point = has_grid and supply(store.study, (), earlier) is Supply.SPENT
    return no_point or budget.room(earlier) <= 0


def admit_to_sqlite(lease: Lease, recorder: Recorder, has_total: bool) -> None:
    """Refuses to share a SQLite file, except on one machine and with separate budgets."""
    with lease.exclusive():
        for node, beat in lease.beats().items():
            if processes.process_is_dead(beat):
                lease.revoke(node)
            elif node != lease.node and beat and beat.get("admitted"):
                is_barred = has_total or not processes.is_this_machine(beat)
                if is_barred and is_alive(lease, node, beat, recorder):
                    raise SetupError(_why_barred(beat["host"], beat["pid"]))
        lease.renew(admitted=True)


def _why_barred(host: str, pid: int) -> str:
    return (
        f"A run on {host} (process {pid}) is working on this study, and one on "
        f"{socket.gethostname()} cannot join it: SQLite is for one node. Its locks do not hold on "
        "network file systems, and it cannot lock a row, so nodes could take the same trial or "
        "damage the file. Use PostgreSQL, or a journal file (--storage study.journal)."
    )


def is_alive(lease: Lease, node: str, first: Beat, recorder: Recorder) -> bool:
    """Waits until a node is heard from, or until its lease has run out."""
    latest = first
    while latest and not lease.is_dead(node, latest):
        if latest != first or processes.can_see_process(latest):
            return True
        text = f"Waiting to hear whether the run on {latest['host']} is still alive."
        recorder.write(Notice(text))
        lease.retrying.wait(0.2, "another run may be using it")
        latest = lease.beats().get(node)
    lease.revoke(node)
    return False
