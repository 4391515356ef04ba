"""A queue's jobs as an objective. It runs in the trial's process, like any other."""

import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass

import optuna
from msgspec.structs import replace

from gpusched._features.commands.objective import run_command
from gpusched._features.commands.queue.job_script import (
    guessed_companions,
    job_script,
    waits_unasked,
)
from gpusched._features.commands.queue.jobs import JobFile
from gpusched._metrics.progress import Progress
from gpusched._model.outcome import TrialFailure
from gpusched._model.text import known_secrets, lacks_password, shorten
from gpusched._worker import process_tree
from gpusched._worker.client import remark
from gpusched._worker.remote import fixed_params
from gpusched._worker.sources import tell_of_command

JOB = "job"
ADDED_JOB = "added job "  # with its number, the name of the study's attribute that holds it

_LONGEST_ARGUMENT = 2**17 - 1  # on Linux


@dataclass(frozen=True)
class QueuedJobs:
    file: JobFile
    shell: str
    grace: float
    withheld: frozenset[int] = frozenset()  # their passwords were not recorded

    def __call__(self, trial: optuna.Trial) -> float:
        if JOB not in fixed_params(trial):  # the budget was raised; a job must never run twice
            trial.study.stop()
            raise optuna.TrialPruned("no job is left")
        in_file = len(self.file.jobs)
        number = trial.suggest_int(JOB, 1, max(in_file, fixed_params(trial)[JOB]))
        job = self.file.jobs[number - 1] if number <= in_file else _added_job(trial, number)
        name = f"`{shorten(known_secrets().hide(job), 120)}`"
        texts = [*self.file.setup_for(number), job] if number > in_file else []
        if number in self.withheld or any(map(lacks_password, texts)):
            advice = "which is never stored; queue it again, with the password in a variable"
            raise TrialFailure("start-failed", f"{name} lacks its password, {advice}")
        if waits_unasked(job):
            remark(
                f"Job {number} lasts until what it starts with & has ended too. If that never "
                "ends by itself, end the line with `; kill $!`.",
                warning=False,
                topic="job waits",
            )
        for program in guessed_companions(job):
            remark(
                f"{program} is taken for a server or monitor by its name, so it is ended with its "
                "job, and its exit status is ignored. If it is work, end the job with `; wait $!`.",
                topic=f"companion {program}",
            )
        progress, setup = Progress(trial, ()), self.file.setup_for(number)
        tell_of_command([self.shell, "-c", "\n".join([*setup, job])])
        try:
            _judge(self._run(job, setup, progress, name), progress, name)
        except TrialFailure as failure:  # the script is ours; the user knows the lines
            typed = shorten(known_secrets().hide("\n".join([*setup, job])), 8000)
            failure.outcome = replace(failure.outcome, details=f"Command: {typed}")
            raise
        return 0.0

    def _run(self, job: str, setup: list[str], progress: Progress, name: str) -> dict[str, str]:
        """The script's notes: an exit status for each kind."""
        with ExitStack() as files:
            notes, text = (
                files.enter_context(open(process_tree.anonymous_file(), "w+")) for _ in "12"
            )
            folder = f"/proc/{os.getpid()}/fd"
            if self.shell.endswith("bash"):
                script = job_script(job, setup, f"{folder}/{notes.fileno()}", sys.executable)
            else:
                script = "\n".join([*setup, job])
            if len(script.encode()) > _LONGEST_ARGUMENT:
                print(script, file=text, flush=True)
                script = f". {folder}/{text.fileno()}"
            run_command([self.shell, "-c", script], progress, self.grace, name)
            return dict(line.split() for line in notes)


def _added_job(trial: optuna.Trial, number: int) -> str:
    try:
        job = trial.study.user_attrs[f"{ADDED_JOB}{number}"]
    except KeyError:
        raise TrialFailure("start-failed", f"the study has lost job {number}") from None
    try:
        return known_secrets().restore(job)
    except KeyError as missing:
        message = f"job {number} held the secret {missing.args[0]}; set that variable again"
        raise TrialFailure("start-failed", message) from None


def _judge(notes: dict[str, str], progress: Progress, name: str) -> None:
    """For a job whose shell has exited with 0."""
    last = progress.last_lines(200) if notes else []
    if status := notes.get("background"):
        message = f"{name} exited with status {status} in the background"
        raise TrialFailure("exit", ": ".join([message, *last[-1:]]))
    raised = any(line.startswith("Traceback (most") for line in last)
    if "cut" in notes and raised and not any("Broken pipe" in line for line in last):
        raise TrialFailure("exit", f"{name} exited with status {notes['cut']}: {last[-1]}")
    if status := notes.get("passed"):
        remark(
            f"A command in {name} exited with status {status}, but the job went on and counts as "
            "finished. To have it fail, join its commands with &&, or begin it with `set -e;`.",
            topic=f"passed over in {name}",
        )
