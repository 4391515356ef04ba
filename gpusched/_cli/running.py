"""The commands that run trials from a script."""

import os
import sys
from collections.abc import Callable, Collection
from functools import wraps
from typing import Annotated, Any

import typer

from gpusched._cli.help import GroupedHelp
from gpusched._cli.options import PROJECT, Command, FolderArgument, TrialArgument, with_options
from gpusched._model import features
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._model.settings import BUDGET, RUN_OPTIONS, STUDY_OPTIONS, Option, split_increments


def register(app: typer.Typer) -> None:
    for command in (
        starting(run, RUN_OPTIONS | STUDY_OPTIONS),
        with_options(resume, RUN_OPTIONS | _added_options(resume) | PROJECT, {"run_dir", "seed"}),
        with_options(replay, {name: RUN_OPTIONS[name] for name in ("gpus", "cpu_slots")} | PROJECT),
    ):
        app.command(cls=GroupedHelp)(command)


def _added_options(command: Callable[..., object]) -> dict[str, Option]:
    tables = features.call_all("cli", "options_for", command.__name__)
    return {name: row for table in tables for name, row in table.items()}


def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="STUDY.py [-- ARGS...]", help="The script, then its own arguments."),
    ] = None,
    module: Annotated[
        str | None, typer.Option("-m", metavar="MODULE", help="Run a module, as python -m does.")
    ] = None,
    *,
    flags: dict[str, Any],
) -> Invocation:
    """Run an Optuna script, or a file that defines objective()."""
    words = list(words or ())
    passed_on = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    if not module and not words:
        raise SetupError("Name the study's file: gpusched run STUDY.py")
    script = None if module else words.pop(0)
    if len(words) > passed_on:
        raise SetupError(
            f"Unexpected argument {words[0]!r}. The script's own arguments go after `--`; "
            "a value with a space, such as '30 min' or '0, 2', needs quotes."
        )
    return Invocation("run", os.getcwd(), script, module, tuple(words), flags)


def resume(
    folder: FolderArgument = None,
    rerun_failed: Annotated[
        bool, typer.Option("--rerun-failed", help="Also run the failed trials again.")
    ] = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Continue a run that was stopped, however that happened."""
    from gpusched._api.provenance import refuse_changes_early
    from gpusched._script.resume import find_run, recorded_invocation, root_of

    root = root_of(find_run(folder, flags.pop("project", None)))
    accept_changes = flags.pop("accept_changes", False)
    features.call_all("cli", "before_resume", root, flags, rerun_failed)
    flags, more = split_increments(flags)
    extra = {"run_dir": root.path, "resume": True, "rerun_failed": rerun_failed, "more": more}
    typed = features.call_first("cli", "invocation_to_resume", root, flags, more)
    typed = typed or recorded_invocation(root, flags, writes_files=True)
    if accept_changes:
        extra["accept_changes"] = True
    else:
        asks_for_more = bool(rerun_failed or any(more.values()) or flags.keys() & BUDGET)
        refuse_changes_early(root, typed, asks_for_more)
    _start(typed, extra)


def replay(
    trial: TrialArgument,
    folder: FolderArgument = None,
    debug: Annotated[bool, typer.Option("--pdb", help="Enter the debugger if it fails.")] = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Run one trial again in the foreground, leaving the study untouched."""
    from gpusched._api.folders import trial_number
    from gpusched._script.replay import Replay
    from gpusched._script.resume import find_run, recorded_invocation, root_of

    found = find_run(folder, flags.pop("project", None))
    number = trial_number(trial, found)
    typed = recorded_invocation(root := root_of(found), flags)
    Replay(typed, root, found, number, debug).run()


def starting(
    describe: Callable[..., Invocation], options: dict[str, Option], without: Collection[str] = ()
) -> Command:
    """Makes a command with the arguments of `describe`, which starts the program they describe."""

    @wraps(describe)
    def command(**arguments: Any) -> None:
        _start(describe(**arguments), {})

    return with_options(command, options | _added_options(describe), without)


def _start(typed: Invocation, extra_flags: dict[str, Any]) -> None:
    from gpusched._devices.allocation import current_allocation
    from gpusched._script.command_session import CommandSession, run_and_exit
    from gpusched._script.run import run_program

    features.call_all("cli", "start_elsewhere", typed, extra_flags)
    on_started = features.call_first("cli", "before_start", typed)
    session = CommandSession(typed, typed.flags | extra_flags)
    session.on_started = on_started or session.on_started
    if root := session.root:
        was_node = session.settings.resume and (root.is_shared or root.lock_host())
        if session.study_flags.storage and (was_node or session.shares_budget):
            from gpusched._script.joining import join

            join(session, root)
        if session.root is root and current_allocation().is_requeued:
            session.resume_if_begun(root)  # Slurm runs a requeued job's script again from its top
    run_and_exit(lambda: run_program(typed, session), session)
