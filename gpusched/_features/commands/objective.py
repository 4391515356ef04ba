"""Commands as objectives. They run in the trial's process, like any other."""

import math
import os
import shlex
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import optuna
from msgspec import structs

from gpusched._features.commands.child import REPORT_DESCRIPTOR, CannotStart, Child
from gpusched._features.commands.crashes.verdict import CRASH_SIGNALS, Failure
from gpusched._features.commands.crashes.watch import watching
from gpusched._features.commands.sweep.appending import with_arguments
from gpusched._features.commands.sweep.arguments import Delivery
from gpusched._features.commands.sweep.command_line import JSON_FILE, TRIAL_FACTS, CommandLine
from gpusched._features.commands.sweep.space import (
    UNROUNDED,
    Choice,
    Distribution,
    Range,
    Rounded,
    Value,
    multiple,
)
from gpusched._metrics.progress import Progress, Unreadable
from gpusched._metrics.reading import Metric, most_like
from gpusched._model.assignment import SUSPENDABLE, Assignment, assignment
from gpusched._model.outcome import Cause, TrialFailure, signal_name
from gpusched._model.text import known_secrets, shorten
from gpusched._worker.client import remark
from gpusched._worker.procfs import oom_kills
from gpusched._worker.remote import stored_trial
from gpusched._worker.sources import tell_of_command

_WENT_ON = (
    "The command went on after this failure. If it does not matter, catch it in that program, "
    "or end its line in `|| true`."
)


class Tracker:
    """An experiment tracker's part in one trial. A feature provides a class with these methods."""

    def __init__(
        self,
        progress: Progress,
        metrics: Sequence[Metric],
        config: Mapping[str, Any] | None,
        needs_config: bool,
        defaults: Mapping[str, str],
    ) -> None:
        """May set variables for the command."""

    def names_seen(self) -> list[str]:
        return []

    def conclude(self) -> None:
        """Raises Unreadable if the command's result cannot be that of the trial."""


@dataclass(frozen=True)
class SweptCommand:
    delivery: Delivery
    metrics: tuple[Metric, ...]
    grace: float
    tracker: type[Tracker]
    by_exit_status: bool  # there is no metric, so all that succeed have the value 0

    @property
    def command_line(self) -> CommandLine:
        return self.delivery.command_line

    def with_arguments(self, arguments: Sequence[str]) -> "SweptCommand":
        """Gives the same objective with further arguments at the end of its command."""
        words = with_arguments(self.command_line.words, arguments)
        line = replace(self.command_line, words=words)
        return replace(self, delivery=replace(self.delivery, command_line=line))

    def __call__(self, trial: optuna.Trial) -> list[float]:
        values = {
            p.name: _draw(trial, p.name, p.distribution) for p in self.command_line.parameters
        }
        given = _given()
        own = given.dir, given.checkpoint_dir, str(given.number), str(given.seed)
        facts = dict(zip(TRIAL_FACTS, own, strict=True))
        if any(JSON_FILE in word for word in self.command_line.words):
            path = Path(given.dir, "params.json")
            path.write_text(self.command_line.as_json(values))
            facts[JSON_FILE] = str(path)
        arguments = self.command_line.fill(values, facts)
        progress = Progress(trial, self.metrics, given.resized_after)
        plan = self.delivery
        config = self.command_line.nested(values) if plan.gives_config else None
        tracker = self.tracker(progress, self.metrics, config, plan.needs_config, plan.defaults)
        tell_of_command(arguments)
        run_command(arguments, progress, self.grace, "the command", not self.by_exit_status)
        os.environ.pop(SUSPENDABLE, None)  # it has ended, and its last line may be yet to report
        try:
            last_values = progress.finish()
            tracker.conclude()
        except Unreadable as reason:
            raise _failure("bad-value", str(reason), arguments) from None
        if self.by_exit_status:
            return [0.0]
        results = []
        for index, result in enumerate(last_values):
            metric = self.metrics[index] if self.metrics else None
            if result is None and given.resized_after is not None:  # it had no step left
                stored = stored_trial(trial).intermediate_values
                result = stored.get(given.resized_after)
            if result is None:
                said = "\n".join(progress.last_lines(3))
                raise _failure("bad-value", _missing(metric, progress, tracker), arguments, said)
            if math.isnan(result):
                what = metric.name if metric else "the metric"
                raise _failure("bad-value", f"the last value of {what} was NaN", arguments)
            results.append(result)
        return results


def _given() -> Assignment:
    given = assignment()
    assert given is not None
    return given


def _draw(trial: optuna.Trial, name: str, distribution: Distribution) -> Value:
    number: float
    match distribution:
        case Choice(options):
            return options[trial.suggest_categorical(name, list(options))]
        case Range(int(low), int(high), log, step):
            number = trial.suggest_int(name, low, high, step=int(step or 1), log=log)
        case Range(low, high, log, step):
            number = trial.suggest_float(name, low, high, step=step, log=log)
            if step:
                number = multiple(round((number - low) / step), step, low)
        case Rounded(drawn, unit):  # the study holds both the draw and what the command got
            number = multiple(round(_draw(trial, name + UNROUNDED, drawn).data / unit), unit)
            return _draw(trial, name, Range(number, number))
    return Value(number, str(number))


def _environment(given: Assignment) -> dict[str, str]:
    """torchrun takes its defaults from PET_ variables, and would ignore MASTER_PORT."""
    defaults = {"PYTHONUNBUFFERED": "1"}
    if "MASTER_PORT" in os.environ:
        defaults["PET_MASTER_PORT"] = os.environ["MASTER_PORT"]
    if given.gpus:
        defaults["PET_NPROC_PER_NODE"] = str(len(given.gpus))
    return defaults | dict(os.environ)


def run_command(
    arguments: Sequence[str], progress: Progress, grace: float, name: str, is_ranked: bool
) -> None:
    """Returns only if the command succeeded, with all the work that its shells have started."""
    given, kills_before = _given(), oom_kills()
    with watching() as watch:
        try:
            child = Child(progress, grace, kept=bool(given.address))
            status = child.run(arguments, _environment(given) | watch.variables)
        except CannotStart as reason:
            message = f"could not start {arguments[0]}: {reason}"
            raise _failure("start-failed", message, arguments) from None
        if status is None:
            raise optuna.TrialPruned
        last_lines = progress.last_lines(200)
        inner = watch.failures(is_ranked, arguments, last_lines, progress.ends_in_traceback)
    crash = next((failure for failure in inner if failure.counts), None)
    if status == 0 and not crash:
        for failure in inner[:1]:
            text = f"{_quoted(failure)} exited with status {failure.status}, but {name} went on"
            remark(f"{text} and counts as finished.", topic=f"passed over {failure.command}")
        return
    went_on = ""
    if status == 0 and crash:
        name, status, went_on = _quoted(crash), crash.status, _WENT_ON
    killed_by = None if status is None else CRASH_SIGNALS.get(status, max(-status, 0))
    traceback = known_secrets().hide(crash.traceback) if crash else ""
    cause: Cause = "signal"
    if killed_by in (None, signal.SIGKILL) and oom_kills() != kills_before:
        cause, message = "host-oom", "was killed by the kernel's out-of-memory (OOM) killer"
    elif killed_by != 0:
        message = f"was killed by {signal_name(killed_by) if killed_by else 'a signal'}"
    else:
        last = traceback.splitlines()[-1:] or ([] if went_on else progress.last_lines(1))
        cause, message = "exit", ": ".join([f"exited with status {status}", *last])
    error = _failure(cause, f"{name} {message}", arguments, traceback)
    details = "\n".join(filter(None, [error.outcome.details, traceback]))
    error.outcome = structs.replace(
        error.outcome, details=details, advice=went_on or error.outcome.advice
    )
    raise error


def _quoted(failure: Failure) -> str:
    return f"`{shorten(known_secrets().hide(failure.command), 120)}`"


def _missing(metric: Metric | None, progress: Progress, tracker: Tracker) -> str:
    reports = f"gpusched.report or a line on descriptor {REPORT_DESCRIPTOR}"
    sought = f"{metric.sought}, and for {reports}" if metric else f"{reports} (no --metric given)"
    lines = " | ".join(progress.last_lines(3))
    seen = f"its last lines: {lines}" if lines else "it printed nothing"
    parts = [f"the command ended without a metric: looked for {sought}", progress.bad_report]
    if logged := most_like(metric.name if metric else "", tracker.names_seen()):
        parts.append(f"names given to wandb: {', '.join(logged)}")
    elif names := most_like(metric.name if metric else "", progress.names_seen()):
        parts.append(f"names seen: {', '.join(names)}")
    parts += ["--metric also takes a regular expression" if lines else None, seen]
    return "; ".join(filter(None, parts))


def _failure(cause: Cause, message: str, arguments: Sequence[str], said: str = "") -> TrialFailure:
    command = shlex.join(known_secrets().hide(list(arguments)))
    return TrialFailure(cause, message, f"Command: {shorten(command, 8000)}", said)
