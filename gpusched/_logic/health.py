"""Tells a faulty GPU, which NVML may call healthy, from a faulty objective."""

from collections import Counter
from collections.abc import Sequence

from gpusched._logic.diagnosis import blames_gpu
from gpusched._values.devices import Gpu
from gpusched._values.outcome import Outcome

STRIKES = 3


class Health:
    def __init__(self) -> None:
        self._strikes: Counter[str] = Counter()
        self._last_error: dict[str, str] = {}

    def record(self, gpus: Sequence[str], outcome: Outcome) -> dict[str, str]:
        """Take in an attempt's end. Returns the GPUs to set aside, each with its reason."""
        if blames_gpu(outcome):
            self._strikes.update(gpus)
            self._last_error.update(dict.fromkeys(gpus, outcome.message))
        if outcome.cause is not None:
            return {}
        for uuid in gpus:
            del self._strikes[uuid]
        return {
            uuid: f"{strikes} trials in a row failed on it while others succeeded elsewhere "
            f"({self._last_error[uuid]})"
            for uuid, strikes in self._strikes.items()
            if strikes >= STRIKES
        }

    def suspects(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """GPUs to rest until another's trial ends: failing fast, they would eat the budget."""
        suspects = [gpu for gpu in gpus if self._strikes[gpu.uuid] >= STRIKES]
        return suspects if len(suspects) < len(gpus) else []
