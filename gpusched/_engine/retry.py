"""Whether a trial gets another attempt, and what Optuna is told when it does not."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpusched._model.devices import Usage
from gpusched._model.outcome import Outcome
from gpusched._model.settings import Settings
from gpusched._placement.policy import Grant, Request

_MOST_FREE_ATTEMPTS = 4  # or foreign jobs could make a trial run out of memory for ever


class PastAttempt(Struct, frozen=True):
    grant: Grant
    outcome: Outcome
    usage: Usage | None = None


def next_request(number: int, past: Sequence[PastAttempt], settings: Settings) -> Request | None:
    """What the trial's next attempt needs; None if the last attempt was final."""
    last = past[-1].outcome
    if last.state != "FAIL" or last.cause in ("interrupted", "killed"):
        return None
    request, free_attempts, own_failures = Request(number), 0, 0
    for attempt in past:
        hopeless = request.most_on_gpu == 1 and settings.use_busy_gpus
        if lacked_room(attempt) and free_attempts < _MOST_FREE_ATTEMPTS and not hopeless:
            request = Request(number, most_on_gpu=1) if free_attempts else _roomier(number, attempt)
            free_attempts += 1
        elif attempt.outcome.cause not in ("gpu-lost", "resized", "conflict"):
            own_failures += 1
    in_doubt = past[-1].usage and past[-1].usage.gpu_in_doubt
    return request if in_doubt or own_failures <= settings.retries else None


def lacked_room(attempt: PastAttempt) -> bool:
    """Whether the attempt failed for memory that it could have had in another place."""
    outcome, shared = attempt.outcome, bool(attempt.usage and attempt.usage.shared)
    if outcome.cause == "gpu-oom":
        return shared or not attempt.grant.on_largest
    return shared and outcome.may_lack_memory


def _roomier(number: int, attempt: PastAttempt) -> Request:
    """Asks for twice the memory, and for half as many trials on the GPU."""
    usage = attempt.usage or Usage()
    memory = 2 * max(attempt.grant.memory, usage.peak_gpu_memory or 0)
    return Request(number, memory, most_on_gpu=(usage.neighbours + 2) // 2)


def as_recorded(outcome: Outcome, settings: Settings) -> Outcome:
    return replace(outcome, state="PRUNED") if outcome.cause in settings.prune_on else outcome


def failures_in_a_row(so_far: int, outcome: Outcome) -> int:
    """Updates the count. Failures that the user expects or has caused do not add to it."""
    if outcome.state != "FAIL":
        return 0
    return so_far if outcome.caught or outcome.cause in ("interrupted", "killed") else so_far + 1
