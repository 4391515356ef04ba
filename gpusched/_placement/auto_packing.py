"""`--per-gpu auto`: packing by the memory and the throughput that trials turn out to have."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpusched._model import events as ev
from gpusched._model.devices import Gpu
from gpusched._placement.fixed_packing import FixedPacking
from gpusched._placement.policy import GpuState, Grant, Host, Measurement
from gpusched._placement.throughput import LEVELS, Concurrency, StepTimer, Tuner

_MARGIN = 1.1
_REMEMBERED = 40  # trials, since later ones may differ from earlier ones


def _quantile(values: Iterable[float], share: float) -> float:
    ranked = sorted(values)
    return ranked[int(len(ranked) * share)] if ranked else 0


@dataclass
class Footprint:
    """The GPU memory that one attempt has been seen to use."""

    began: float
    peak: int = 0
    early: int = 0  # at the first look after its first step
    grew_after: float = 0.0  # seconds until it last rose by more than the margin
    reports: int = 0

    def see(self, peak: int, now: float) -> None:
        if peak > self.peak * _MARGIN:
            self.grew_after = now - self.began
        self.peak = peak


class Forecast(NamedTuple):
    """An attempt's GPU memory before and after it grows. The times are seconds from now."""

    early: float
    late: float
    grows_in: float = 0.0
    ends_in: float = math.inf


class Forecaster:
    """How much GPU memory trials will have, and when, going by the trials before them."""

    def __init__(self) -> None:
        self.new_trial = Forecast(0, 0)
        self._past: deque[Footprint] = deque(maxlen=_REMEMBERED)
        self._growth = self._reports = 0.0

    def learn(self, footprint: Footprint) -> None:
        if footprint.peak:
            self._past.append(footprint)

    def update(self, running: Collection[Footprint]) -> None:
        """Forecasts the upper quartile. A larger trial that runs out of memory is retried."""
        peak = max(_quantile((f.peak for f in each), 0.75) for each in (self._past, running))
        stepped = [footprint for footprint in self._past if footprint.early]
        self._growth = _quantile((f.peak / f.early for f in stepped), 0.75)
        self._reports = _quantile((f.reports for f in stepped), 0.75)
        grown = [f.grew_after for f in stepped if f.peak > f.early * _MARGIN]
        early = _quantile((f.early for f in stepped), 0.75) if grown else peak
        self.new_trial = Forecast(early, peak, _quantile(grown, 0.25))

    def forecast(self, footprint: Footprint, now: float) -> Forecast:
        usual, age = self.new_trial, now - footprint.began
        early, late, ends_in = usual.early, usual.late, math.inf
        if footprint.early and self._growth:
            early, late = footprint.early, min(footprint.early * self._growth, usual.late)
            if footprint.reports <= self._reports:
                ends_in = age * ((self._reports + 1) / footprint.reports - 1)
        peak = footprint.peak
        return Forecast(max(early, peak), max(late, peak), usual.grows_in - age, ends_in)


def _fit(forecasts: Sequence[Forecast], space: float) -> bool:
    """Whether the attempts fit at all times, counting on the memory of those that end."""
    usable = space / _MARGIN
    if sum(forecast.late for forecast in forecasts) <= usable:
        return True
    return all(
        sum(o.late if o.grows_in <= then else o.early for o in forecasts if o.ends_in >= then)
        <= usable
        for then in sorted({math.inf, *(forecast.ends_in for forecast in forecasts)})
    )


@dataclass
class _Running:
    slot: int
    timer: StepTimer
    tuner: Tuner
    footprint: Footprint
    counts_by: type | None = None  # reports and logs may number their steps differently
    peak_rss: int = 0


class AutoPacking(FixedPacking):
    def __init__(self, gpus: Iterable[Gpu], memory: int = 0) -> None:
        super().__init__(gpus, LEVELS[-1], memory)
        self._tuners: dict[tuple[str | None, int | None], Tuner] = defaultdict(Tuner)
        self._concurrency: dict[str, Concurrency] = defaultdict(Concurrency)
        self._running: dict[int, _Running] = {}
        self._forecaster = Forecaster()
        self._rss_peaks: deque[int] = deque(maxlen=16)
        self._host: Host | None = None
        self._usual_rss = 0
        self._usual_cores = 1.0
        self._forecasts: dict[int, Forecast] = {}  # by slot

    def observe(self, event: ev.Event | Measurement) -> None:
        match event:
            case ev.Reported() | ev.Logged() if running := self._running.get(event.number):
                running.footprint.reports += 1
                running.counts_by = running.counts_by or type(event)
                counts = type(event) is running.counts_by
                if counts and running.timer.advance(event.step, event.time):
                    running.tuner.stepped(running.timer)
            case ev.AttemptStarted() if gpu := self._gpus.get(event.gpus[0]):
                timer = StepTimer(gpu.uuid, self._concurrency[gpu.uuid], event.time)
                tuner = self._tuners[gpu.name, gpu.total_memory]
                tuner.gpus.add(gpu.uuid)
                tuner.started(timer)
                footprint = Footprint(event.time)
                self._running[event.number] = _Running(event.slot, timer, tuner, footprint)
            case ev.AttemptEnded() if running := self._running.pop(event.number, None):
                self._learn_from(running, event)
            case Measurement():
                self._take_in(event)
            case ev.GpuWithdrawn():
                for tuner in self._tuners.values():
                    tuner.abandon(event.uuid)
        super().observe(event)

    def _learn_from(self, running: _Running, end: ev.AttemptEnded) -> None:
        cause, footprint = end.outcome.cause, running.footprint
        running.tuner.ended(running.timer, end.time, ran_through=cause is None)
        self._forecasts.pop(running.slot, None)
        if cause == "gpu-oom":  # it wanted more than it was seen to have
            footprint.see(footprint.peak * 3 // 2, end.time)
        if cause in (None, "gpu-oom"):
            self._forecaster.learn(footprint)
        if running.peak_rss:
            self._rss_peaks.append(running.peak_rss)

    def _take_in(self, look: Measurement) -> None:
        self._host, everyone = look.host, self._running.values()
        for running in everyone:
            running.footprint.see(look.peaks.get(running.slot, 0), look.time)
            # Where memory is split by guess, it is reliable only once all neighbours have reported.
            concerned = (
                running.timer.concurrency.members
                if running.slot in look.guessed
                else [running.timer]
            )
            if not running.footprint.early and all(timer.step is not None for timer in concerned):
                running.footprint.early = running.footprint.peak
            if tree := look.host.trees.get(running.slot):
                running.peak_rss = max(running.peak_rss, tree.rss)
        self._forecaster.update([running.footprint for running in everyone])
        self._forecasts = {
            r.slot: self._forecaster.forecast(r.footprint, look.time) for r in everyone
        }
        self._usual_rss = max([0, *self._rss_peaks, *(running.peak_rss for running in everyone)])
        # Threads that spin while they wait for the GPU would make any trial look like many.
        if cores := [min(1, t.cores) for t in look.host.trees.values() if t.cores is not None]:
            self._usual_cores = sum(cores) / len(cores)

    def _limit_on(self, gpu: Gpu) -> int:
        tuner = self._tuners.get((gpu.name, gpu.total_memory))
        return min(self._most_on(gpu), tuner.limit_on(gpu.uuid) if tuner else 1)

    def _has_room(self, state: GpuState, need: int, held: Collection[Grant]) -> bool:
        new_trial = self._forecaster.new_trial
        forecasts = [
            _at_least(self._forecasts.get(grant.slot, new_trial), grant.memory)
            for grant in state.grants
        ]
        forecasts.append(_at_least(new_trial, need))
        return _fit(forecasts, state.space) and self._host_has_room(held)

    def _host_has_room(self, held: Collection[Grant]) -> bool:
        if (host := self._host) is None or (len(held) + 1) * self._usual_cores > host.cpus:
            return False
        have = (tree.rss if (tree := host.trees.get(grant.slot)) else 0 for grant in held)
        to_come = sum(max(0, self._usual_rss - rss) for rss in have)
        return _MARGIN * (to_come + self._usual_rss) <= host.free_memory


def _at_least(forecast: Forecast, reserved: int) -> Forecast:
    if not reserved:
        return forecast
    least = reserved / _MARGIN  # a reservation holds its own margin
    return Forecast(max(forecast.early, least), max(forecast.late, least))
