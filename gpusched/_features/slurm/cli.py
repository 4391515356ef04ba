"""What Slurm adds to the commands: `--slurm-nodes`, and the state of a run's jobs."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpusched._features.slurm.flags import SLURM_OPTIONS
from gpusched._model.events import Invocation
from gpusched._model.settings import Option

if TYPE_CHECKING:
    from gpusched._record.folder import RunFolder


def register(app: typer.Typer) -> None:
    app.command(hidden=True)(node)


def node(script: Annotated[str | None, typer.Argument()] = None) -> None:
    """What a Slurm job script runs, with its job.json on standard input."""
    from gpusched._features.slurm.job_supervisor import run_job

    sys.exit(run_job(was_submitted=script is not None))


def options_for(command: str) -> dict[str, Option]:
    return {} if command == "queue" else SLURM_OPTIONS


def start_elsewhere(typed: Invocation, extra_flags: dict[str, Any]) -> None:
    if SLURM_OPTIONS.keys() & typed.flags:
        from gpusched._features.slurm.submission import submit_and_follow

        if typed.flags.pop("detach", False):
            typed.flags["slurm_detach"] = True
        sys.exit(submit_and_follow(typed, extra_flags))


def invocation_to_resume(
    root: "RunFolder", flags: dict[str, Any], more: dict[str, Any]
) -> Invocation | None:
    if not (root.is_shared or "slurm_nodes" in flags):
        return None
    from gpusched._features.slurm.submission import to_resubmit

    return to_resubmit(root, flags, more)


def node_states(folder: "RunFolder") -> object:
    from gpusched._features.slurm.job_nodes import JobStates

    return JobStates(folder)


def batch_jobs(folder: "RunFolder") -> object:
    from gpusched._features.slurm.job_nodes import SlurmJobs

    return SlurmJobs(folder)
