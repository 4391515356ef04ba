"""Whether a trial gets another attempt, and what Optuna is told when it does not."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpusched._logic.placement import Lease, Request
from gpusched._values.devices import Usage
from gpusched._values.outcome import Outcome
from gpusched._values.settings import Settings


@dataclass(frozen=True)
class PastAttempt:
    lease: Lease
    outcome: Outcome
    usage: Usage | None = None


def next_request(number: int, past: Sequence[PastAttempt], settings: Settings) -> Request | None:
    """What the trial's next attempt needs; None if the last attempt was final."""
    last = past[-1].outcome
    if last.state != "FAIL" or last.cause in ("interrupted", "killed"):
        return None
    own_failures = sum(attempt.outcome.cause != "gpu-lost" for attempt in past)
    return Request(number) if own_failures <= settings.retries else None


def as_recorded(outcome: Outcome, settings: Settings) -> Outcome:
    return replace(outcome, state="PRUNED") if outcome.cause in settings.prune_on else outcome


def failures_in_a_row(so_far: int, outcome: Outcome) -> int:
    """A failure that is recorded as pruned counts as pruned: the user expects those."""
    if outcome.state != "FAIL":
        return 0
    return so_far if outcome.caught or outcome.cause in ("interrupted", "killed") else so_far + 1
