"""Water-filling, after Fluid (Yu, Liu and Chowdhury, MLSys 2021): who gets how much of a pool.

`replan` applies it to running trials, for which a change of share costs a restart.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpusched._model.units import Width


@dataclass(frozen=True)
class Whole:
    """So many GPUs, with no other trial on them."""

    gpus: int

    @property
    def size(self) -> float:
        return self.gpus


@dataclass(frozen=True)
class Part:
    """One GPU between so many trials."""

    trials: int

    @property
    def size(self) -> float:
        return 1 / self.trials


Share = Whole | Part


def share_of(gpus: int, trials: int) -> Share:
    return Part(trials) if trials > 1 else Whole(gpus)


@dataclass(frozen=True)
class Scaling:
    """By what factor each further neighbour (alpha) or GPU (beta) adds to a trial's time."""

    alpha: float = 1.0
    beta: float = 1.0

    def factor(self, share: Share) -> float:
        """The time on this share, where the time alone on one GPU is 1."""
        if isinstance(share, Part):
            return self.alpha ** min(share.trials - 1, 100)
        return self.beta ** min(share.gpus - 1, 100) / share.gpus


@dataclass(frozen=True)
class Work:
    """What a trial has left to do."""

    seconds: float  # alone on one GPU
    scaling: Scaling = Scaling()

    def time_on(self, share: Share) -> float:
        return self.seconds * self.scaling.factor(share)


def capacity(gpus: int, per_gpu: int, width: Width) -> int:
    """The most trials that `water_fill` can serve."""
    return gpus * per_gpu if width.least == 1 else gpus // width.least


def water_fill(works: Sequence[Work], gpus: int, per_gpu: int, width: Width) -> list[Share]:
    """A share for each, in proportion to its time. Together they never exceed `gpus`."""
    if len(works) > capacity(gpus, per_gpu, width):
        raise ValueError(f"{len(works)} trials do not fit on {gpus} GPUs")
    filling = _Filling(works, gpus, per_gpu, width)
    filling.trim()
    while filling.improve():
        pass
    return filling.shares()


class _Filling:
    """The widths while `water_fill` works them out. 0 stands for a part of a GPU."""

    def __init__(self, works: Sequence[Work], gpus: int, per_gpu: int, width: Width) -> None:
        self._works, self._gpus, self._per_gpu = works, gpus, per_gpu
        self._least = 0 if width.least == 1 and per_gpu > 1 else width.least
        self._most = [_fastest_width(work.scaling, width, gpus) for work in works]
        total = sum(work.seconds for work in works) or 1.0
        self._widths = [
            min(max(math.floor(gpus * work.seconds / total), self._least), most)
            for work, most in zip(works, self._most, strict=True)
        ]

    def trim(self) -> None:
        widths = self._widths
        while not self._fits(widths):
            widest = max(range(len(widths)), key=lambda n: (widths[n], -self._works[n].seconds))
            widths[widest] -= 1

    def improve(self) -> bool:
        """Gives a slow trial a spare GPU, or a faster trial's. The paper has no such step."""
        widths = self._widths
        slowest_first = sorted(range(len(widths)), key=lambda n: -self._time(n, widths[n]))
        for taker in (n for n in slowest_first if widths[n] < self._most[n]):
            ends = self._time(taker, widths[taker])
            gains = self._time(taker, widths[taker] + 1) < ends
            givers = [
                n
                for n in reversed(slowest_first)
                if gains and n != taker and widths[n] > self._least
                if max(self._time(n, widths[n] - 1), self._time(n, widths[n])) < ends
            ]
            for giver in (None, *givers):
                changed = [w + (n == taker) - (n == giver) for n, w in enumerate(widths)]
                if self._fits(changed):
                    self._widths = changed
                    return True
        return False

    def shares(self) -> list[Share]:
        packed = self._widths.count(0)
        trials = math.ceil(packed / math.ceil(packed / self._per_gpu)) if packed else 0
        return [Whole(width) if width else share_of(1, trials) for width in self._widths]

    def _time(self, index: int, width: int) -> float:
        return self._works[index].time_on(Whole(width) if width else Part(self._per_gpu))

    def _fits(self, widths: list[int]) -> bool:
        return sum(widths) + math.ceil(widths.count(0) / self._per_gpu) <= self._gpus


def _fastest_width(scaling: Scaling, width: Width, gpus: int) -> int:
    """The width above which communication costs more than a further GPU gains."""
    widths = range(width.least, min(width.most, gpus) + 1)
    return min(widths, key=lambda count: scaling.factor(Whole(count)))


_MARGIN = 0.05  # of the time left, since that is an estimate


@dataclass(frozen=True)
class Resizable:
    """A trial that could be resized."""

    gpus: tuple[str, ...]
    share: Share
    work: Work
    restart: float  # seconds
    is_a_guess: bool = False  # no trial has been timed at two widths yet
    overrun: float = 1.0  # by what factor its work may turn out larger

    @property
    def left(self) -> float:
        return self.work.time_on(self.share)

    def left_on(self, share: Share) -> float:
        """The time left after a move to this share, with a margin for errors."""
        margin = max(_MARGIN * self.left, self.restart if self.is_a_guess else 0.0)
        return self.restart + self.work.time_on(share) + margin

    def is_faster_on(self, share: Share) -> bool:
        return self.left_on(share) < self.left

    def is_cheaper_on(self, share: Share) -> bool:
        """Whether a move to this share would use less GPU time."""
        return share.size * (self.restart + self.work.time_on(share)) < self.share.size * self.left


def replan(
    trials: Mapping[int, Resizable], gpus: set[str], per_gpu: int, width: Width
) -> dict[int, Share]:
    """The new shares. `gpus` are those that no trial outside `trials` is on.

    A trial whose change does not pay stays where it is, and the rest is shared out afresh.
    """
    idle = len(gpus.difference(*(trial.gpus for trial in trials.values())))
    open_to_change, gpus = dict(trials), set(gpus)
    while open_to_change:
        if len(open_to_change) > capacity(len(gpus), per_gpu, width):
            stays = min(open_to_change, key=lambda n: (gpus.issuperset(trials[n].gpus), n))
        else:
            works = [trial.work for trial in open_to_change.values()]
            shares = zip(open_to_change, water_fill(works, len(gpus), per_gpu, width), strict=True)
            changes = {n: share for n, share in shares if _differ(share, trials[n].share)}
            if (least := _least_worthwhile(changes, trials, idle)) is None:
                return changes
            stays = least
        gpus -= set(open_to_change.pop(stays).gpus)
    return {}


def _differ(first: Share, second: Share) -> bool:
    return first != second and not (isinstance(first, Part) and isinstance(second, Part))


def _least_worthwhile(
    changes: Mapping[int, Share], trials: Mapping[int, Resizable], idle: int
) -> int | None:
    """The first trial whose change does not pay."""
    shortest_first = sorted(changes, key=lambda n: trials[n].left)
    wider = [n for n in shortest_first if changes[n].size > trials[n].share.size]
    for number in wider:
        if not trials[number].is_faster_on(changes[number]):
            return number
    wanted = sum(_whole(changes[n]) - _whole(trials[n].share) for n in wider)
    longest = max((trials[n].left for n in wider), default=0.0)
    for number in (n for n in reversed(shortest_first) if n not in wider):
        trial, share = trials[number], changes[number]
        ends_in_time = trial.left_on(share) * trial.overrun < longest
        helps = wanted > idle and trial.is_cheaper_on(share) and ends_in_time
        if not (helps or trial.is_faster_on(share)):
            return number
    return None


def _whole(share: Share) -> int:
    return share.gpus if isinstance(share, Whole) else 0
