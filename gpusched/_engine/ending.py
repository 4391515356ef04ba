"""Why a run has ended before its budget was spent."""

from msgspec import Struct

from gpusched._model.errors import RunFailed
from gpusched._model.outcome import Outcome


class TrialTraceback(Exception):
    """Shows a trial's traceback above the error that it led to."""


def failed_because(message: str, outcome: Outcome) -> RunFailed:
    error = RunFailed(f"{message} {outcome.message}")
    error.__cause__ = TrialTraceback(f"{outcome.message}\n{outcome.details}".rstrip())
    return error


class Ending(Struct):
    error: BaseException | None = None
    interrupted: bool = False
    signal: int | None = None
    halt: Outcome | None = None  # what becomes of the trials that are running
