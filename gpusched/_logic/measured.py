"""`--per-gpu auto`: packing by the memory and the throughput that trials turn out to have."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from gpusched._logic.declared import DeclaredPacking
from gpusched._logic.placement import Host, Lease, Measured, Room
from gpusched._logic.throughput import LEVELS, Crowd, Pace, Tuner
from gpusched._values import events as ev
from gpusched._values.devices import Gpu

_MARGIN = 1.1
_REMEMBERED = 40  # trials; a search drifts


@dataclass
class _Running:
    slot: int
    pace: Pace
    tuner: Tuner
    counts_by: type | None = None  # reports and logs may number their steps differently
    peak: int = 0
    early_peak: int = 0  # at the first look after its first step
    peak_rss: int = 0


def _high(values: Iterable[float]) -> float:
    """The ninth decile. The odd trial above it runs again with more room."""
    ranked = sorted(values)
    return ranked[len(ranked) * 9 // 10] if ranked else 0


class MeasuredPacking(DeclaredPacking):
    def __init__(self, gpus: Iterable[Gpu], memory: int = 0) -> None:
        super().__init__(gpus, LEVELS[-1], memory)
        self._tuners: dict[tuple[str | None, int | None], Tuner] = defaultdict(Tuner)
        self._crowds: dict[str, Crowd] = defaultdict(Crowd)
        self._running: dict[int, _Running] = {}
        self._peaks: deque[int] = deque(maxlen=_REMEMBERED)
        self._growths: deque[float] = deque(maxlen=_REMEMBERED)
        self._rss_peaks: deque[int] = deque(maxlen=_REMEMBERED)
        self._host: Host | None = None
        self._usual_peak = self._usual_rss = 0.0
        self._usual_cores = 1.0
        self._forecasts: dict[int, float] = {}  # of peak memory, by slot

    def observe(self, event: ev.Event | Measured) -> None:
        match event:
            case ev.Reported() | ev.Logged() if running := self._running.get(event.number):
                running.counts_by = running.counts_by or type(event)
                if type(event) is running.counts_by and running.pace.advance(
                    event.step, event.time
                ):
                    running.tuner.stepped(running.pace)
            case ev.AttemptStarted() if gpu := self._gpus.get(event.gpus[0]):
                pace = Pace(gpu.uuid, self._crowds[gpu.uuid], event.time)
                self._running[event.number] = _Running(event.slot, pace, self._tuner_of(gpu))
            case ev.AttemptEnded() if running := self._running.pop(event.number, None):
                self._learn_from(running, event)
            case Measured():
                self._take_in(event)
            case ev.GpuWithdrawn():
                for tuner in self._tuners.values():
                    tuner.abandon(event.uuid)
        super().observe(event)

    def _tuner_of(self, gpu: Gpu) -> Tuner:
        tuner = self._tuners[gpu.name, gpu.total_memory]
        tuner.gpus.add(gpu.uuid)
        return tuner

    def _learn_from(self, running: _Running, end: ev.AttemptEnded) -> None:
        ran_through = end.outcome.cause is None
        running.tuner.ended(running.pace, end.time, ran_through)
        self._forecasts.pop(running.slot, None)
        # One that ran out wanted more than it was seen to have.
        peak = running.peak * 3 // 2 if end.outcome.cause == "gpu-oom" else running.peak
        if peak and (ran_through or end.outcome.cause == "gpu-oom"):
            self._peaks.append(peak)
            if running.early_peak:
                self._growths.append(peak / running.early_peak)
        if running.peak_rss:
            self._rss_peaks.append(running.peak_rss)

    def _take_in(self, look: Measured) -> None:
        self._host, everyone = look.host, self._running.values()
        for running in everyone:
            running.peak = max(running.peak, look.peaks.get(running.slot, 0))
            if running.pace.step is not None:
                running.early_peak = running.early_peak or running.peak
            if tree := look.host.trees.get(running.slot):
                running.peak_rss = max(running.peak_rss, tree.rss)
        self._usual_peak = max(_high(self._peaks), _high(r.peak for r in everyone))
        self._usual_rss = max(_high(self._rss_peaks), _high(r.peak_rss for r in everyone))
        if cores := [min(1, t.cores) for t in look.host.trees.values() if t.cores is not None]:
            self._usual_cores = sum(cores) / len(cores)
        growth = _high(self._growths)
        self._forecasts = {
            running.slot: min(running.early_peak * growth, self._usual_peak)
            for running in everyone
            if running.early_peak and growth
        }

    def _limit_on(self, gpu: Gpu) -> int:
        tuner = self._tuners.get((gpu.name, gpu.total_memory))
        return min(self._most_on(gpu), tuner.limit_on(gpu.uuid) if tuner else 1)

    def _has_room(self, room: Room, need: int, held: Collection[Lease]) -> bool:
        taken = sum(
            max(
                lease.memory,
                _MARGIN * room.peaks.get(lease.slot, 0),
                _MARGIN * self._forecasts.get(lease.slot, self._usual_peak),
            )
            for lease in room.leases
        )
        fits = taken + max(need, _MARGIN * self._usual_peak) <= room.space
        return fits and self._host_has_room(held)

    def _host_has_room(self, held: Collection[Lease]) -> bool:
        if (host := self._host) is None or (len(held) + 1) * self._usual_cores > host.cpus:
            return False
        have = (tree.rss if (tree := host.trees.get(lease.slot)) else 0 for lease in held)
        to_come = sum(max(0, self._usual_rss - rss) for rss in have)
        return _MARGIN * (to_come + self._usual_rss) <= host.free_memory
