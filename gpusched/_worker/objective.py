"""Calls the objective, and says what came of it."""

import inspect
import math
import os
import re
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import optuna
from msgspec.structs import replace

from gpusched._model.assignment import FOLLOWER
from gpusched._model.errors import one_line
from gpusched._model.events import json_safe
from gpusched._model.messages import Result
from gpusched._model.outcome import EXIT_ADVICE, Outcome, TrialFailure, failure
from gpusched._model.text import describe, shorten
from gpusched._model.units import counted
from gpusched._worker import exceptions
from gpusched._worker.client import Suspended
from gpusched._worker.context import as_float
from gpusched._worker.objects.snapshot import Snapshot
from gpusched._worker.tracebacks import users_line, users_traceback

Objective = Callable[[optuna.Trial], Any]

_MESSAGE_LIMIT = 500
_ERROR_LIMIT = 8000


class Extension(Protocol):
    """A feature's part in a trial's process. It reaches each trial with the objective."""

    def around(self, trial: optuna.Trial) -> AbstractContextManager[None]:
        """Wraps the objective. What the objective raises passes through it."""


@dataclass
class Work:
    """What every trial of one `optimize` call runs."""

    study: optuna.Study
    objective: Objective
    catch: tuple[type[BaseException], ...] = ()
    extensions: list[Extension] = field(default_factory=list)  # the first is the outermost
    # Called in a fork's supervisor with the last attempt's variables. Later trials see the effect.
    between_trials: list[Callable[[dict[str, str]], None]] = field(default_factory=list)

    @cached_property
    def snapshot(self) -> Snapshot:
        """All that the objective can reach, as it was when this was first asked for."""
        return Snapshot.of(self.objective, self.study)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "snapshot"}


def call_objective(work: Work, trial: optuna.Trial) -> tuple[Outcome, str]:
    """The outcome, and the whole text of the exceptions behind it."""
    try:
        with ExitStack() as stack:
            for extension in work.extensions:
                stack.enter_context(extension.around(trial))
            returned = work.objective(trial)
        if os.environ.get(FOLLOWER):  # only rank 0 needs to return a value
            return Outcome("COMPLETE"), ""
        return _outcome_of(returned, len(work.study.directions)), ""
    except optuna.TrialPruned as pruned:
        return Outcome("PRUNED", message=shorten(str(pruned), _MESSAGE_LIMIT)), ""
    except TrialFailure as error:
        return error.outcome, error.errors
    except Suspended as error:
        return failure("resized", str(error)), ""
    except SystemExit as error:
        message = f"sys.exit({error.code!r}) at {users_line(error)}, with no result"
        message, details = shorten(message, _MESSAGE_LIMIT), users_traceback(error)
        return failure("exit", message, details, EXIT_ADVICE), shorten(str(error), _ERROR_LIMIT)
    except BaseException as error:
        message = shorten(_headline(error), _MESSAGE_LIMIT)
        caught = isinstance(error, work.catch)
        outcome = Outcome("FAIL", None, "exception", message, users_traceback(error), caught=caught)
        return replace(outcome, exception=exceptions.pack(error)), _chain_text(error)


def result_of(outcome: Outcome, errors: str) -> Result:
    """Makes the message for an outcome, with its text made safe to send."""
    message, details = json_safe(outcome.message), json_safe(outcome.details)
    sendable = replace(outcome, message=message, details=details)
    return Result(sendable, time.monotonic(), json_safe(errors))


def _headline(error: BaseException) -> str:
    """Returns an error in one line, or the rank's own if torch's `spawn` has wrapped it."""
    if type(error).__name__ == "ProcessRaisedException":
        frames_and_cause = str(error).rpartition("Traceback (most recent call last):")[2]
        if cause := re.search(r"^\S.*", frames_and_cause, re.MULTILINE):
            return f"rank {getattr(error, 'error_index', '?')}: {cause[0]}"
    return one_line(error)


def _outcome_of(returned: Any, objectives: int) -> Outcome:
    def bad(reason: str) -> Outcome:
        return failure("bad-value", f"the objective returned {reason}")

    if type(returned) is float and objectives == 1 and not math.isnan(returned):
        return Outcome("COMPLETE", (returned,))  # the checks below would copy some 50 pages
    if returned is None:
        return bad("None; is a `return` missing?")
    if inspect.iscoroutine(returned):
        returned.close()
        return bad("a coroutine; call asyncio.run inside a plain function")
    if isinstance(returned, str | bytes):
        return bad(f"the text {describe(returned)}, not a number")
    several = isinstance(returned, Sequence) or len(getattr(returned, "shape", ())) == 1
    items = list(returned) if several else [returned]
    if len(items) != objectives:
        has = counted(objectives, "objective")
        return bad(f"{counted(len(items), 'value')}, but the study has {has}")
    try:
        values = tuple(map(as_float, items))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return bad(f"{describe(returned)}, which is not a number")
    if any(map(math.isnan, values)):
        return bad("NaN (nan is no result)" if objectives == 1 else f"NaN among {values}")
    return Outcome("COMPLETE", values)


def _chain_text(error: BaseException | None) -> str:
    texts: list[str] = []
    while error is not None and len(texts) < 10:
        texts.append(shorten("".join(traceback.format_exception_only(error)), _ERROR_LIMIT))
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return "\n".join(texts)
