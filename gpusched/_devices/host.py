"""What the trials take of the host: its memory and its CPUs."""

import os
import pwd
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import psutil

from gpusched._model.assignment import MASK, ORDER
from gpusched._placement.policy import Host, Tree
from gpusched._worker.procfs import read_stat, room_under_memory_limits
from gpusched._worker.thread_pools import usable_cpus

_TICKS = os.sysconf("SC_CLK_TCK")
_SHORTEST_SPAN = 0.4  # seconds over which CPU time, counted in ticks, means something
_Variables = dict[str, str]


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def parent_of(pid: int) -> int | None:
    process = read_stat(pid)
    return process.parent if process else None


def is_gone(pid: int) -> bool:
    """Whether the process has ended, with all its threads, which may still be freeing memory."""
    try:
        process = psutil.Process(pid)
        return bool(process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    except psutil.Error:
        return True


def _environment(pid: int) -> bytes:
    try:
        return Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return b""


def _masks(
    supervisor: int, pids: set[int], children: Mapping[int, list[int]]
) -> dict[int, _Variables]:
    """The CUDA variables of the programs that a trial has started, by pid.

    /proc shows the variables at the last exec, so forks, which show the script's, are left out.
    """
    inherited = {_environment(pid) for pid in (supervisor, *children.get(supervisor, ()))}
    masks = {}
    for pid in sorted(pids):
        if (environment := _environment(pid)) not in inherited:
            pairs = (entry.partition("=") for entry in os.fsdecode(environment).split("\0"))
            variables = {name: value for name, _, value in pairs if name in (MASK, ORDER)}
            if MASK in variables:
                masks[pid] = variables
    return masks


def _below(root: int, children: Mapping[int, list[int]]) -> set[int]:
    found, ahead = set(), [root]
    while ahead:
        new = [pid for pid in children.get(ahead.pop(), ()) if pid not in found]
        found.update(new)
        ahead += new
    return found


class HostProbe:
    """Samples the trials' processes from /proc. psutil would read all processes for each trial."""

    def __init__(self, allocated_cpus: int | None, *, reads_masks: bool = False) -> None:
        self._cpus, self._reads_masks = usable_cpus(allocated_cpus), reads_masks
        self._unrelated: set[int] = set()
        self._spent: dict[int, tuple[float, int, float | None]] = {}  # when, ticks, cores

    def look(self, supervisors: Mapping[int, int]) -> Host:
        """`supervisors` gives, by slot, the process above all of an attempt's own."""
        if not supervisors:
            return Host(self._cpus, free_memory())
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        if not self._unrelated.isdisjoint(supervisors.values()):
            self._unrelated.clear()
        processes = {pid: read for pid in pids - self._unrelated if (read := read_stat(pid))}
        children = defaultdict(list)
        for pid, process in processes.items():
            children[process.parent].append(pid)
        members = {slot: _below(supervisor, children) for slot, supervisor in supervisors.items()}
        # One whose parent ended while we read belongs to no tree yet, so it is read again.
        orphans = {pid for pid, p in processes.items() if p.parent and p.parent not in pids}
        ours = _below(os.getpid(), children).union(supervisors.values(), *members.values())
        self._unrelated = pids - ours - orphans
        self._spent = {k: spent for k, spent in self._spent.items() if k in supervisors.values()}
        trees = {
            slot: Tree(
                frozenset(tree),
                sum(processes[pid].rss for pid in tree),
                self._cores(supervisors[slot], sum(processes[pid].ticks for pid in tree)),
                _masks(supervisors[slot], tree, children) if self._reads_masks and tree else {},
            )
            for slot, tree in members.items()
        }
        return Host(self._cpus, free_memory(), trees)

    def _cores(self, supervisor: int, ticks: int) -> float | None:
        now = time.monotonic()
        then, earlier, cores = self._spent.setdefault(supervisor, (now, ticks, None))
        if now - then >= _SHORTEST_SPAN:
            cores = max(0, ticks - earlier) / _TICKS / (now - then)
            self._spent[supervisor] = now, ticks, cores
        return cores


def free_memory() -> int:
    return min([int(psutil.virtual_memory().available), *room_under_memory_limits()])
