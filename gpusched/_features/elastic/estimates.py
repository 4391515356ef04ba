"""How long a trial has left: its speed on each share, a restart's cost, and its last step."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median, median_low

from gpusched._features.elastic.shares import Part, Scaling, Share, Whole

PRIOR = Scaling(alpha=1.5, beta=1.1)
"""The scaling that is assumed until a trial has been timed on two shares."""

_INTERVALS_KEPT = 32
_FEWEST_INTERVALS, _FEWEST_SECONDS = 3, 1.0
_LONG_ENOUGH = 30.0  # seconds, however few the intervals
_TRIALS_KEPT = 32


@dataclass
class TrialTimings:
    """The times of one trial's steps and restarts, over all its attempts."""

    step: int | None = None  # the highest
    share: Share = field(default_factory=lambda: Whole(1))
    start_up: float = 0.0  # from an attempt's start to its first report, less a step
    restart: float | None = None  # from its last report before a resize to the next, less a step
    alpha: float | None = None
    beta: float | None = None
    _intervals: dict[Share, deque[tuple[int, float]]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_INTERVALS_KEPT))
    )
    _saves: tuple[int, int] | None = None  # the steps of the last two
    _reported_at: float = 0.0
    _began: float = 0.0
    _resized: bool = False
    _reports: int = 0  # of this attempt
    _gap: tuple[int, float, float] = (0, 0.0, 0.0)  # steps, seconds, seconds of this attempt
    _steady: bool = False  # its share is as it was at the last report

    def begin(self, now: float, resized: bool) -> None:
        self._began, self._resized, self._reports, self._steady = now, resized, 0, False
        if not resized:  # a retry may start from any step
            self.step = self._saves = None

    def put_on(self, share: Share) -> None:
        self._steady &= share == self.share
        self.share = share

    def advance(self, step: int, now: float) -> None:
        if self.step is not None and step <= self.step:
            return
        steps, seconds = step - (self.step or 0), now - self._reported_at
        if not self._reports:
            self._gap = steps, seconds, now - self._began
        elif self._steady and seconds > 0:
            self._intervals[self.share].append((steps, seconds))
            self._compare_shares()
        if self._reports == 1:
            self._time_start(steps, seconds)
        self.step, self._reported_at, self._steady = step, now, True
        self._reports += 1

    def note_save(self) -> None:
        last = self._saves[1] if self._saves else -1
        if self.step is not None and self.step > last:
            self._saves = last, self.step

    @property
    def keeps_saving(self) -> bool:
        """Whether it saves regularly, and not just once or only while it improved."""
        if self._saves is None or self.step is None:
            return False
        before, last = self._saves
        return self.step - last <= 2 * (last - before)

    @property
    def has_reported(self) -> bool:
        """Whether this attempt has reported a new step."""
        return self._reports > 0

    @property
    def under_way(self) -> bool:
        """Whether its speed is known well enough for a move. A second move needs more steps."""
        return self._reports > 1 and (not self._resized or self.share in self._well_timed())

    def step_alone(self, scaling: Scaling) -> float | None:
        """Seconds for one step on one GPU."""
        if not (known := self._well_timed() or list(self._intervals)):
            return None
        timed = self.share if self.share in known else known[-1]
        return self._pace(timed) / scaling.factor(timed)

    def _well_timed(self) -> list[Share]:
        return [share for share, intervals in self._intervals.items() if _are_enough(intervals)]

    def _pace(self, share: Share) -> float:
        """Seconds a step, leaving out the slowest interval, which may include a warm-up."""
        intervals = sorted(self._intervals[share], key=lambda each: each[1] / each[0])
        steps, seconds = zip(*intervals[: max(1, len(intervals) - 1)], strict=True)
        return float(sum(seconds) / sum(steps))

    def _time_start(self, steps: int, seconds: float) -> None:
        steps_across, across, to_first_report = self._gap
        self.start_up = max(0.0, to_first_report - seconds)
        if self._resized:
            self.restart = max(self.start_up, across - steps_across * seconds / steps)

    def _compare_shares(self) -> None:
        """Estimates alpha and beta from this trial alone, since trials differ in speed."""
        timed = sorted(self._well_timed(), key=lambda share: share.size)
        whole = [share for share in timed if isinstance(share, Whole)]
        if len(whole) > 1:
            narrow, wide = whole[0], whole[-1]
            ratio = self._pace(wide) * wide.gpus / (self._pace(narrow) * narrow.gpus)
            self.beta = _factor(ratio, wide.gpus - narrow.gpus)
        if len(single := [share for share in timed if share.size <= 1]) > 1:
            full, empty = single[0], single[-1]
            self.alpha = _factor(
                self._pace(full) / self._pace(empty), _trials_on_gpu(full) - _trials_on_gpu(empty)
            )


def _are_enough(intervals: deque[tuple[int, float]]) -> bool:
    seconds = sum(seconds for _, seconds in intervals)
    if len(intervals) < _FEWEST_INTERVALS:
        return seconds >= _LONG_ENOUGH
    return seconds >= _FEWEST_SECONDS or len(intervals) == _INTERVALS_KEPT


def _trials_on_gpu(share: Share) -> int:
    return share.trials if isinstance(share, Part) else 1


def _factor(ratio: float, times: int) -> float:
    """The factor for each of `times` steps. It is at least 1, since less is probably noise."""
    return min(max(1.0, float(ratio ** (1 / times))), 100.0)


class RunTimings:
    """A trial's own figures where it has them, else the usual ones of this run."""

    def __init__(self) -> None:
        self._trials: dict[int, TrialTimings] = {}  # the latest that have measured something

    def note(self, number: int, timings: TrialTimings) -> None:
        if timings.alpha or timings.beta or timings.restart is not None:
            self._trials[number] = timings
            if len(self._trials) > _TRIALS_KEPT:
                del self._trials[next(iter(self._trials))]

    @property
    def usual(self) -> Scaling:
        trials = self._trials.values()
        return Scaling(
            _typical((timings.alpha for timings in trials), PRIOR.alpha),
            _typical((timings.beta for timings in trials), PRIOR.beta),
        )

    @property
    def knows_beta(self) -> bool:
        return any(timings.beta for timings in self._trials.values())

    def scaling_of(self, timings: TrialTimings) -> Scaling:
        usual = self.usual
        return Scaling(timings.alpha or usual.alpha, timings.beta or usual.beta)

    def restart_of(self, timings: TrialTimings) -> float:
        if timings.restart is not None:
            return timings.restart
        return max(timings.start_up, _typical((c.restart for c in self._trials.values()), 0.0))


def _typical(values: Iterable[float | None], default: float) -> float:
    return median([value for value in values if value is not None] or [default])


_REMEMBERED = 200

Facts = Mapping[str, float]
"""A trial's numeric parameters and logged metrics."""


@dataclass(frozen=True)
class _Finished:
    last_step: int
    complete: bool
    facts: Facts


class Lengths:
    """At which step a trial will end, by what its user states and what finished trials show."""

    def __init__(self, stated: int | str | None) -> None:
        self._stated = stated
        self._finished: deque[_Finished] = deque(maxlen=_REMEMBERED)
        self._rule: tuple[str, float, int] | None = None

    def learn(self, last_step: int, complete: bool, facts: Facts) -> None:
        self._finished.append(_Finished(last_step, complete, facts))
        if complete:
            self._rule = _rule_of([trial for trial in self._finished if trial.complete])

    def last_step(self, step: int, facts: Facts) -> int | None:
        """The likely last step of a trial that has got this far and may yet be pruned."""
        ends = [(t.last_step, t.complete) for t in self._finished if t.last_step >= step]
        if (own := self._own_last_step(facts)) is None:
            return median_low(end for end, _ in ends) if ends else None
        if step > own + 1:  # it has outrun its total, whether it counts from 0 or from 1
            return None
        return median_low([own, *(own if complete else min(end, own) for end, complete in ends)])

    def latest_step(self, facts: Facts) -> float:
        """Its last step if it is never pruned. Infinite if that is not known."""
        if (own := self._own_last_step(facts)) is not None:
            return own
        ends = {trial.last_step for trial in self._finished if trial.complete}
        return ends.pop() if len(ends) == 1 else math.inf

    def _own_last_step(self, facts: Facts) -> int | None:
        stated = facts.get(self._stated) if isinstance(self._stated, str) else self._stated
        if stated is not None:
            return int(stated) - 1
        if self._rule and self._rule[0] in facts:
            name, steps_per_unit, offset = self._rule
            return round(facts[name] * steps_per_unit) - offset
        return None


def _rule_of(complete: list[_Finished]) -> tuple[str, float, int] | None:
    """The parameter, such as `epochs`, to which every trial's length was in proportion."""
    latest = complete[-1]
    lengths_differ = any(trial.last_step != latest.last_step for trial in complete)
    for name, value in latest.facts.items():
        for offset in (1, 0) if value > 1 else ():
            ratio = (latest.last_step + offset) / value
            if (lengths_differ or ratio == 1) and all(
                round(trial.facts.get(name, 0) * ratio) == trial.last_step + offset
                for trial in complete
            ):
                return name, ratio, offset
    return None
