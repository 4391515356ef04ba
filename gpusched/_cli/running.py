"""The commands that run trials, and which feature runs each kind of program."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpusched._cli.help import GroupedHelp
from gpusched._cli.options import PROJECT, Command, FolderArgument, TrialArgument, with_options
from gpusched._features.commands.cli import NewParameters, NewSpace, change_space, queue, sweep
from gpusched._features.confirm.cli import repeating_commands, resume_repeats
from gpusched._features.slurm.flags import SLURM_OPTIONS
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._model.settings import BUDGET, RUN_OPTIONS, STUDY_OPTIONS, Option, split_increments

if TYPE_CHECKING:
    from gpusched._script.command_session import CommandSession

_DETACH = Option(bool, "--detach", "", "Go on in the background once the run has started well.")


def register(app: typer.Typer) -> None:
    here = RUN_OPTIONS | {"detach": _DETACH}
    every = here | STUDY_OPTIONS | SLURM_OPTIONS
    for command in (
        with_options(_starting(run), every),
        with_options(_starting(sweep), every),
        with_options(_starting(queue), here, {"n_trials", "total_trials", "prune_on", "seed"}),
        with_options(resume, here | SLURM_OPTIONS | PROJECT, {"run_dir", "seed"}),
        with_options(replay, {name: RUN_OPTIONS[name] for name in ("gpus", "cpu_slots")} | PROJECT),
        *repeating_commands(_run_program),
    ):
        app.command(cls=GroupedHelp)(command)
    app.command(hidden=True)(node)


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
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Go on although the code has been edited.")
    ] = False,
    parameters: NewParameters = None,
    space: NewSpace = None,
    *,
    flags: dict[str, Any],
) -> None:
    """Continue a run that was stopped, however that happened."""
    from gpusched._api.provenance import refuse_changes_early
    from gpusched._script.resume import find_run, recorded_invocation, root_of

    root = root_of(find_run(folder, flags.pop("project", None)))
    if parameters or space:
        flags = change_space(root, parameters or (), space, flags)
    if (first := root.summary().invocation) and first.command in ("confirm", "retrain"):
        resume_repeats(root, first, flags | {"rerun_failed": rerun_failed}, _run_program)
    flags, more = split_increments(flags)
    extra = {"run_dir": root.path, "resume": True, "rerun_failed": rerun_failed, "more": more}
    if root.is_shared or "slurm_nodes" in flags:
        from gpusched._features.slurm.submission import to_resubmit

        typed = to_resubmit(root, flags, more)
    else:
        typed = recorded_invocation(root, flags, writes_files=True)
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
    Replay(typed, root, found, number, debug).run(_run_program)


def node(script: Annotated[str | None, typer.Argument()] = None) -> None:
    """What a Slurm job script runs, with its job.json on standard input."""
    from gpusched._features.slurm.job_supervisor import run_job

    sys.exit(run_job(_run_program, was_submitted=script is not None))


def _starting(describe: Callable[..., Invocation]) -> Command:
    """A command with the same arguments, which starts the program that they describe."""

    @wraps(describe)
    def command(**arguments: Any) -> None:
        _start(describe(**arguments), {})

    return command


def _start(typed: Invocation, extra_flags: dict[str, Any]) -> None:
    detaches = typed.flags.pop("detach", False)  # it holds for this start, not for a resume
    if SLURM_OPTIONS.keys().isdisjoint(typed.flags):
        _start_here(typed, extra_flags, detaches)
    else:
        from gpusched._features.commands.sweep.run import check_sweep
        from gpusched._features.slurm.submission import submit_and_follow

        typed.flags.update({"slurm_detach": True} if detaches else {})
        submit_and_follow(typed, extra_flags, check_sweep)


def _start_here(typed: Invocation, extra_flags: dict[str, Any], detaches: bool) -> None:
    from gpusched._api.features import current_allocation
    from gpusched._script.command_session import CommandSession, run_and_exit

    session = CommandSession(typed, typed.flags | extra_flags)
    if detaches:
        from gpusched._features.detach import fork_from_terminal

        session.on_started = fork_from_terminal()
    if root := session.root:
        was_node = session.settings.resume and (root.is_shared or root.lock_host())
        if session.study_flags.storage and (was_node or session.shares_budget):
            from gpusched._script.joining import join

            join(session, root)
        if session.root is root and current_allocation().is_requeued:
            session.resume_if_begun(root)  # Slurm runs a requeued job's script again from its top
    run_and_exit(lambda: _run_program(typed, session), session)


def _run_program(typed: Invocation, session: "CommandSession") -> None:
    if typed.command == "sweep":
        from gpusched._features.commands.sweep.run import run_sweep
        from gpusched._features.wandb.trial import WandbTrial

        run_sweep(typed, session, WandbTrial)
    elif typed.command == "queue":
        from gpusched._features.commands.queue.run import run_queue

        run_queue(typed, session)
    else:
        from gpusched._script.run import run_script

        run_script(typed, session)
