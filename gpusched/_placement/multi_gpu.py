"""`--gpus-per-trial 2`: several whole GPUs for a trial, granted together or not at all.

They are of one model, and as well connected as can be.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations

from gpusched._model.devices import Gpu
from gpusched._model.errors import SetupError
from gpusched._model.units import Width, counted
from gpusched._placement.fixed_packing import FixedPacking, obstacle
from gpusched._placement.policy import GpuState, Grant, Request, Wait, free_slot

Distances = Mapping[str, Mapping[str, int]]
"""How far apart two GPUs are, by their UUIDs. A lower number means a faster link."""

_UNKNOWN = 100


def families(gpus: Iterable[Gpu]) -> list[list[Gpu]]:
    """Groups GPUs by model, the largest first. Each MIG instance is a group of its own."""
    found: dict[object, list[Gpu]] = defaultdict(list)
    for gpu in gpus:
        model = gpu.name, round((gpu.total_memory or 0) / 2**32)  # ECC takes a little memory
        found[model if gpu.instance is None else gpu.uuid].append(gpu)
    return sorted(found.values(), key=lambda family: -(family[0].total_memory or 0))


def widest(gpus: Iterable[Gpu]) -> int:
    """The largest number of these GPUs that one trial could have."""
    return max(map(len, families(gpus)), default=0)


def closest(gpus: Sequence[Gpu], count: int, distances: Distances) -> list[Gpu]:
    """Chooses `count` GPUs of one model whose slowest link is fastest. Empty if there are none."""

    def distance(first: Gpu, second: Gpu) -> int:
        return distances.get(first.uuid, {}).get(second.uuid, _UNKNOWN)

    def grown_from(seed: Gpu, family: list[Gpu]) -> list[Gpu]:
        group, rest = [seed], [gpu for gpu in family if gpu is not seed]
        while len(group) < count:
            group.append(min(rest, key=lambda gpu: max(distance(gpu, own) for own in group)))
            rest.remove(group[-1])
        return sorted(group, key=lambda gpu: gpu.index)

    def spread(group: list[Gpu]) -> tuple[int, int]:
        links = [distance(*pair) for pair in combinations(group, 2)]
        return max(links, default=0), sum(links)

    large_enough = [family for family in families(gpus) if len(family) >= count]
    groups = [grown_from(seed, family) for family in large_enough for seed in family]
    return min(groups, key=spread, default=[])


class MultiGpuPlacement(FixedPacking):
    def __init__(
        self,
        gpus: Iterable[Gpu],
        least: int,
        distances: Distances,
        per_gpu: int | None = None,
        memory: int = 0,
    ) -> None:
        super().__init__(gpus, per_gpu if least == 1 else 1, memory)
        self._least, self._distances = least, distances

    @property
    def slots(self) -> int:
        if self._least == 1:
            return super().slots
        return sum(len(family) // self._least for family in families(self._gpus.values()))

    def place(
        self, request: Request, states: Sequence[GpuState], held: Collection[Grant]
    ) -> Grant | Wait:
        return self._place_on(self._least, request, states, held)

    def _place_on(
        self, width: int, request: Request, states: Sequence[GpuState], held: Collection[Grant]
    ) -> Grant | Wait:
        if width == 1:
            return super().place(request, states, held)
        fitting = [f for f in families(state.gpu for state in states) if len(f) >= width]
        most = max((family[0].total_memory or 0 for family in fitting), default=0)
        largest = [gpu for f in fitting if (f[0].total_memory or 0) == most for gpu in f]
        lacked_memory = request.most_on_gpu is not None
        free = [gpu for gpu in self._free(states) if gpu in largest or not lacked_memory]
        if group := closest(free, width, self._distances):
            uuids = tuple(gpu.uuid for gpu in group)
            return Grant(free_slot(held), uuids, self._memory, 1, on_largest=group[0] in largest)
        reasons = {
            state.gpu.label: why for state in states if (why := obstacle(state, self._memory))
        }
        if not held and not reasons:
            lack = f"a trial needs {width} GPUs of one model, and the pool has too few left"
            reasons = {state.gpu.label: lack for state in states}
        return Wait(reasons, tuple(gpu.uuid for gpu in free))

    def _free(self, states: Sequence[GpuState]) -> list[Gpu]:
        return [r.gpu for r in states if not (r.grants or r.kept or obstacle(r, self._memory))]


def in_groups(freest_first: Sequence[Gpu], count: int, width: int, near: Distances) -> list[Gpu]:
    """Chooses `count` GPUs on which as many trials of this width as possible can run."""
    chosen: list[Gpu] = []
    rest = list(freest_first)
    while len(chosen) + width <= count and (group := closest(rest, width, near)):
        chosen += group
        rest = [gpu for gpu in rest if gpu not in group]
    return [*chosen, *rest][:count]


def check_width(width: Width, gpus: Sequence[Gpu]) -> str | None:
    """Raises SetupError if no trial could ever start. Returns what the user should know."""
    option, most = f"--gpus-per-trial {width}", widest(gpus)
    if most < width.least:
        if len(gpus) < width.least:
            raise SetupError(
                f"{option} is more than the pool's {counted(len(gpus), 'GPU')}. "
                f"Use --gpus-per-trial {most}, or give the run more with --gpus."
            )
        models = "".join(f"\n  {gpu.label}: {gpu.name}" for gpu in gpus)
        raise SetupError(
            f"{option} needs {width.least} whole GPUs of one model. "
            f"Use --gpus-per-trial {most}, or choose others with --gpus. The pool has:{models}"
        )
    if most < width.most:
        return f"{option}: the pool can give one trial {counted(most, 'GPU')} at most."
    spare = sum(len(family) % width.least for family in families(gpus))
    if spare and not width.elastic:
        return f"{option} leaves {counted(spare, 'GPU')} of the pool idle."
    return None
