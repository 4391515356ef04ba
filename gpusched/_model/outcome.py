"""How an attempt ended."""

import enum
import signal
from typing import Final, Literal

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
    "conflict",  # of an attempt only: it shared a variable or a file with another, and runs again
]
SUSPENDED: Final = "resized"  # as the event log spells it
EXIT_ADVICE = "The objective must return its value, not exit."
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Supply(enum.Enum):
    """Whether a source has a further trial."""

    READY = enum.auto()
    LATER = enum.auto()  # it depends on what running trials do next
    STANDBY = enum.auto()  # spent, unless another node dies
    SPENT = enum.auto()


class Site(Struct, frozen=True):
    """The line of the user's code at which an attempt failed."""

    file: str
    line: int
    function: str
    source: str  # empty where only the stacks are known, as after a timeout


class Outcome(Struct, frozen=True, omit_defaults=True):
    state: State
    values: tuple[float, ...] | None = None
    cause: Cause | None = None
    message: str = ""  # one line
    details: str = ""  # a traceback, or the threads' stacks
    advice: str = ""
    caught: bool = False  # the exception is listed in `catch`
    # What the diagnosis made of the libraries' errors, where the cause leaves it open.
    may_lack_memory: bool = False
    may_be_gpu_fault: bool = False
    site: Site | None = None  # what the event log keeps of the details
    exception: bytes = b""  # the objective's, packed; it is never stored


def failure(cause: Cause, message: str, details: str = "", advice: str = "") -> Outcome:
    return Outcome("FAIL", cause=cause, message=message, details=details, advice=advice)


class TrialFailure(Exception):
    """Raised by a task, in the trial's process, to fail with a cause of its own choice."""

    def __init__(self, cause: Cause, message: str, details: str = "", errors: str = "") -> None:
        """`errors` is what another program said, for the diagnosis."""
        super().__init__(message)
        self.outcome, self.errors = failure(cause, message, details), errors


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
