"""Finds, by experiment, how many trials on one kind of GPU get the most done.

One GPU at a time runs a level above or below the limit. Trials differ in speed, so the evidence
is the same trials' step times at the two levels. Where trials do not report, or end too soon for
that, it is the durations of whole trials, of which it takes more to be sure.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import fmean, median

LEVELS = (1, 2, 3, 4, 6, 8, 12, 16)
_LEAST_GAIN = math.log(1.05)  # a higher level must get this much more done
_SHORTEST_SPAN = 0.25  # seconds; over less, the jitter of messages drowns the step time
_ENOUGH_SECONDS, _LONG_SECONDS = 1.0, 10.0
_SPANS = 8
_CLEAR = 0.15  # a gain nearer than this to the threshold waits for more spans
_MOST_TRIALS = 64  # durations at a level, after which their mean is believed


class Concurrency:
    """Counts the trials on one GPU, and sums that count over time."""

    def __init__(self) -> None:
        self.members: list[StepTimer] = []
        self._at = self._present = self._starting = 0.0

    def totals(self, now: float) -> tuple[float, float]:
        """The trial-seconds so far, of all trials and of those that have not reported yet.

        It must be called before each change of `members`.
        """
        elapsed, self._at = max(0.0, now - self._at), now
        self._present += elapsed * len(self.members)
        self._starting += elapsed * sum(member.step is None for member in self.members)
        return self._present, self._starting


class StepTimer:
    """Times one attempt's steps, separately for each number of trials on its GPU."""

    def __init__(self, uuid: str, concurrency: Concurrency, now: float) -> None:
        self.uuid, self.concurrency, self.began = uuid, concurrency, now
        self.step: int | None = None
        self.mean_level: float | None = None  # trials on its GPU, set when it ends
        self.rate = 0.0  # the log of its GPU's trials per second, if all were like this one
        self._first = self._last = (now, 0)
        self._span_began = now
        self._at_start = self._at_span = concurrency.totals(now)
        self._spans: dict[int, deque[tuple[float, int]]] = defaultdict(lambda: deque(maxlen=_SPANS))
        concurrency.members.append(self)

    def advance(self, step: int, now: float) -> bool:
        """Takes in a report. Returns whether it ends a span of time that can be compared."""
        seconds, first = now - self._span_began, self.step is None
        if self.step is not None:
            if step <= self._last[1]:
                return False
            self._last = now, step
            if seconds < _SHORTEST_SPAN:
                return False
        totals = self.concurrency.totals(now)
        steps, earlier = step - (self.step or 0), self._at_span
        self.step, self._span_began, self._at_span = step, now, totals
        if first:
            self._first = self._last = now, step
            return False
        present, starting = ((a - b) / seconds for a, b in zip(totals, earlier, strict=True))
        # A neighbour that is still starting uses no GPU yet, and would make the level look good.
        if abs(present - round(present)) > 0.2 or starting > 0.1 * present:
            return False
        self._spans[round(present)].append((seconds, steps))
        return True

    def step_time(self, level: int) -> float | None:
        spans = self._spans.get(level, ())
        seconds = sum(span[0] for span in spans)
        if seconds < (_ENOUGH_SECONDS if len(spans) > 1 else _LONG_SECONDS):
            return None
        return median(seconds / steps for seconds, steps in spans)

    @property
    def is_timed(self) -> bool:
        """Whether it lived long enough to have been compared at two levels."""
        return sum(map(len, self._spans.values())) >= 6 and any(map(self.step_time, self._spans))

    def knows_well(self, level: int) -> bool:
        spans = self._spans.get(level, ())
        return len(spans) == _SPANS or sum(span[0] for span in spans) >= _LONG_SECONDS

    def forget_all_but(self, level: int) -> None:
        for other in self._spans.keys() - {level}:
            del self._spans[other]

    def end(self, now: float, ran_through: bool) -> None:
        present = self.concurrency.totals(now)[0] - self._at_start[0]
        self.concurrency.members.remove(self)
        self.mean_level = 0.0
        if ran_through and now > self.began and present > 0:
            self.mean_level = present / (now - self.began)
            self.rate = math.log(self.mean_level / (now - self.began))

    def share_outside_steps(self, now: float) -> float | None:
        """The share of its time spent starting and ending, which a neighbour does not slow."""
        (start, first), (stop, last) = self._first, self._last
        if last <= first or now <= self.began:
            return None
        stepping = (stop - start) * (last - first + 1) / (last - first)
        return max(0.0, 1 - stepping / (now - self.began))


@dataclass
class Experiment:
    uuid: str
    level: int
    gains: dict[StepTimer, float] = field(default_factory=dict)  # log of the fuller level's gain
    rates: list[float] = field(default_factory=list)  # log of trials per second on the GPU
    # Trials are counted in the order of their start, or fast ones would be over-represented.
    uncounted: deque[StepTimer] = field(default_factory=deque)
    ended: int = 0
    promising: bool = False  # so every GPU takes part, to gather durations sooner


class Tuner:
    """Keeps the limit of trials a GPU for one model of GPU, and experiments to improve it."""

    def __init__(self) -> None:
        self.limit = 1
        self.gpus: set[str] = set()
        self._experiment: Experiment | None = None
        self._upward = True
        self._stride = 1  # levels to go up by: 2 while neighbours cost next to nothing
        self._rest = 0  # trials to end before the next experiment
        self._backoff, self._fresh_starts = 4, 2
        self._rates: deque[float] = deque(maxlen=2 * _MOST_TRIALS)  # at the limit
        self._outside: deque[float] = deque(maxlen=16)

    def limit_on(self, uuid: str) -> int:
        test = self._experiment
        if test is None or not (test.uuid == uuid or test.promising):
            return self.limit
        # The trials that were to be compared have ended too soon: measure the limit afresh.
        lacks_baseline = len(self._rates) < 2 <= len(test.rates)
        return self.limit if lacks_baseline else test.level

    def abandon(self, uuid: str) -> None:
        if self._experiment and self._experiment.uuid == uuid:
            self._experiment = None

    def started(self, timer: StepTimer) -> None:
        if self._experiment and self._tests(len(timer.concurrency.members)):
            self._experiment.uncounted.append(timer)

    def stepped(self, timer: StepTimer) -> None:
        test, before = self._experiment, timer.step_time(self.limit)
        level = len(timer.concurrency.members)
        if before is None:
            return
        if test is None:
            if level == self.limit:
                self._begin(timer)
            return
        level = test.level if level == self.limit else level  # either may have come first
        if timer.uuid == test.uuid and self._tests(level) and (after := timer.step_time(level)):
            # The gain in throughput, given that neighbours slow only the steps of a trial.
            outside = median(self._outside) if self._outside else 0.0
            gain = math.log(level / self.limit / (outside + (1 - outside) * after / before))
            gain = gain if level > self.limit else -gain
            if abs(gain - _LEAST_GAIN) < _CLEAR and not timer.knows_well(level):
                return
            test.gains[timer] = gain
            if 2 * len(test.gains) >= min(self.limit, level):
                self._conclude(median(test.gains.values()))

    def ended(self, timer: StepTimer, now: float, ran_through: bool) -> None:
        timer.end(now, ran_through)
        self._rest -= 1
        if round(timer.mean_level or 0) == self.limit:
            self._rates.append(timer.rate)
            if (share := timer.share_outside_steps(now)) is not None:
                self._outside.append(share)
        if self._has_lost_its_baseline(timer):
            self._experiment, self._fresh_starts = None, self._fresh_starts - 1
        elif test := self._experiment:
            test.ended += 1
            while test.uncounted and (level := test.uncounted[0].mean_level) is not None:
                rate = test.uncounted.popleft().rate
                test.rates += [rate] * self._tests(round(level))
            self._weigh_durations(test)
        elif len(self._rates) >= 2 and not timer.is_timed:  # else a report begins a better test
            self._begin(timer)

    def _has_lost_its_baseline(self, ended: StepTimer) -> bool:
        """Whether the only trial that was timed alone has ended before the experiment has.

        Starting again with another trial is then quicker than comparing whole durations.
        """
        test = self._experiment
        first = test and self.limit == 1 and self._fresh_starts and test.uuid == ended.uuid
        return bool(first and ended.step_time(1) and len(self._rates) < 2)

    def _tests(self, level: int) -> bool:
        """Whether this level counts for the experiment. Memory may keep a GPU below its aim."""
        assert self._experiment
        low, high = sorted((self.limit, self._experiment.level))
        return low <= level <= high and level != self.limit

    def _begin(self, timer: StepTimer) -> None:
        if self._rest > 0:
            return
        index = LEVELS.index(self.limit)
        self._upward = index == 0 or (self._upward and self.limit != LEVELS[-1])
        index = min(index + self._stride, len(LEVELS) - 1) if self._upward else index - 1
        self._experiment = Experiment(timer.uuid, LEVELS[index])
        for member in timer.concurrency.members:
            member.forget_all_but(self.limit)

    def _weigh_durations(self, test: Experiment) -> None:
        samples = test.rates, self._rates
        if test.ended > len(self.gpus) * (_MOST_TRIALS + 4 * self.limit + 2 * len(test.rates)):
            self._stay()  # memory or the CPUs seldom let the level be reached
            return
        if min(map(len, samples)) < 2:
            return
        means = [fmean(rates) for rates in samples]
        squares = sum((x - m) ** 2 for rates, m in zip(samples, means, strict=True) for x in rates)
        freedom = sum(map(len, samples)) - 2
        error = math.sqrt(squares / freedom * sum(1 / len(rates) for rates in samples))
        gain = (means[0] - means[1]) * (1 if self._upward else -1)
        test.promising = self._upward and gain - error > _LEAST_GAIN
        margin, ideal = (2 + 4 / freedom) * error, abs(math.log(test.level / self.limit))
        # Ruling out a small gain would take many trials at a level that may be losing.
        sure = gain - margin > _LEAST_GAIN if gain > _LEAST_GAIN else gain + margin < 0.7 * ideal
        if sure or len(test.rates) >= _MOST_TRIALS:
            self._conclude(gain)
        elif self._upward and len(test.rates) > 2 * len(self._rates):
            # More trials at this level cannot help, since durations at the limit are lacking.
            if gain > 0.3 * ideal and gain - error < _LEAST_GAIN:
                self._experiment, self._rest = None, len(test.rates) // 2
            else:
                self._conclude(gain if gain > 0.3 * ideal else 0.0)

    def _conclude(self, gain: float) -> None:
        assert self._experiment
        level, rates = self._experiment.level, self._experiment.rates
        if (gain > _LEAST_GAIN) != self._upward:
            self._stay()
            return
        self._stride = 2 if self._upward and gain > 0.8 * math.log(level / self.limit) else 1
        self.limit = level
        self._experiment = None
        self._rates.clear()
        self._rates.extend(rates)
        self._outside.clear()
        if self.limit == (LEVELS[-1] if self._upward else 1):
            self._stay()

    def _stay(self) -> None:
        """Keeps the limit, and plans a later try in the other direction, since trials change."""
        cost = self._experiment.ended if self._experiment and self.limit == 1 else 0
        self._experiment, strode = None, self._upward and self._stride > 1
        self._stride = 1
        if strode and self.limit != LEVELS[-1]:  # the level in between may yet pay
            return
        self._upward = not self._upward
        self._rest = self._backoff * max(self.limit * len(self.gpus), cost // 2)
        self._backoff *= 2
