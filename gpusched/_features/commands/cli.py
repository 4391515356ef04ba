"""`gpusched sweep` and `gpusched queue`: from their arguments to the program to start."""

import codecs
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpusched._cli.help import GroupedHelp
from gpusched._cli.running import starting
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._model.settings import RUN_OPTIONS, STUDY_OPTIONS, Option
from gpusched._model.units import show_size

if TYPE_CHECKING:
    from gpusched._record.folder import RunFolder
    from gpusched._script.command_session import CommandSession

LARGEST_SPACE_FILE = 256 * 2**10
_LARGEST_JOB_FILE = 16 * 2**20

_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_PARAMETER_HELP = (
    "A parameter: uniform(LOW,HIGH), loguniform(LOW,HIGH), int(LOW,HIGH[,step=N|log]) or "
    "choice(A,B,...). Repeat for each."
)
_METRIC_HELP = (
    "The name under which the command prints its result, or a regular expression with a group "
    "around the number."
)
_SPACE_HELP = "A Weights & Biases sweep configuration, as YAML or JSON."

_NEW_SPACE = {
    "parameters": Option(
        str, "-p --param", "NAME=DIST", "Go on with a sweep in this wider range.", repeatable=True
    ),
    "space": Option(str, "--space", "FILE", "Go on with a sweep in this space."),
}


def register(app: typer.Typer) -> None:
    not_for_queues = {"n_trials", "total_trials", "prune_on", "seed", "accept_changes"}
    app.command(cls=GroupedHelp)(starting(sweep, RUN_OPTIONS | STUDY_OPTIONS))
    app.command(cls=GroupedHelp)(starting(queue, RUN_OPTIONS, not_for_queues))


def options_for(command: str) -> dict[str, Option]:
    return _NEW_SPACE if command == "resume" else {}


def runner_for(command: str) -> Callable[..., None] | None:
    if command == "sweep":
        from gpusched._features.commands.sweep.run import run_sweep

        return run_sweep
    if command == "queue":
        from gpusched._features.commands.queue.run import run_queue

        return run_queue
    return None


def check_command(typed: Invocation, session: "CommandSession") -> None:
    from gpusched._features.commands.sweep.run import check_sweep

    check_sweep(typed, session)


def swept_parameters(folder: "RunFolder", typed: Invocation, params: dict[str, Any]) -> object:
    from gpusched._features.commands.sweep import as_given

    return as_given.swept_parameters(folder, typed, params) if typed.command == "sweep" else None


def command_facts(typed: Invocation) -> dict[str, str] | None:
    from gpusched._features.commands.sweep import as_given

    describe = {"sweep": as_given.sweep_facts, "queue": _queue_facts}.get(typed.command)
    return describe(typed.args) if describe else None


def _queue_facts(args: Sequence[str]) -> dict[str, str]:
    from gpusched._features.commands.queue.jobs import JobFile

    file = JobFile.from_args(args)
    jobs = {f"job {number}": job for number, job in enumerate(file.jobs, 1)}
    return jobs | {"setup": "; ".join(text for _, text in file.setup) or "-"}


def sweep(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="-- COMMAND...",
            help="Each {NAME} becomes a parameter's value; with none, --NAME=VALUE is appended. "
            "Also {trial_dir}, {checkpoint_dir}, {trial_number} and {seed}.",
        ),
    ] = None,
    parameters: Annotated[
        list[str] | None, typer.Option("-p", "--param", metavar="NAME=DIST", help=_PARAMETER_HELP)
    ] = None,
    metrics: Annotated[
        list[str] | None, typer.Option("--metric", metavar="NAME", help=_METRIC_HELP)
    ] = None,
    space: Annotated[str | None, typer.Option("--space", metavar="FILE", help=_SPACE_HELP)] = None,
    *,
    flags: dict[str, Any],
) -> Invocation:
    """Search the parameters of any command."""
    from gpusched._features.commands.sweep.request import SweepRequest

    words = words or []
    if len(words) > (len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0):
        raise SetupError(
            f"Unexpected argument {words[0]!r}. The command goes after `--`, a space file after "
            "--space, and each parameter after a -p of its own, in quotes."
        )
    text = None if space is None else read_text(space, LARGEST_SPACE_FILE)
    args = SweepRequest(parameters or (), metrics or (), text, words).to_args()
    name = "sweep" if space in (None, "-") else space
    return Invocation("sweep", os.getcwd(), name, None, args, flags)


def before_resume(root: "RunFolder", flags: dict[str, Any], rerun_failed: bool) -> None:
    """Changes a sweep's space, if `resume` was given a new one."""
    parameters, space = flags.pop("parameters", ()), flags.pop("space", None)
    if parameters or space:
        from gpusched._features.commands.sweep.continuing import change_on_resume

        file = None if space is None else (space, read_text(space, LARGEST_SPACE_FILE))
        flags |= change_on_resume(root, parameters, file, flags)


def queue(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="One shell command a line; - for standard input.")
    ],
    *,
    flags: dict[str, Any],
) -> Invocation:
    """Run a list of shell commands as GPUs come free. Failures do not stop the others."""
    from gpusched._features.commands.queue.jobs import parse_jobs

    text = read_text(file, _LARGEST_JOB_FILE)
    args = parse_jobs(text, _source_name(file), os.environ).to_args()
    name = "queue" if file == "-" else file
    return Invocation("queue", os.getcwd(), name, None, args, flags)


def _source_name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_text(path: str, limit: int) -> str:
    """With plain line ends. A byte that is no UTF-8 becomes U+FFFD: in a comment it is harmless."""
    try:
        with open(
            0 if path == "-" else os.path.expanduser(path), "rb", closefd=path != "-"
        ) as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise SetupError(f"Cannot read {_source_name(path)}: {error.strerror}.") from None
    if len(data) > limit:
        raise SetupError(f"{_source_name(path)} is larger than the limit of {show_size(limit)}.")
    encoding = next(
        (name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig"
    )
    return re.sub(r"\r{0,2}\n|\r", "\n", data.decode(encoding, "replace").removesuffix("\x1a"))


def single_job(command: str) -> str:
    """Checks the command that `control add` was given, as a job file's would be."""
    from gpusched._features.commands.queue.jobs import parse_jobs

    text = os.fsencode(command).decode(errors="replace").replace("\r\n", "\n")
    found = parse_jobs(text, "the command", os.environ)
    if len(found.jobs) > 1 or found.setup:
        raise SetupError("Add one command at a time, or join several with && to make one job.")
    return found.jobs[0]
