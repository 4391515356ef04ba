"""The table of options. The flags, the keywords and the manual's table all come from it."""

import difflib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict

from gpusched._model.errors import SetupError
from gpusched._model.text import hide_url_passwords, lacks_password
from gpusched._model.units import (
    ONE_GPU,
    GpuChoice,
    Width,
    parse_count,
    parse_duration,
    parse_gpus,
    parse_size,
    parse_width,
)

MAX_SLOTS = 1024
MOST_GRID_POINTS = 100_000
BUDGET = ("n_trials", "total_trials", "timeout")
STORAGE_VARIABLE = "GPUSCHED_STORAGE"
SAMPLERS = ("tpe", "random", "grid", "bruteforce", "cmaes", "gp", "qmc", "nsgaii", "nsgaiii")
PRUNERS = ("median", "hyperband", "halving", "wilcoxon", "none")
_AT_IN_PASSWORD = re.compile(r"[\w+]+://[^:/]*:[^@]*@([^?]*|[^=]*)@")
_GOALS = {
    spelling: f"{goal}imize"
    for goal in ("min", "max")
    for spelling in (goal, f"{goal}imize", f"{goal}imise")
}

StartMethod = Literal["auto", "fork", "forkserver", "spawn"]
Duration = float | str | timedelta


class Options(TypedDict, total=False):
    """The fields of `Settings` as they are given, for type checkers. A test keeps them alike."""

    gpus: int | str | Sequence[int | str] | None
    cpu_slots: int | None
    gpu_ids: Literal["auto", "index", "uuid"]
    per_gpu: int | Literal["auto"] | None
    gpu_memory: int | str | None
    gpus_per_trial: int | str | tuple[int, int] | range | None
    ddp: bool
    total_steps: int | str | None
    wait_timeout: Duration | None
    use_busy_gpus: bool
    total_trials: int | None
    trial_timeout: Duration | None
    stall_timeout: Duration | None
    grace: Duration
    retries: int
    max_failures: int | None
    prune_on: str | Sequence[str]
    early_stop: str | None
    keep_checkpoints: int | None
    private: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
    shared: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
    log_limit: int | str
    start_method: StartMethod
    discard_state: bool
    seed: int | None
    run_dir: str | os.PathLike[str] | None
    lease: Duration
    artifacts: object  # a path, an s3:// URL, or one of Optuna's artifact stores
    quiet: bool
    show_output: bool
    tensorboard: bool
    resume: bool
    rerun_failed: bool
    accept_changes: bool


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"is not one of {', '.join(choices)}")
        return choice

    return parse


def _prunable_causes(value: object) -> frozenset[str]:
    names = value if isinstance(value, list | tuple | set) else str(value).split(",")
    chosen = set(map(one_of("oom", "gpu-oom", "host-oom", "timeout", "stalled"), names))
    return frozenset(chosen | {"gpu-oom", "host-oom"} if "oom" in chosen else chosen)


def _curve_name(value: object) -> str | None:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("is neither `report` nor a metric's name")
    return None if value.strip() == "none" else value.strip()


def _folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("is not a folder's path")
    return Path(value).expanduser().absolute()


def _file_or_folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("is not a path")
    return Path(os.path.realpath(os.path.expanduser(value)))


def _artifact_store(value: object) -> object:
    if all(hasattr(value, method) for method in ("open_reader", "write", "remove")):
        return value
    if not (isinstance(value, str) and "://" in value):
        return _folder(value)
    if not re.fullmatch(r"s3://[\w.-]+(/.*)?", value):
        raise ValueError("is neither a folder nor s3://BUCKET/PREFIX")
    return value


def _lease(value: object) -> float:
    if (seconds := parse_duration(value)) < 1:
        raise ValueError("is shorter than a second")
    return seconds


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("is neither True nor False")
    return value


def _trials_per_gpu(value: object) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else parse_count(value, most=MAX_SLOTS)


def _steps_or_name(value: object) -> int | str:
    is_name = isinstance(value, str) and value.strip()[:1].isidentifier()
    return str(value).strip() if is_name else parse_count(value)


def _time_budget(value: object) -> float | None:
    return None if value == float("inf") else parse_duration(value, allow_zero=True)


def _directions(text: str) -> tuple[str, ...]:
    words = text.lower().replace(",", " ").split()
    if not words or not all(word in _GOALS for word in words):
        raise ValueError("is neither minimize nor maximize")
    return tuple(_GOALS[word] for word in words)


def _storage(text: str) -> str:
    if lacks_password(text):
        raise ValueError(f"lacks its password, which is never stored: set {STORAGE_VARIABLE}")
    if _AT_IN_PASSWORD.match(text):  # the driver would take the rest for a host, and show it
        raise ValueError("has an @ in its password: write that as %40")
    if "://" not in text and text.endswith((".db", ".sqlite", ".sqlite3")):
        raise ValueError(f"is no URL: for SQLite, write sqlite:///{text}")
    if "://" not in text and text.startswith(("sqlite:", "postgresql:", "mysql:")):
        raise ValueError("is no URL: it needs `://`, as in sqlite:///study.db")
    return text


_from_zero = partial(parse_count, least=0)


@dataclass(frozen=True)
class Option:
    """A row of the table. One without a flag is only a keyword; without a metavar, a switch."""

    parse: Callable[[Any], object]  # raises ValueError with the reason
    flag: str = ""
    metavar: str = ""
    help: str = ""
    repeatable: bool = False


def option(default: object, parse: Callable[[Any], object], *flag: Any, **more: Any) -> Any:
    """A dataclass's field that is also an option."""
    return field(default=default, metadata={"option": Option(parse, *flag, **more)})


def options_of(group: type) -> dict[str, Option]:
    return {each.name: each.metadata["option"] for each in fields(group)}


# fmt: off
@dataclass(frozen=True)
class Settings:
    gpus: GpuChoice | None = option(
        None, parse_gpus, "--gpus", "GPUS",
        "A count (4), all, nvidia-smi numbers (0,2 or 0-3; one alone is 2,) or UUIDs.")
    cpu_slots: int | None = option(
        None, partial(parse_count, most=MAX_SLOTS), "--cpu-slots", "N",
        "Run N trials at once without a GPU.")
    gpu_ids: str = option(
        "auto", one_of("auto", "index", "uuid"), "--gpu-ids", "FORM",
        "How a trial's CUDA_VISIBLE_DEVICES names its GPU: auto, index or uuid.")
    per_gpu: int | Literal["auto"] | None = option(
        None, _trials_per_gpu, "--per-gpu", "N|auto", "Trials that share one GPU (default 1).")
    gpu_memory: int | None = option(
        None, parse_size, "--gpu-memory", "SIZE",
        "GPU memory that one trial needs. Alone, it packs as many trials as fit.")
    gpus_per_trial: Width = option(
        ONE_GPU, parse_width, "--gpus-per-trial", "N|MIN-MAX",
        "Whole GPUs for one trial; a range lets the scheduler choose.")
    ddp: bool = option(
        False, _switch, "--ddp", "", "Run the objective once on each of a trial's GPUs, as ranks.")
    total_steps: int | str | None = option(
        None, _steps_or_name, "--total-steps", "N|NAME",
        "Steps in a trial, or the parameter that holds them, for a range of --gpus-per-trial.")
    wait_timeout: float | None = option(
        None, parse_duration, "--wait-timeout", "TIME",
        "Stop after waiting this long for GPUs that others hold.")
    use_busy_gpus: bool = option(
        False, _switch, "--use-busy-gpus", "", "Use GPUs that run other people's jobs too.")
    n_trials: int | None = option(
        None, _from_zero, "--trials", "N", "Trials in this run. On resume, +N adds N.")
    timeout: float | None = option(
        None, _time_budget, "--timeout", "TIME", "Start no trial after this long.")
    total_trials: int | None = option(
        None, _from_zero, "--total-trials", "N",
        "Trials in the whole study, earlier runs included. Replaces --trials.")
    trial_timeout: float | None = option(
        None, parse_duration, "--trial-timeout", "TIME", "End an attempt after this long.")
    stall_timeout: float | None = option(
        None, parse_duration, "--stall-timeout", "TIME",
        "End an attempt after this long without a report or output.")
    grace: float = option(
        10.0, partial(parse_duration, allow_zero=True), "--grace", "TIME",
        "Time between TERM and KILL (default 10s).")
    retries: int = option(
        0, _from_zero, "--retries", "N", "Further attempts at a failed trial (default 0).")
    max_failures: int = option(
        10, _from_zero, "--max-failures", "N",
        "Failures in a row that stop the run (default 10, none for queue; 0 for no limit).")
    prune_on: frozenset[str] = option(
        frozenset(), _prunable_causes, "--prune-on", "CAUSES",
        "Record these failures as pruned: oom, gpu-oom, host-oom, timeout, stalled.")
    early_stop: str | None = option(
        None, _curve_name, "--early-stop", "report|NAME[:min|:max]",
        "Stop hopeless trials by their trial.report values, or by a metric that they print or log.")
    keep_checkpoints: int | None = option(
        None, _from_zero, "--keep-checkpoints", "N",
        "Keep the checkpoints of the best N finished trials only.")
    private: tuple[Path, ...] = option(
        (), _file_or_folder, "--private", "PATH",
        "Each trial has its own version of this file or folder; the best trial's stays.",
        repeatable=True)
    shared: tuple[Path, ...] = option(
        (), _file_or_folder, "--shared", "PATH",
        "Trials may all write this file or folder at once; it is not watched for clashes.",
        repeatable=True)
    log_limit: int = option(
        100 * 2**20, parse_size, "--log-limit", "SIZE",
        "Output kept per attempt, as its start and end (default 100MiB).")
    start_method: StartMethod = option(
        "auto", one_of("auto", "fork", "forkserver", "spawn"), "--start-method", "METHOD",
        "How a trial's process starts: auto, fork, forkserver or spawn.")
    discard_state: bool = option(
        False, _switch, "--discard-state", "",
        "Leave what a trial changes in the script's variables in the trial's process.")
    seed: int | None = option(
        None, partial(parse_count, least=0, most=2**32 - 1), "--seed", "N",
        "Seed for the sampler and for the trials' random numbers.")
    run_dir: Path | None = option(
        None, _folder, "--dir", "DIR", "Run folder (default gpusched-runs/NAME-TIME).")
    lease: float = option(
        30.0, _lease, "--lease", "TIME",
        "Other nodes take this one for dead after so long a silence (default 30s).")
    artifacts: object = option(
        None, _artifact_store, "--artifacts", "PLACE",
        "Also keep logs and checkpoints in a folder, or in s3://BUCKET/PREFIX.")
    quiet: bool = option(
        False, _switch, "--quiet", "", "Show only warnings, failures and the closing summary.")
    show_output: bool = option(
        False, _switch, "--show-output", "", "Stream the trials' output, with a prefix.")
    tensorboard: bool = option(
        False, _switch, "--tensorboard", "", "Write curves and parameters for TensorBoard.")
    resume: bool = option(False, _switch)
    rerun_failed: bool = option(False, _switch)
    accept_changes: bool = option(
        False, _switch, "--accept-changes", "",
        "Go on although the code differs from that of earlier trials or of other nodes.")


@dataclass(frozen=True)
class StudyFlags:
    """The flags that make a study, or override the script's. The library takes a study instead."""

    storage: str | None = option(
        None, _storage, "--storage", "URL",
        f"A database URL or a journal file; or {STORAGE_VARIABLE}.")
    study_name: str | None = option(
        None, str, "--study-name", "NAME", "The study's name in its storage.")
    direction: tuple[str, ...] = option(
        (), _directions, "--direction", "GOAL", "minimize or maximize; several with commas.")
    sampler: str | None = option(
        None, one_of(*SAMPLERS), "--sampler", "NAME", f"One of {', '.join(SAMPLERS)}.")
    pruner: str | None = option(
        None, one_of(*PRUNERS), "--pruner", "NAME", f"One of {', '.join(PRUNERS)}.")
# fmt: on


RUN_OPTIONS, STUDY_OPTIONS = options_of(Settings), options_of(StudyFlags)

# A flag for one of a pair also overrides the script's keyword for the other.
RIVALS = {"gpus": "cpu_slots", "cpu_slots": "gpus", "n_trials": "total_trials"}


def parse_settings(keywords: Mapping[str, object], flags: Mapping[str, object]) -> Settings:
    """Validate the library's keywords and the command line's flags. Flags win."""
    values = parse_options(RUN_OPTIONS, keywords, "{name}={value!r}")
    overrides = parse_options(RUN_OPTIONS, flags)
    values = {k: v for k, v in values.items() if k not in map(RIVALS.get, overrides)} | overrides
    if "gpus" in values and "cpu_slots" in values:
        raise SetupError("Give --gpus (gpus=) or --cpu-slots (cpu_slots=), not both.")
    if "total_trials" in values:
        values.pop("n_trials", None)
    if values.get("rerun_failed"):
        values["resume"] = True
    settings = Settings(**values)
    _check_width(settings)
    return settings


def split_increments(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The other flags, and by how much each limit that was typed as +N is to grow."""
    typed = {name: str(flags[name]).strip() for name in BUDGET if name in flags}
    plus = {name: text[1:] for name, text in typed.items() if text.startswith("+")}
    more = parse_options(RUN_OPTIONS, plus, "{flag} '+{value}'")
    return {name: value for name, value in flags.items() if name not in plus}, more


def _check_width(settings: Settings) -> None:
    width = settings.gpus_per_trial
    option = f"--gpus-per-trial {width} (gpus_per_trial=)"
    if width.most > 1 and settings.cpu_slots:
        raise SetupError(f"{option} needs GPUs, and --cpu-slots uses none. Give one of them.")
    if width.least > 1 and settings.per_gpu not in (None, 1):
        raise SetupError(f"{option} takes whole GPUs, and --per-gpu shares them. Give one of them.")
    if width.elastic and settings.per_gpu == "auto":
        raise SetupError(f"{option} cannot go with --per-gpu auto. Give --per-gpu a number.")


def parse_study_flags(flags: Mapping[str, Any]) -> StudyFlags:
    own = {name: flags.get(name) for name in STUDY_OPTIONS}
    return StudyFlags(**parse_options(STUDY_OPTIONS, own))


def parse_options(
    table: Mapping[str, Option], given: Mapping[str, Any], spelling: str = "{flag} {value!r}"
) -> dict[str, Any]:
    """The values of those that are not None. `spelling` is how the user wrote one."""

    def parsed(name: str, value: object) -> object:
        try:
            return table[name].parse(value)
        except ValueError as reason:
            shown = hide_url_passwords(value) if isinstance(value, str) else value
            typed = spelling.format(name=name, flag=table[name].flag or name, value=shown)
            raise SetupError(f"{typed} {reason}.") from None

    values = {}
    for name, value in given.items():
        if name not in table:
            near = difflib.get_close_matches(name, table, n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise SetupError(f"gpusched has no option {name}.{hint}")
        if value is not None:
            parse = partial(parsed, name)
            each = value if isinstance(value, list | tuple | set) else [value]
            values[name] = tuple(map(parse, each)) if table[name].repeatable else parse(value)
    return values
