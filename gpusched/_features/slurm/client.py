"""Calls sbatch, squeue, scancel, scontrol and srun, and reads what they say of a job."""

import math
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpusched._features.slurm.job_files import DONE, JOB_ID, read_note
from gpusched._model.errors import SetupError
from gpusched._record.folder import RunFolder

_TIMEOUT_SECONDS = 120
_FIELDS = (
    *("JobArrayID", "State", "NodeList", "exit_code", "RestartCnt", "PreemptTime"),
    *("TimeLimit", "Reason"),
)
_OVER = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "FORGOTTEN"),
)
_NEVER = {
    "PartitionConfig": "no node of the partition has what a job asks for",
    "BadConstraints": "no node has what a job asks for",
    "PartitionTimeLimit": "the time limit is longer than the partition allows",
}


class Job(Struct, frozen=True):
    id: str
    state: str  # Slurm's; FORGOTTEN once it has dropped the job, UNKNOWN if it does not answer
    reason: str = ""
    host: str = ""
    exit_status: int = 0
    restarts: int = 0
    preempted: bool = False
    time_limit: float = math.inf  # seconds

    @property
    def is_over(self) -> bool:
        return self.state in _OVER

    @property
    def is_queued(self) -> bool:
        return self.state == "PENDING" or self.state.startswith(("REQUEUE", "SPECIAL", "RESV"))

    @property
    def why_never(self) -> str | None:
        why = _NEVER.get(self.reason) if self.is_queued else None
        return why and f"It can never start: {why} ({self.reason})."


class SlurmError(SetupError):
    """One of Slurm's commands is missing, or has failed."""


def require(program: str) -> None:
    if not shutil.which(program):
        raise SlurmError(
            f"Slurm's {program} is not on the PATH. Give this command on the cluster's login node."
        )


def _call(*command: str, environment: Mapping[str, str] | None = None) -> str:
    require(command[0])
    # These are the user's defaults for reading the queue, and would hide jobs.
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command,
            env=environment or plain,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} did not answer: {error}") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} exited with {done.returncode}.")
    return done.stdout


def submit(
    script: Path,
    options: Sequence[str],
    first_index: int,
    environment: Mapping[str, str],
    warning: int,
) -> str:
    """Returns the job array's id. The script gets its own path, to see whether a node has it."""
    command = "sbatch", *options, "--parsable", str(script), str(script)
    answer = _call(*command, environment=environment)
    array = (answer.strip().splitlines() or [""])[-1].partition(";")[0]
    if not array.isdigit():
        raise SlurmError(f"sbatch named no job: {answer.strip()!r}. See whether squeue lists one.")
    first = f"{array}_{first_index}"
    job = look_up([first])[first]
    why = job.why_never  # by default, Slurm queues such a job for ever
    if job.time_limit <= warning:  # and this one would be requeued for ever
        why = (
            f"A node stops {warning} seconds before its time limit, which is only "
            f"{job.time_limit:.0f} seconds. Give it more time, or a shorter --grace."
        )
    if why:
        cancel(array)
        raise SlurmError(why)
    return array


def look_up(ids: Collection[str]) -> dict[str, Job]:
    """Asks squeue about jobs of an array, whose ids have the form ARRAY_INDEX."""
    arrays = ",".join({job.partition("_")[0] for job in ids})
    fields = ",".join(f"{field}:|" for field in _FIELDS)
    query = ["--noheader", "--array", "--states=all", f"--jobs={arrays}", f"--Format={fields}"]
    try:
        rows = _call("squeue", *query).splitlines() if ids else []
    except SlurmError as error:
        if "Invalid job id" not in str(error):
            return {job: Job(job, "UNKNOWN", str(error)) for job in ids}
        rows = []
    found = {job.id: job for job in map(_job, rows) if job}
    return {job: found.get(job) or Job(job, "FORGOTTEN") for job in ids}


def _job(row: str) -> Job | None:
    cells = [cell.strip() for cell in row.split("|")]
    if len(cells) < len(_FIELDS):
        return None
    job, state, host, status, restarts, preempted, limit, reason = cells[: len(_FIELDS)]
    # Older releases give the status as wait() does, and newer ones as STATUS:SIGNAL.
    code = int(status.partition(":")[0]) if ":" in status else int(status or 0) >> 8
    reason = "" if reason == "None" else reason
    is_preempted = preempted[:1].isdigit()
    return Job(job, state, reason, host, code, int(restarts or 0), is_preempted, _seconds(limit))


def _seconds(limit: str) -> float:
    """Reads [[DAYS-]HOURS:]MINUTES:SECONDS. Any word means no limit."""
    parts = map(int, reversed(re.findall(r"\d+", limit)))
    return sum(n * unit for n, unit in zip(parts, (1, 60, 3600, 86_400), strict=False)) or math.inf


def jobs_of(folder: RunFolder) -> dict[str, Job]:
    """The job of each node that is not done. Empty on a machine without Slurm."""
    nodes = {name: node for name, node in folder.nodes().items() if not read_note(node, DONE)}
    ids = {name: job for name, node in nodes.items() if (job := read_note(node, JOB_ID))}
    if not ids or not shutil.which("squeue"):
        return {}
    jobs = look_up(ids.values())
    return {name: jobs[job] for name, job in ids.items()}


def requeue(job: str) -> None:
    _call("scontrol", "requeue", job)


def cancel(*jobs: str) -> None:
    _call("scancel", *jobs)


def cancel_queued(jobs: Mapping[str, Job]) -> list[str]:
    """Cancels the jobs that are still queued, and returns the names of their nodes."""
    queued = [name for name, job in jobs.items() if job.is_queued]
    if queued:
        cancel(*(jobs[name].id for name in queued))
    return queued


def start_idle_step() -> subprocess.Popen[bytes] | None:
    """Starts a step of this job that lasts until its input is closed. None without srun."""
    with suppress(OSError):
        return subprocess.Popen(
            ["srun", "--overlap", "--ntasks=1", "--quiet", "--job-name=gpusched-signals", "cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    return None


def run_in_job(job: Job, *command: str) -> str:
    """Runs a command on the job's node, within its allocation, and returns its output."""
    own = _call("squeue", "--noheader", f"--jobs={job.id}", "--format=%A").strip()
    return _call("srun", f"--jobid={own}", "--overlap", "--ntasks=1", "--quiet", *command).strip()
