"""The state of one trial, folded from its events, and which trials no other beats."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from gpusched._model import events as ev
from gpusched._model.devices import Usage
from gpusched._model.outcome import Cause, Outcome, Site

UNFINISHED_CAUSES = ("interrupted", "gpu-lost")
"""No fault of the trial's: it runs again on resume, and does not count towards a budget."""


class AttemptSummary(Struct):
    gpus: tuple[str, ...]
    slot: int
    started: float
    ended: float | None = None
    outcome: Outcome | None = None
    usage: Usage | None = None

    @property
    def resized(self) -> bool:
        return self.outcome is not None and self.outcome.cause == "resized"

    @property
    def discarded(self) -> bool:
        """Whether it ran again because it shared a variable or a file with another trial."""
        return self.outcome is not None and self.outcome.cause == "conflict"

    @property
    def seconds(self) -> float:
        return 0.0 if self.ended is None else self.ended - self.started


class TrialSummary(Struct):
    number: int
    call: int
    replaces: int | None = None
    replaced_by: int | None = None
    state: str = "RUNNING"
    cause: Cause | None = None
    values: tuple[float, ...] | None = None
    params: dict[str, Any] = {}
    attempts: list[AttemptSummary] = []
    outcome: Outcome | None = None  # known before the storage has it
    step: int | None = None
    latest_value: float | None = None
    metrics: dict[str, float] | None = None
    feasible: bool = True
    seeded_as: tuple[dict[str, int], int] | None = None
    node: str = ""  # this and the host are set only where several nodes are read as one
    host: str = ""

    @property
    def finished(self) -> bool:
        return self.state != "RUNNING"

    @property
    def message(self) -> str:
        return self.outcome.message if self.outcome else ""

    @property
    def site(self) -> Site | None:
        """The line at which it failed."""
        return self.outcome.site if self.outcome else None

    @property
    def kind_of_failure(self) -> tuple[object, ...]:
        """Equal for trials that raised one type of exception on one line.

        Where time or memory runs out is chance, so such failures go by their message.
        """
        site = self.site if self.cause in ("exception", "exit", "start-failed") else None
        if site and self.cause == "exception":
            return self.cause, self.message.partition(":")[0], site.file, site.line
        return self.cause, message_pattern(self.message), site and (site.file, site.line)

    @property
    def gpus(self) -> tuple[str, ...]:
        """The GPUs of its last attempt."""
        return self.attempts[-1].gpus if self.attempts else ()

    @property
    def resize_chain(self) -> list[AttemptSummary]:
        """Its last attempt, after those that led to it by being resized."""
        first = len(self.attempts) - 1
        while first > 0 and self.attempts[first - 1].resized:
            first -= 1
        return self.attempts[first:]

    @property
    def is_candidate(self) -> bool:
        """Whether it can be the best: it is complete, and breaks no constraint."""
        return self.state == "COMPLETE" and self.feasible

    def apply(self, event: ev.Event) -> None:
        match event:
            case ev.AttemptStarted():
                self.attempts.append(AttemptSummary(event.gpus, event.slot, event.time))
            case ev.Suggested():
                self.params[event.name] = event.value
            case ev.Reported():
                self.step, self.latest_value = event.step, event.value
            case ev.Logged():
                self.metrics = (self.metrics or {}) | event.metrics
            case ev.ResultReceived():
                self.outcome = event.outcome
            case ev.AttemptEnded():
                self.outcome = event.outcome if event.final else None
                if self.attempts:
                    self.attempts[-1].ended = event.time
                    self.attempts[-1].outcome = event.outcome
                    self.attempts[-1].usage = event.usage
                if event.outcome.cause == "conflict":
                    self.step = self.latest_value = self.metrics = None
            case ev.AttemptDiscarded() if self.attempts:
                self.attempts[-1].outcome = event.outcome
                self.step = self.latest_value = self.metrics = None
            case ev.TrialFinished():
                self.state, self.values, self.cause = event.state, event.values, event.cause
                self.params.update(event.params)
                self.feasible = event.feasible


def count_failures(trials: Iterable[TrialSummary]) -> tuple[int, int]:
    """Counts the failed trials, and all that count. An exception in `catch` is no failure."""
    not_their_fault = *UNFINISHED_CAUSES, "killed"
    own = [t for t in trials if t.replaced_by is None and t.cause not in not_their_fault]
    return sum(t.state == "FAIL" and not (t.outcome and t.outcome.caught) for t in own), len(own)


def without_numbers(text: str) -> str:
    return re.sub(r"0x[0-9a-f]+|-?\d+(\.\d+)?(e[+-]?\d+)?", "#", text)


def message_pattern(message: str) -> str:
    """An error's message without the numbers and quoted values that vary from trial to trial."""
    return re.sub(r"""(?<!\w)('[^']*'|"[^"]*")""", "#", without_numbers(message))


def sign_of(direction: str) -> int:
    """Gives the factor that turns a value into a loss."""
    return -1 if direction == "maximize" else 1


def pareto_front(trials: Iterable[TrialSummary], directions: Sequence[str]) -> list[TrialSummary]:
    """Returns the trials that no other dominates, the best in the first objective first."""
    import numpy

    signs = list(map(sign_of, directions))
    ranked = sorted(
        (
            ([sign * value for sign, value in zip(signs, trial.values, strict=True)], trial)
            for trial in trials
            if trial.is_candidate and trial.values and len(trial.values) == len(signs)
        ),
        key=lambda pair: (pair[0], pair[1].number),
    )
    front: list[TrialSummary] = []
    kept, last_kept = numpy.empty((len(signs), len(ranked))), None
    for losses, trial in ranked:  # in this order, only an earlier trial can beat a later one
        column = numpy.array(losses)[:, None]
        if losses == last_kept or not (kept[:, : len(front)] <= column).all(axis=0).any():
            kept[:, len(front)], last_kept = losses, losses
            front.append(trial)
    return front


def beyond_best(trials: Sequence[TrialSummary], keep: int, directions: Sequence[str]) -> list[int]:
    """The trials outside the best `keep`. With several objectives, the least dominated are best."""
    signs = list(map(sign_of, directions))
    losses = {
        trial.number: [sign * value for sign, value in zip(signs, trial.values, strict=False)]
        for trial in trials
        if trial.values and trial.feasible
    }

    def rank(trial: TrialSummary) -> tuple[bool, bool, int, list[float], int]:
        loss = losses.get(trial.number, [])
        dominated_by = sum(
            other != loss and all(a <= b for a, b in zip(other, loss, strict=False))
            for other in (losses.values() if len(directions) > 1 else ())
        )
        return not trial.is_candidate, not loss, dominated_by, loss, trial.number

    return [trial.number for trial in sorted(trials, key=rank)[keep:]]
