"""What Slurm adds to the state of a node, and to an order for it. A node may have no job."""

import math
import socket
import sys
import time
from collections.abc import Sequence

from gpusched._features.slurm import client, job_files
from gpusched._features.slurm.client import Job
from gpusched._model.errors import SetupError
from gpusched._record.folder import RunFolder
from gpusched._record.shared_folder import node_summary
from gpusched._record.summary import RunSummary
from gpusched._script.resume import root_of
from gpusched._views.lines import show_path
from gpusched._views.nodes import NodeState, NodeStates

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0  # seconds between questions to Slurm
_UNSEEN = "The run folder must be on a file system that all nodes share; --dir chooses it."


class JobStates(NodeStates):
    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._jobs: dict[str, Job] = {}
        self._asked, self._pause = -math.inf, _SHORTEST_PAUSE

    def refresh(self) -> None:
        """Asks ever more rarely while nothing changes: a cluster's users share one controller."""
        if time.monotonic() >= self._asked + self._pause:
            self._jobs, self._asked = client.jobs_of(self.folder), time.monotonic()
            self._pause = min(self._pause * 1.3, _LONGEST_PAUSE)

    def expect_change(self) -> None:
        self._pause = _SHORTEST_PAUSE

    def _state(self, run: RunSummary, name: str, node: RunFolder) -> NodeState:
        own, job = super()._state(run, name, node), self._jobs.get(name)
        if not (job_id := job_files.read_note(node, job_files.JOB_ID)):
            return own
        state, message = _job_state(run, name, node, job, own.goes_on)
        host = None if state == "queued" else (job and job.host) or own.host
        goes_on = own.goes_on or bool(job and not job.is_over)
        return NodeState(name, host, job_id, state, message, goes_on)


def _job_state(
    run: RunSummary, name: str, node: RunFolder, job: Job | None, live: bool
) -> tuple[str, str]:
    logged = node_summary(run, name) if job_files.has_logged_in_this_job(node) else None
    if logged and not logged.ended:
        return "running", ""
    if job and job.why_never:
        return "unable", f"{job.why_never} Change it with scontrol, or cancel it."
    if job and job.is_queued:
        again = "It was requeued, and will resume. " if job.restarts else ""
        return "queued", f"{again}{job.reason and f'Slurm gives the reason {job.reason}.'}".strip()
    if fault := job_files.read_note(node, job_files.FAULT):
        log = show_path(node.home / job_files.LOG)
        return "failed" if logged else "unable", f"{fault} ({log})"
    if logged and logged.ended:
        unexplained = logged.ended.reason == "killed" and job and job.is_over
        return logged.ended.reason, _ending(job) if unexplained else logged.ended.message
    if live or (job and not job.is_over and job.state != "UNKNOWN"):
        return "starting", ""
    if job is None or job.state == "UNKNOWN":
        return "unknown", job.reason if job else ""
    if job.exit_status == job_files.FOLDER_UNSEEN:
        return "unable", f"It cannot see or write the run folder {node.path}. {_UNSEEN}"
    ended = run.calls[-1].ended if run.calls else None
    if job.state in ("CANCELLED", "FORGOTTEN") and ended and ended.reason == "finished":
        return "cancelled", "The study had no need of it."
    if job.state == "CANCELLED":
        return "cancelled", ""
    if job.state == "FORGOTTEN":
        return "cancelled", f"Slurm no longer knows its job. If nobody cancelled it: {_UNSEEN}"
    return "unable", f"{_ending(job)} See {show_path(node.home / job_files.LOG)}"


def _ending(job: Job | None) -> str:
    if job is None or job.state == "FORGOTTEN":
        return ""
    return f"Slurm ended its job as {job.state}{job.reason and f' ({job.reason})'}."


class SlurmJobs:
    """What `gpusched control` needs of the jobs of a run."""

    def __init__(self, folder: RunFolder) -> None:
        root = root_of(folder)  # a script's further studies have no jobs of their own
        self._jobs, self._homes = client.jobs_of(root), root.nodes()

    def queued(self) -> list[str]:
        return [name for name, job in self._jobs.items() if job.is_queued]

    def cancel_unstarted(self, only: str | None) -> dict[str, str]:
        meant = {name: job for name, job in self._jobs.items() if only in (None, name)}
        cancelled = dict.fromkeys(client.cancel_queued(meant), "queued")
        for name, job in meant.items():
            has_started = job_files.has_logged_in_this_job(self._homes[name])
            if not (job.is_queued or job.is_over or has_started):
                client.cancel(job.id)
                cancelled[name] = "starting"
        return cancelled

    def relay(self, name: str, node: RunFolder, words: Sequence[str]) -> str | None:
        """A run takes orders only from its own machine, so srun gives the order there."""
        job, home = self._jobs.get(name), self._homes.get(name, node)
        if not job or job.state != "RUNNING" or home.lock_host() in (None, socket.gethostname()):
            return None
        spec = job_files.read_spec(home)
        python = str((spec and spec.slurm_flags.get("slurm_python")) or sys.executable)
        command = ["-m", "gpusched", "control", *words, str(node.path), "--node", name]
        try:
            return client.run_in_job(job, python, *command).removeprefix(f"{name}: ")
        except client.SlurmError as error:  # the node's refusal, then srun's note of its status
            refusal = str(error).removeprefix(f"{name}: ").partition("\nsrun: error:")[0]
            raise SetupError(refusal) from None
