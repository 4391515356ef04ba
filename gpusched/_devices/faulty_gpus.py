"""Tells a faulty GPU, which NVML may call healthy, from parameters that raise CUDA errors.

Failures alone prove nothing: a sampler may dwell where every trial fails. So a trial that fails on
a GPU with a run of failures is tried once on another, and only its success there is evidence.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec import Struct

_SUSPECT_AFTER = 3  # trials in a row
_PROOFS = 3  # trials that failed on it and then succeeded elsewhere
_CHANCE = 1e-5  # that a sound GPU fails as often in a row, where trials fail at random
_FIRST_PAUSE = 10, 60.0  # attempts that end elsewhere, or seconds, whichever comes first
_MOST_DOUBLINGS = 5
_MOST_IGNORED = 8


class _Record(Struct):
    """How trials have fared on one GPU."""

    failures: int = 0
    successes: int = 0
    failed_elsewhere: int = 0  # trials in a row that failed on it, and then on another
    # The following count from its last success.
    streak: set[int] = set()
    proofs: int = 0
    to_ignore: int = 0  # further failures that lead to no second try
    withdrawals: int = 0
    last_error: str = ""


class FaultEvidence:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = defaultdict(_Record)
        self._failed_on: dict[int, set[str]] = {}
        self._ended = 0
        self._withdrawn_until: dict[str, tuple[int, float]] = {}

    def failed(self, number: int, gpus: Sequence[str], error: str) -> bool:
        """Take in a CUDA error. Returns whether the trial should be tried on another GPU."""
        self._ended += 1
        earlier = self._failed_on.get(number, set())
        self._failed_on[number] = earlier.union(gpus)
        for record in (self._records[uuid] for uuid in earlier.difference(gpus)):
            if not record.proofs:  # where most parameters fail, few trials need a second try
                record.failed_elsewhere += 1
                record.to_ignore = min(record.failed_elsewhere, _MOST_IGNORED)
        for record in map(self._records.__getitem__, gpus):
            record.failures += 1
            record.streak.add(number)
            record.last_error = error
        suspects = [self._records[uuid] for uuid in gpus if self._is_suspect(uuid) and not earlier]
        is_due = any(not record.to_ignore for record in suspects)
        for record in suspects:
            record.to_ignore = max(0, record.to_ignore - 1)
        return is_due

    def succeeded(self, number: int, gpus: Sequence[str], now: float) -> dict[str, str]:
        """Returns the GPUs to set aside, each with its reason."""
        self._ended += 1
        for uuid in gpus:
            record = self._records[uuid]
            self._records[uuid] = _Record(
                record.failures, record.successes + 1, record.failed_elsewhere
            )
        faulty = {}
        for uuid in sorted(self._failed_on.pop(number, ())):
            record = self._records[uuid]
            if number in record.streak:
                record.proofs += 1
                record.failed_elsewhere = record.to_ignore = 0
            unlikely = self._failure_rate() ** len(record.streak) < _CHANCE
            if record.proofs >= _PROOFS and unlikely and uuid not in self._withdrawn_until:
                factor = 2 ** min(record.withdrawals, _MOST_DOUBLINGS)
                attempts, seconds = _FIRST_PAUSE
                self._withdrawn_until[uuid] = (
                    self._ended + factor * attempts,
                    now + factor * seconds,
                )
                record.withdrawals += 1
                faulty[uuid] = (
                    f"{len(record.streak)} trials in a row failed on it, and {record.proofs} of "
                    f"them then succeeded elsewhere ({record.last_error}). It is tried again later"
                )
        return faulty

    def readmit(self, now: float, *, everyone: bool = False) -> list[str]:
        """Ends the withdrawals that are due, and returns those GPUs."""
        due = [
            uuid
            for uuid, (ended, time) in self._withdrawn_until.items()
            if everyone or self._ended >= ended or now >= time
        ]
        for uuid in due:
            del self._withdrawn_until[uuid]
        return due

    def gpus_to_retry_on(self, number: int, gpus: Collection[str], width: int) -> list[str]:
        """Chooses the GPUs on which a retry would best show whether the trial is at fault."""
        others = [uuid for uuid in gpus if uuid not in self._failed_on.get(number, ())]
        others.sort(key=lambda uuid: len(self._records[uuid].streak))
        return others[:width] + [uuid for uuid in others[width:] if not self._is_suspect(uuid)]

    def met_faulty_gpu(self, number: int) -> bool:
        return any(self._records[uuid].withdrawals for uuid in self._failed_on.get(number, ()))

    def _failure_rate(self) -> float:
        """The failure rate on GPUs that are not suspect. It errs high while trials are few."""
        working = [record for uuid, record in self._records.items() if not self._is_suspect(uuid)]
        failures = sum(record.failures for record in working)
        return (failures + 1) / (failures + sum(record.successes for record in working) + 2)

    def _is_suspect(self, uuid: str) -> bool:
        return len(self._records[uuid].streak) >= _SUSPECT_AFTER
