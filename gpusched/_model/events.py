"""The event log's records. This file is the stored format: add to it, never change a meaning."""

import math
import operator
from functools import reduce
from typing import Any, Literal

import msgspec
from msgspec import Struct

from gpusched._model.devices import Gpu, Usage
from gpusched._model.outcome import Cause, Outcome, State

FORMAT = 1

# A search ranks its trials by their values. An unranked one is a sweep without a metric. A queue
# runs a list of jobs. A confirmation or a retraining repeats the best trials of another run.
RunKind = Literal["search", "unranked", "queue", "confirmation", "retraining"]


class Invocation(Struct, frozen=True, omit_defaults=True):
    """What `resume` and `replay` need to start the same program again."""

    command: str  # the gpusched command, or "library"
    cwd: str
    script: str | None = None
    module: str | None = None
    args: tuple[str, ...] = ()
    flags: dict[str, Any] = {}


class Event(Struct, tag_field="type", tag=True, omit_defaults=True, kw_only=True):
    time: float = 0.0  # seconds since the epoch, stamped by the log
    node: str = ""  # never stored: set where the logs of several nodes are read as one


class Header(Event):
    """The first line of every log."""

    format: int
    run_id: str
    name: str
    invocation: Invocation | None = None
    study_index: int = 0  # counts the studies of one program


class Located(Event):
    """Where the run folder is. If its project has moved, paths in earlier events move along."""

    folder: str
    old: str | None = None  # the project's place before and after the move
    new: str | None = None
    asked: bool = False  # the user gave the new place, with --project


class RunStarted(Event):
    """An `optimize` call began, or was resumed."""

    call: int  # counts the `optimize` calls on this study, from 0
    study_name: str
    directions: tuple[str, ...]
    storage: str | None  # without its password; None for an in-memory study
    gpus: tuple[Gpu, ...]
    slots: int
    start_method: str
    seeds: dict[str, int]
    host: str
    pid: int
    n_trials: int | None = None
    total_trials: int | None = None
    timeout: float | None = None
    at_once: int = 1
    limited_by: str | None = None  # the setting that keeps at_once below slots
    resumed: bool = False
    sampler: str | None = None  # this and the pruner by their classes' names
    pruner: str | None = None
    jobs: dict[int, str] = {}  # if it is no search: what each value of the parameter `job` runs
    program_state: dict[str, Any] = {}  # what a resumed program takes over, by feature
    kind: str | None = None  # a RunKind; None in the logs of releases that did not record it


class ObjectivesNamed(Event):
    """By `study.set_metric_names`."""

    names: tuple[str, ...]


class RunEnded(Event):
    reason: str  # finished, failed or interrupted
    study_size: int
    message: str = ""
    signal: int | None = None
    folder_now: str | None = None  # where the run folder was moved to; empty if it was removed


class Launched(Event):
    """The program that wrote what follows: the first start, or a resume."""

    command: tuple[str, ...]  # without its secrets; empty in a notebook
    commit: str | None
    dirty: bool | None
    # Of a script that calls gpusched itself, without the keywords that a resume may change.
    script_digest: str | None = None

    def is_like(self, other: "Launched") -> bool:
        return msgspec.structs.replace(self, time=other.time, node=other.node) == other


class SourcesSeen(Event):
    """Files of the user's that are new to the run, or have changed."""

    files: dict[str, str]  # SHA-256, by absolute path
    from_trial: int | None = None  # None for a space file or job file, whose text the run stores


class OtherTrial(Struct, frozen=True):
    number: int
    values: tuple[float, ...]
    params: dict[str, Any]


class BestElsewhere(Event):
    """The study's best trial, or those of its Pareto front, that this log does not hold."""

    numbers: tuple[int, ...]
    new: tuple[OtherTrial, ...] = ()  # those that no earlier event has described


class Notice(Event):
    text: str
    warning: bool = False
    printed: bool = False  # already, while no log was open
    stopping: bool = False  # it says that the run starts no more trials
    closing: bool = False  # it belongs in the closing summary
    serial: bool = False  # it says why trials run one at a time from now on


class Waiting(Event):
    """Why a trial that could start does not. No reasons: the wait is over."""

    reasons: dict[str, str]  # by GPU label, or "storage"


class GpusSampled(Event):
    gpus: tuple[Gpu, ...]


class GpuWithdrawn(Event):
    uuid: str
    reason: str


class GpuAdded(Event):
    gpu: Gpu


class Steered(Event):
    """The owner changed how the run goes on."""

    n_trials: int | None
    paused: bool = False
    draining: bool = False


class JobAdded(Event):
    """The owner added a job to a live queue."""

    job: int  # counts from 1, and on from the job file's last
    command: str  # without its secrets


class StudyStopped(Event):
    """`study.stop()` was called: this `optimize` call starts no new trial, even if resumed."""


class TrialQueued(Event):
    number: int
    params: dict[str, Any]


class TrialStarted(Event):
    number: int
    replaces: int | None = None
    seeded_as: tuple[dict[str, int], int] | None = None  # as the first trial that it replaces


class AttemptStarted(Event):
    number: int
    attempt: int
    slot: int
    gpus: tuple[str, ...] = ()


class Suggested(Event):
    number: int
    name: str
    value: Any
    choice: int | None = None  # set where value only describes a choice that JSON cannot hold


class Range(Struct, frozen=True, omit_defaults=True):
    """What a parameter is drawn from: choices, or else numbers, which are whole if `low` is."""

    low: int | float | None = None
    high: int | float | None = None
    log: bool = False
    step: int | float | None = None
    choices: tuple[Any, ...] = ()


class RangeSeen(Event):
    """A parameter is new to this process, or is drawn from another range than the last time."""

    name: str
    range: Range


class Reported(Event):
    number: int
    attempt: int
    step: int
    value: float


class Logged(Event):
    number: int
    attempt: int
    step: int
    metrics: dict[str, float]


class AttemptEnded(Event):
    number: int
    attempt: int
    outcome: Outcome
    final: bool  # no attempt follows: this outcome is the trial's
    usage: Usage | None = None
    held: bool = False  # it waits for earlier trials: ResultReceived or AttemptDiscarded follows


class AttemptDiscarded(Event):
    """An attempt that was held conflicts with another, so its trial runs again."""

    number: int
    attempt: int
    outcome: Outcome


class ResultReceived(Event):
    """The objective returned. Written at once, since its process may take long to end."""

    number: int
    outcome: Outcome


class TrialFinished(Event):
    """The study's storage holds the trial's final state."""

    number: int
    state: State
    values: tuple[float, ...] | None = None
    cause: Cause | None = None
    params: dict[str, Any] = {}
    user_attrs: dict[str, Any] = {}
    feasible: bool = True  # it breaks no constraint


class TrialAdded(Event):
    """The study has a trial that no run started, as from `add_trial` or `ask`.

    Written again when it finishes.
    """

    number: int
    state: str  # RUNNING or a State
    values: tuple[float, ...] | None = None
    params: dict[str, Any] = {}
    user_attrs: dict[str, Any] = {}
    feasible: bool = True


_KINDS = tuple(Event.__subclasses__())

_encoder = msgspec.json.Encoder()
# Lax, to read "nan" and "inf" as floats.
_decoder = msgspec.json.Decoder(reduce(operator.or_, _KINDS), strict=False)


def encode_event(event: Event) -> bytes:
    try:
        line = _encoder.encode(event)
        if b"null" not in line:  # msgspec writes NaN and infinity as null
            return line + b"\n"
    except UnicodeEncodeError:
        pass
    return _encoder.encode(json_safe(msgspec.to_builtins(event))) + b"\n"


def decode_event(line: bytes) -> Event | None:
    """None for a line that is damaged, or of a kind added by a later release."""
    try:
        event: Event = _decoder.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return event


def json_safe(value: Any) -> Any:
    """Non-finite floats as text, and text as valid Unicode, which is all that JSON can hold."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {json_safe(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return value
