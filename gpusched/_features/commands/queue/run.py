"""`gpusched queue`: a study whose trials are enqueued, one for each job."""

import sys

import optuna

from gpusched._api.session import use_session
from gpusched._features.commands.gpu_choice import check_own_gpus
from gpusched._features.commands.gpu_masks import masks_in
from gpusched._features.commands.queue.adding import top_up
from gpusched._features.commands.queue.jobs import JobFile, jobs_that_change_files, shell
from gpusched._features.commands.queue.objective import QueuedJobs
from gpusched._features.commands.queue.spreading import check_spread
from gpusched._features.commands.search import run_commands
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._model.text import lacks_password
from gpusched._model.units import counted
from gpusched._script.command_session import CommandSession
from gpusched._study.job_list import new_job_list
from gpusched._views.console import say


def run_queue(typed: Invocation, session: CommandSession) -> None:
    """The invocation's arguments are the jobs, so a resume needs no file."""
    file, settings = JobFile.from_args(typed.args), session.settings
    jobs = file.jobs
    if settings.n_trials is not None or settings.total_trials is not None or settings.prune_on:
        raise SetupError("A queue runs all its jobs: it has no --trials and no --prune-on.")
    texts = (*(text for _, text in file.setup), *jobs)
    check_own_gpus(((mask, text) for text in texts for mask in masks_in(text)), session)
    if not settings.resume:
        check_spread(file, session)
    session.check_early()
    use_session(session)
    if (changing := jobs_that_change_files(jobs)) and not settings.resume:
        say([f"Job {changing[0]} changes files, so it runs alone, in its place in the list."])
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = new_job_list("queue")
    top_up(study, len(jobs))
    withheld = _without_passwords(file) if settings.resume else frozenset()
    objective = QueuedJobs(file, shell(), settings.grace, withheld)
    most_failures = int(file.stops_at_failure())
    if most_failures and "max_failures" not in session.flags:
        say(["The file has `set -e`, so a failed job stops the queue. --max-failures 0 goes on."])
    run_commands(
        study,
        objective,
        "queue",
        session,
        n_trials=len(jobs),
        callbacks=[lambda study, _: top_up(study, len(jobs))],
        max_failures=None if "max_failures" in session.flags else most_failures,
    )
    assert session.root
    run = session.root.summary()
    trials = [trial for trial in run.trials.values() if trial.replaced_by is None]
    if (left := len(jobs) + len(run.added_jobs) - len(trials)) > 0:
        say([f"{counted(left, 'job')} did not start. `gpusched resume` runs what is left."])
    if any(trial.state == "FAIL" for trial in trials):
        sys.exit(1)


def _without_passwords(file: JobFile) -> frozenset[int]:
    spared = min((n for n, text in file.setup if lacks_password(text)), default=len(file.jobs))
    return frozenset(n for n, job in enumerate(file.jobs, 1) if n > spared or lacks_password(job))
