"""Splits what NVML sees on one GPU between our attempts and everybody else.

NVML's pids may be another namespace's, and its per-process figures may be missing. So a pid that
matches only sharpens the picture. The rest follows from timing: a process that outlives every
attempt that could have started it is not ours, and memory that is not the others' is ours.
A sandbox may list all its processes under one pid, which then outlives every attempt.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from gpusched._model.devices import Gpu, GpuProcess, Usage
from gpusched._model.settings import Settings
from gpusched._model.units import show_size
from gpusched._placement.policy import GpuState, Grant, Tree

SANDBOX_PID = 1  # under which gVisor lists every process
_GIB = 2**30
_MOST_NAMED = 3


class ForeignProcesses(Struct, frozen=True):
    """Everything on a GPU that is not a trial of this run."""

    memory: int = 0
    computing: bool = False  # one of them has a CUDA context
    busy: bool = False
    text: str = ""


def distinct(processes: Iterable[GpuProcess] | None) -> list[GpuProcess]:
    """One entry for each process. Where NVML lists several, that for computing is kept."""
    by_pid: dict[int, GpuProcess] = {}
    for process in processes or ():
        if process.pid not in by_pid or by_pid[process.pid].kind == "graphics":
            by_pid[process.pid] = process
    return list(by_pid.values())


def used_memory(gpu: Gpu) -> int:
    if gpu.capacity is None or gpu.free_memory is None:
        return sum(process.memory or 0 for process in distinct(gpu.processes))
    return max(0, gpu.capacity - gpu.free_memory)


def assess(
    gpu: Gpu, processes: Collection[GpuProcess], memory: int, caller: int
) -> ForeignProcesses:
    """Judges by their memory whether foreign processes make a GPU busy.

    Utilisation is no guide: it comes and goes, and does not say whose it is.
    `caller` is the process that runs the study. It may hold a GPU, but never gives it up.
    """
    total = gpu.total_memory or 0
    small = min(max(total // 10, _GIB), 2 * _GIB)
    computing = [process for process in processes if process.kind != "graphics"]
    jobs = [process for process in computing if process.pid != caller]
    unexplained = max(0, memory - sum(process.memory or 0 for process in processes))
    job_memory = sum(process.memory or 0 for process in jobs)
    if any(not process.memory for process in jobs):
        job_memory += unexplained
    # With nobody listed, it is a job outside this container or, under WSL, the Windows desktop.
    busy = job_memory > small or unexplained > max(small, total // 3)
    return ForeignProcesses(memory, bool(computing), busy, _describe(processes, unexplained, small))


def on_idle(gpu: Gpu, caller: int) -> ForeignProcesses:
    """The foreign processes of a GPU that has no trial of this run."""
    return assess(gpu, distinct(gpu.processes), used_memory(gpu), caller)


def _describe(processes: Collection[GpuProcess], unexplained: int, small: int) -> str:
    ranked = sorted(processes, key=lambda process: (-(process.memory or 0), process.pid))
    parts = [
        f"process {process.pid}{f' of {process.user}' if process.user else ''} "
        + (f"holds {show_size(process.memory)}" if process.memory else "is on it")
        for process in ranked[:_MOST_NAMED]
    ]
    if rest := ranked[_MOST_NAMED:]:
        parts.append(f"{len(rest)} more hold {show_size(sum(p.memory or 0 for p in rest))}")
    if unexplained > small or (unexplained and not parts):
        parts.append(f"{show_size(unexplained)} is held, and NVML does not say by whom")
    return ", ".join(parts)


class Mean(Struct):
    total: float = 0.0
    count: int = 0

    def add(self, value: float | None) -> None:
        if value is not None:
            self.total, self.count = self.total + value, self.count + 1

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


class AttemptOnGpu:
    """What one attempt has used of the GPU, and what else ran there."""

    def __init__(self, grant: Grant, began: float) -> None:
        self.grant, self.began = grant, began
        self.memory = 0  # at the last look, inferred if need be
        self.certain_peak = 0
        self.neighbours = 0
        self.beside_job = self.beside_process = False
        self.utilization, self.watts = Mean(), Mean()

    def usage(self, now: float, peak_rss: int | None) -> Usage:
        watts = None if self.neighbours or self.beside_process else self.watts.value
        utilization = self.utilization.value
        return Usage(
            shared=self.neighbours > 0 or self.beside_job,
            neighbours=self.neighbours,
            peak_gpu_memory=self.certain_peak or None,
            utilization=None if utilization is None else round(utilization, 1),
            peak_rss=peak_rss,
            energy_joules=None if watts is None else round(watts * (now - self.began), 1),
        )


class _OnePid:
    """Finds out whether NVML lists all our attempts under one pid, as gVisor does."""

    def __init__(self, gpu: Gpu) -> None:
        self._before = {process.pid for process in gpu.processes or ()}
        self._pid: int | None = None
        self._likely = self._refuted = self._has_left = False
        self._unlisted: list[AttemptOnGpu] = []  # were there at a look that showed no process
        self._none_was_missed = True

    def see(self, gpu: Gpu, present: list[AttemptOnGpu], caller: int) -> int | None:
        """Takes in a sample. Returns the common pid, unless the evidence is against one."""
        computing = {p.pid for p in gpu.processes or () if p.kind != "graphics"}
        self._before &= computing
        new = computing - self._before - {caller}
        if self._pid is None:
            self._none_was_missed &= all(attempt in present for attempt in self._unlisted)
            self._unlisted = present
            if new:
                self._pid = min(new)
                shares = any(attempt.grant.may_share for attempt in present)
                self._likely = self._pid == SANDBOX_PID or (shares and self._none_was_missed)
        self._refuted |= bool(new - {self._pid})
        if not new:
            self._has_left = self._pid is not None
        elif not present:
            self._likely = self._has_left = False  # it may be slow to go, or somebody's job
        elif self._has_left:  # it went with our attempts, and has come back with the next
            self._likely = True
        return self._pid if self._likely and not self._refuted else None


class Occupancy:
    """Follows which attempts and foreign processes are on one GPU, and their memory."""

    def __init__(self, gpu: Gpu, caller: int) -> None:
        self.gpu, self._caller = gpu, caller
        self.foreign_processes = on_idle(gpu, caller)
        self.attempts: dict[int, AttemptOnGpu] = {}
        self.peaks: dict[int, int] = {}
        self.guessed: set[int] = set()
        self._left: list[AttemptOnGpu] = []  # ended during the sample, which may still show them
        # For each listed pid, the attempts that it may belong to.
        self._possible_owners: dict[int, list[AttemptOnGpu]] = {
            p.pid: [] for p in gpu.processes or ()
        }
        self._counted = set(self._possible_owners)  # the pids in `foreign_processes.memory`
        self._uncounted: list[int] = []
        self._pids_match = self._has_figures = False
        self._looked_at: float | None = None
        self._one_pid = _OnePid(gpu)

    def enter(self, grant: Grant, now: float) -> None:
        self.attempts[grant.slot] = AttemptOnGpu(grant, now)
        for attempt in self.attempts.values():
            attempt.neighbours = max(attempt.neighbours, len(self.attempts) - 1)
        self._note_foreign_processes()

    def leave(self, grant: Grant) -> None:
        self._left.append(self.attempts.pop(grant.slot))
        self.peaks.pop(grant.slot, None)

    def begin_look(self) -> None:
        self._left = []

    def see(self, gpu: Gpu, trees: Mapping[int, Tree], now: float) -> None:
        """Takes in a sample. `trees` must have been read after `begin_look` and before `gpu`."""
        live = [
            attempt
            for slot, attempt in self.attempts.items()
            if slot not in trees or trees[slot].pids or self._slot_was_reused(slot)
        ]
        matched, foreign = self._sort_processes(gpu, trees, [*live, *self._left])
        others = self._memory_of_others(gpu, foreign, sum(matched.values()), live)
        self.foreign_processes = assess(gpu, foreign, others, self._caller)
        self._note_foreign_processes()
        self._share_out(used_memory(gpu) - others, matched, live)
        for attempt in live:
            attempt.utilization.add(gpu.utilization)
            attempt.watts.add(self._watts(gpu, now))
        self.gpu, self._looked_at = gpu, now

    def state(self, use_busy: bool) -> GpuState:
        foreign_processes, blocked = self.foreign_processes, None
        if self.gpu.exclusive and foreign_processes.computing:
            blocked = f"it admits one process at a time, and {foreign_processes.text}"
        elif foreign_processes.busy and not use_busy:
            blocked = f"{foreign_processes.text} (--use-busy-gpus uses it regardless)"
        elif self._uncounted and not use_busy:
            blocked = f"process {self._uncounted[0]} has come, and NVML does not say what it holds"
        grants = [attempt.grant for attempt in self.attempts.values()]
        return GpuState(
            self.gpu, grants, self.peaks, foreign_processes.memory, foreign_processes.text, blocked
        )

    def _slot_was_reused(self, slot: int) -> bool:
        return any(attempt.grant.slot == slot for attempt in self._left)

    def _sort_processes(
        self, gpu: Gpu, trees: Mapping[int, Tree], present: list[AttemptOnGpu]
    ) -> tuple[dict[int, int], list[GpuProcess]]:
        """Memory by slot where NVML tells it, and the processes that are surely not ours."""
        slots = {pid: slot for slot, tree in trees.items() for pid in tree.pids}
        matched: dict[int, int] = {}
        foreign, possible_owners = [], {}
        common = None if self._pids_match else self._one_pid.see(gpu, present, self._caller)
        for process in distinct(gpu.processes):
            earlier = self._possible_owners.get(process.pid)
            could_be = [] if process.kind == "graphics" and earlier is None else present
            could_be = [attempt for attempt in could_be if earlier is None or attempt in earlier]
            slot = slots.get(process.pid)
            if slot is not None and slot in self.attempts and earlier != []:
                self._pids_match, could_be = True, present
                self._has_figures |= bool(process.memory)
                if process.memory and not self._slot_was_reused(slot):
                    matched[slot] = matched.get(slot, 0) + process.memory
            elif process.pid == common:
                could_be = present
            elif not could_be or (self._pids_match and earlier and not self._left):
                foreign.append(process)
                could_be = []
            possible_owners[process.pid] = could_be
        self._possible_owners = possible_owners
        return matched, foreign

    def _memory_of_others(
        self, gpu: Gpu, foreign: list[GpuProcess], matched: int, live: list[AttemptOnGpu]
    ) -> int:
        used = used_memory(gpu)
        if not (live or self._left):
            self._counted, self._uncounted = {process.pid for process in foreign}, []
            return used
        # Memory that no process explains stays as it was when none of ours was there.
        before = {process.pid: process.memory or 0 for process in distinct(self.gpu.processes)}
        unlisted = self.foreign_processes.memory - sum(before.get(pid, 0) for pid in self._counted)
        self._uncounted = [
            process.pid
            for process in foreign
            if not process.memory
            and process.kind != "graphics"
            and process.pid not in self._counted
        ]
        self._counted = {process.pid for process in foreign}.difference(self._uncounted)
        listed = sum(process.memory or 0 for process in foreign)
        return max(0, min(max(0, unlisted) + listed, used - matched))

    def _share_out(self, ours: int, matched: Mapping[int, int], live: list[AttemptOnGpu]) -> None:
        unknown = [attempt for attempt in live if attempt.grant.slot not in matched]
        for attempt in live:
            attempt.memory = matched.get(attempt.grant.slot, attempt.memory)
        # Where NVML names each of ours, the rest is a foreign process's that it has just listed.
        if not self._left and not self._has_figures:
            _distribute(unknown, max(0, ours - sum(matched.values())))
        alone = len(live) == 1 and not self._left
        self.guessed = set() if alone else {attempt.grant.slot for attempt in unknown}
        for attempt in live:
            slot = attempt.grant.slot
            if slot not in self.guessed:
                attempt.certain_peak = max(attempt.certain_peak, attempt.memory)
            self.peaks[slot] = max(attempt.certain_peak, attempt.memory)  # guesses must not pile up

    def _note_foreign_processes(self) -> None:
        for attempt in self.attempts.values():
            attempt.beside_job |= self.foreign_processes.busy
            attempt.beside_process |= (
                self.foreign_processes.computing or self.foreign_processes.busy
            )

    def _watts(self, gpu: Gpu, now: float) -> float | None:
        if gpu.energy is None or self.gpu.energy is None or self._looked_at in (None, now):
            return None
        return max(0, gpu.energy - self.gpu.energy) / 1000 / (now - (self._looked_at or 0))


def _distribute(attempts: Collection[AttemptOnGpu], total: int) -> None:
    """Makes their memory add up to `total`. Growth goes to the smallest, which are the newest."""
    known = sum(attempt.memory for attempt in attempts)
    if total < known:
        for attempt in attempts:
            attempt.memory = attempt.memory * total // known
        return
    rising = sorted(attempts, key=lambda attempt: attempt.memory)
    while rising and rising[-1].memory * len(rising) > total:
        total -= rising.pop().memory
    for attempt in rising:
        attempt.memory = total // len(rising)


_IDLE_BELOW = 40  # percent
_FEWEST_LOOKS = 5


class Idleness:
    """Notices a run that would have gained from sharing its GPUs."""

    def __init__(self) -> None:
        self._utilization, self._fullness = Mean(), Mean()
        self._looks = 0

    def see(self, gpus: Iterable[Occupancy]) -> None:
        in_use = [each.gpu for each in gpus if each.attempts and not each.gpu.exclusive]
        self._looks += bool(in_use)
        for gpu in in_use:
            self._utilization.add(gpu.utilization)
            if gpu.total_memory and gpu.free_memory is not None:
                self._fullness.add(1 - gpu.free_memory / gpu.total_memory)

    def advice(self, settings: Settings) -> str | None:
        utilization, packed = self._utilization.value, settings.per_gpu or settings.gpu_memory
        if utilization is None or self._looks < _FEWEST_LOOKS or packed not in (None, 1):
            return None
        if settings.gpus_per_trial.most > 1:  # which --per-gpu auto cannot go with
            return None
        if utilization >= _IDLE_BELOW or (self._fullness.value or 0) > 0.5:
            return None
        return (
            f"The GPUs were {utilization:.0f}% busy while trials ran. "
            "--per-gpu auto would put several trials on each, if that is faster."
        )
