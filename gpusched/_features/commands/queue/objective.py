"""A queue's jobs as an objective. It runs in the trial's process, like any other."""

import os
import re
from dataclasses import dataclass

import optuna
from msgspec.structs import replace

from gpusched._features.commands.objective import run_command
from gpusched._features.commands.queue.job_script import job_script
from gpusched._features.commands.queue.jobs import JobFile
from gpusched._metrics.progress import Progress
from gpusched._model.outcome import TrialFailure
from gpusched._model.text import known_secrets, lacks_password, shorten
from gpusched._study.job_list import JOB, given_job
from gpusched._worker import process_tree
from gpusched._worker.sources import tell_of_command

ADDED_JOB = "added job "  # with its number, the name of the study's attribute that holds it

_SCRIPT_LINE = re.compile(r"/proc/\d+/fd/\d+: line \d+: ")  # begins the messages of bash


@dataclass(frozen=True)
class QueuedJobs:
    file: JobFile
    shell: str
    grace: float
    withheld: frozenset[int] = frozenset()  # their passwords were not recorded

    def __call__(self, trial: optuna.Trial) -> float:
        in_file = len(self.file.jobs)
        number = trial.suggest_int(JOB, 1, max(in_file, given_job(trial)))
        job = self.file.jobs[number - 1] if number <= in_file else _added_job(trial, number)
        name = f"`{shorten(known_secrets().hide(job), 120)}`"
        texts = [*self.file.setup_for(number), job] if number > in_file else []
        if number in self.withheld or any(map(lacks_password, texts)):
            advice = "which is never stored; queue it again, with the password in a variable"
            raise TrialFailure("start-failed", f"{name} lacks its password, {advice}")
        progress, setup = Progress(trial, ()), self.file.setup_for(number)
        tell_of_command([self.shell, "-c", "\n".join([*setup, job])])
        try:
            self._run(job, setup, progress, name)
        except TrialFailure as failure:  # the script is ours; the user knows the lines
            typed = shorten(known_secrets().hide("\n".join([*setup, job])), 8000)
            traceback = failure.outcome.details.partition("\n")[2]
            failure.outcome = replace(
                failure.outcome,
                message=_SCRIPT_LINE.sub("", failure.outcome.message),
                details=f"Command: {typed}\n{traceback}",
            )
            raise
        return 0.0

    def _run(self, job: str, setup: list[str], progress: Progress, name: str) -> None:
        """The script is given by a descriptor, since every user can read a command line."""
        is_bash = self.shell.endswith("bash")
        with open(process_tree.anonymous_file(), "w") as file:
            file.write(job_script(job, setup) if is_bash else "\n".join([*setup, job]))
            file.flush()
            path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            run_command([self.shell, path], progress, self.grace, name, is_ranked=False)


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
