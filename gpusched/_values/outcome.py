"""How an attempt ended."""

from typing import Literal

from msgspec import Struct

State = Literal["COMPLETE", "PRUNED", "FAIL"]

Cause = Literal[
    "exception",
    "exit",
    "signal",
    "timeout",
    "stalled",
    "gpu-oom",
    "host-oom",
    "bad-value",
    "gpu-lost",
    "interrupted",
    "killed",
    "start-failed",
    "resized",  # of an attempt only: its trial goes on, on other GPUs
]


class Outcome(Struct, frozen=True, omit_defaults=True):
    state: State
    values: tuple[float, ...] | None = None
    cause: Cause | None = None
    message: str = ""  # one line
    details: str = ""  # a traceback, or the threads' stacks
    advice: str = ""
    caught: bool = False  # the exception is listed in `catch`


def failure(cause: Cause, message: str, details: str = "") -> Outcome:
    return Outcome("FAIL", cause=cause, message=message, details=details)


class TrialFailure(Exception):
    """Raised by a task, in the trial's process, to fail with a cause of its own choice."""

    def __init__(self, cause: Cause, message: str, details: str = "") -> None:
        super().__init__(message)
        self.outcome = failure(cause, message, details)
