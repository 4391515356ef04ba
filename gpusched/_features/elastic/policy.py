"""`--gpus-per-trial 1-4`: GPUs that no new trial needs go to the trials with most left to do."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from msgspec.structs import replace

from gpusched._features.elastic.estimates import Lengths, RunTimings, TrialTimings
from gpusched._features.elastic.shares import (
    Part,
    Resizable,
    Share,
    Whole,
    Work,
    replan,
    share_of,
    water_fill,
)
from gpusched._model import events as ev
from gpusched._model.devices import Gpu
from gpusched._model.outcome import SUSPENDED
from gpusched._model.settings import Settings
from gpusched._placement.fixed_packing import obstacle
from gpusched._placement.multi_gpu import Distances, MultiGpuPlacement, closest, families, widest
from gpusched._placement.policy import GpuState, Grant, Measurement, Request, Wait


@dataclass(frozen=True)
class Move:
    """A trial's next attempt is to run on these GPUs."""

    number: int
    gpus: tuple[str, ...]
    left: float  # expected seconds if it stays
    left_after: float  # and if it moves, the restart included


@dataclass
class _Trial:
    timings: TrialTimings = field(default_factory=TrialTimings)
    facts: dict[str, float] = field(default_factory=dict)
    steps: set[int] = field(default_factory=set)  # those that it has reported
    slot: int | None = None  # None between attempts
    gpus: tuple[str, ...] = ()
    promised: tuple[str, ...] = ()
    resized: bool = False


class ElasticPlacement(MultiGpuPlacement):
    def __init__(self, gpus: Iterable[Gpu], settings: Settings, distances: Distances) -> None:
        self._width, per_gpu = settings.gpus_per_trial, settings.per_gpu
        assert per_gpu != "auto"
        super().__init__(gpus, self._width.least, distances, per_gpu, settings.gpu_memory or 0)
        self.to_come: int | None = None  # new trials that the run has yet to start, if known
        self.starts_over: int | None = None  # a trial that did not go on from its checkpoint
        self.stops_between_calls = True  # until that has cost a trial a report
        self.timings = RunTimings()
        self._lengths = Lengths(settings.total_steps)
        self._trials: dict[int, _Trial] = {}

    # ---- learning ----

    def observe(self, event: ev.Event | Measurement) -> None:
        match event:
            case ev.Reported() if trial := self._trials.get(event.number):
                self._take_report(trial, event)
            case ev.Logged() if event.number in self._trials:
                self.note_facts(event.number, event.metrics.items())
            case ev.AttemptStarted():
                trial = self._trials.setdefault(event.number, _Trial())
                trial.timings.begin(event.time, trial.resized)
                trial.slot, trial.gpus, trial.promised = event.slot, event.gpus, ()
                self._note_shares()
            case ev.AttemptEnded() if trial := self._trials.get(event.number):
                self._take_end(trial, event)
                self._note_shares()
        super().observe(event)

    def note_facts(self, number: int, facts: Iterable[tuple[str, object]]) -> None:
        """Notes parameters or metrics, one of which may be the trial's number of steps."""
        self._trials[number].facts.update(
            (name, value)
            for name, value in facts
            if isinstance(value, int | float) and 0 < value < 2**53
        )

    def note_save(self, number: int) -> None:
        self._trials[number].timings.note_save()

    def is_repeat(self, number: int, step: int) -> bool:
        """Whether a resize has made the trial go through this step again."""
        trial = self._trials[number]
        return trial.resized and step in trial.steps

    def step_lost_before(self, number: int, step: int) -> int | None:
        """The step that a trial with evenly spaced reports has skipped in a resize, if any."""
        trial = self._trials[number]
        if not trial.resized or trial.timings.has_reported:
            return None
        steps = sorted(trial.steps)
        strides = {later - earlier for earlier, later in pairwise(steps)}
        due = steps[-1] + min(strides) if len(strides) == 1 else step
        return due if due < step else None

    def lacks_total(self, number: int) -> bool:
        trial = self._trials[number]
        step = trial.timings.step
        return step is not None and self._lengths.last_step(step, trial.facts) is None

    def _take_report(self, trial: _Trial, report: ev.Reported) -> None:
        if self.is_repeat(report.number, report.step) and report.step == min(trial.steps):
            self.starts_over = report.number
        trial.steps.add(report.step)
        trial.timings.advance(report.step, report.time)
        self.timings.note(report.number, trial.timings)

    def _take_end(self, trial: _Trial, end: ev.AttemptEnded) -> None:
        trial.slot, trial.gpus, trial.resized = None, (), end.outcome.cause == SUSPENDED
        if not trial.resized:
            trial.promised, trial.steps = (), set()
        if end.final or end.held:  # a held one has done all its steps, and waits for no GPU
            del self._trials[end.number]
            if end.outcome.cause is None and trial.timings.step is not None:
                self._lengths.learn(
                    trial.timings.step, end.outcome.state == "COMPLETE", trial.facts
                )

    def _note_shares(self) -> None:
        for trial in self._trials.values():
            if trial.gpus:
                together = sum(other.gpus[:1] == trial.gpus[:1] for other in self._trials.values())
                trial.timings.put_on(share_of(len(trial.gpus), together))

    # ---- placing ----

    def place(
        self, request: Request, states: Sequence[GpuState], held: Collection[Grant]
    ) -> Grant | Wait:
        states = self._without_promises(states, request.number)
        trial = None if request.number is None else self._trials.get(request.number)
        if trial and trial.promised:
            return self._keep_promise(trial.promised, request, states, held)
        width = self._opening_width(states) if request.number is None else self._least
        return self._place_on(width, request, states, held)

    def _without_promises(self, states: Sequence[GpuState], number: int | None) -> list[GpuState]:
        kept = {uuid for n, trial in self._trials.items() if n != number for uuid in trial.promised}
        return [replace(state, kept=True) if state.gpu.uuid in kept else state for state in states]

    def _opening_width(self, states: Sequence[GpuState]) -> int:
        """The width for a new trial, assuming that all trials to come are alike."""
        free = self._free(states)
        if not self.to_come or self.to_come * self._least >= len(free):
            return self._least
        alike = [Work(1.0, self.timings.usual)] * self.to_come
        width = max(share.size for share in water_fill(alike, len(free), 1, self._width))
        return max(self._least, min(int(width), widest(free)))

    def _keep_promise(
        self,
        gpus: tuple[str, ...],
        request: Request,
        states: list[GpuState],
        held: Collection[Grant],
    ) -> Grant | Wait:
        own = [state for state in states if state.gpu.uuid in gpus]
        grant = self._place_on(len(gpus), request, own, held)
        if isinstance(grant, Grant):
            most = max(state.gpu.total_memory or 0 for state in states)
            return replace(grant, on_largest=(own[0].gpu.total_memory or most) > 0.9 * most)
        started = {trial.slot for trial in self._trials.values()}
        if any(grant.slot not in started for state in own for grant in state.grants):
            return Wait(gpus=gpus)  # held only while the study is asked for a trial
        width = max(self._least, min(len(gpus), widest(self._free(states))))
        return self._place_on(width, request, states, held)

    # ---- resizing ----

    def move_for(self, number: int, states: Sequence[GpuState]) -> Move | None:
        """Where the trial should go, if it were stopped now. Changes nothing."""
        trial = self._trials[number]
        own = self._resizable(trial)
        if not (own and trial.timings.under_way) or self.starts_over is not None:
            return None
        states = self._without_promises(self._open_to(trial, states), number)
        shares: dict[int, Share] = {}
        if not self._is_anything_queued():
            shares = self._replan(states)
        elif self._is_anyone_kept_waiting(states) and len(trial.gpus) > self._least:
            narrowest = Whole(self._least)
            shares = {number: narrowest} if own.is_cheaper_on(narrowest) else {}
        if number not in shares:
            return None
        target = shares[number]
        if isinstance(target, Part):
            gpus = self._shared_gpu_for(trial, shares, states)
        else:
            gpus = self._whole_gpus(trial, target.gpus, states)
            if len(gpus) < target.gpus:  # others have yet to narrow
                target = Whole(len(gpus))
                gpus = gpus if gpus and own.is_faster_on(target) else ()
        if not gpus or set(gpus) == set(trial.gpus):
            return None
        return Move(number, gpus, own.left, own.restart + own.work.time_on(target))

    def promise(self, move: Move) -> None:
        """No other trial gets these GPUs until this one's next attempt has."""
        self._trials[move.number].promised = move.gpus

    def has_idle_gpu(self, states: Sequence[GpuState]) -> bool:
        free = self._free(self._without_promises(states, None))
        return bool(free) and not self._is_anything_queued()

    def _retries_waiting(self) -> bool:
        return any(trial.slot is None and not trial.promised for trial in self._trials.values())

    def _is_anything_queued(self) -> bool:
        return self.to_come != 0 or self._retries_waiting()

    def _is_anyone_kept_waiting(self, states: Sequence[GpuState]) -> bool:
        on_the_move = any(trial.promised for trial in self._trials.values())
        has_room = len(self._free(states)) >= self._least
        return bool(self.to_come or self._retries_waiting()) and not (has_room or on_the_move)

    def _open_to(self, trial: _Trial, states: Sequence[GpuState]) -> list[GpuState]:
        """The GPUs of the trial's model, with the grants of the attempts that have begun."""
        usable = [state for state in states if not obstacle(state, self._memory)]
        models = families(self._gpus.values())
        same_model = {g.uuid for f in models if any(g.uuid in trial.gpus for g in f) for g in f}
        started = {other.slot for other in self._trials.values()}
        return [
            replace(state, grants=[grant for grant in state.grants if grant.slot in started])
            for state in usable
            if state.gpu.uuid in same_model
        ]

    def _resizable(self, trial: _Trial) -> Resizable | None:
        timings, gpus = trial.timings, trial.promised or trial.gpus
        if not (timings.keeps_saving and gpus) or timings.step is None:
            return None
        scaling = self.timings.scaling_of(timings)
        last = self._lengths.last_step(timings.step, trial.facts)
        if last is None or (step_alone := timings.step_alone(scaling)) is None:
            return None
        work = Work(max(0, last - timings.step) * step_alone, scaling)
        together = sum(
            (other.promised or other.gpus)[:1] == gpus[:1] for other in self._trials.values()
        )
        return Resizable(
            gpus,
            share_of(len(gpus), together),
            work,
            self.timings.restart_of(timings),
            is_a_guess=not self.timings.knows_beta,
            overrun=max(1, self._lengths.latest_step(trial.facts) - timings.step)
            / max(1, last - timings.step),
        )

    def _replan(self, states: Sequence[GpuState]) -> dict[int, Share]:
        pool = {state.gpu.uuid for state in states}
        resizables, taken = {}, set[str]()
        for number, trial in self._trials.items():
            resizable = self._resizable(trial)
            if resizable and pool.issuperset(resizable.gpus):
                resizables[number] = resizable
            else:
                taken.update(trial.promised or trial.gpus)
        per_gpu = min((self._most_on(state.gpu) for state in states), default=1)
        return replan(resizables, pool - taken, max(1, per_gpu), self._width)

    def _whole_gpus(self, trial: _Trial, count: int, states: Sequence[GpuState]) -> tuple[str, ...]:
        """Chooses `count` GPUs for the trial alone, or fewer if there are not so many."""
        free = [
            state.gpu
            for state in states
            if not state.kept and all(grant.slot == trial.slot for grant in state.grants)
        ]
        if (count := min(count, len(free))) < self._least:
            return ()
        return tuple(gpu.uuid for gpu in closest(free, count, self._distances))

    def _shared_gpu_for(
        self, trial: _Trial, shares: dict[int, Share], states: Sequence[GpuState]
    ) -> tuple[str, ...]:
        """A GPU whose trials are all meant to share it, or else one of its own."""
        sharing = {
            other.slot
            for number, other in self._trials.items()
            if other is not trial and not other.promised
            if isinstance(shares.get(number, other.timings.share), Part)
        }
        own = [grant for state in states for grant in state.grants if grant.slot == trial.slot]
        if len(own) == 1 and own[0].most_on_gpu:  # it has run out of memory on a shared GPU
            return ()
        shared = [r for r in states if r.grants and all(e.slot in sharing for e in r.grants)]
        if isinstance(grant := self._place_on(1, Request(), shared, ()), Grant):
            return grant.gpus
        return trial.gpus[:1]  # where the others can join it
