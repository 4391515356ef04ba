"""Enqueues a queue's jobs as they are needed, and those that `control add` brings."""

import optuna
from msgspec.structs import replace

from gpusched._engine.mailbox import SerialThread
from gpusched._engine.scheduler import Scheduler
from gpusched._features.commands.gpu_masks import OWN_CHOICE_REMEDY, masks_in
from gpusched._features.commands.queue.jobs import JobFile
from gpusched._features.commands.queue.objective import ADDED_JOB
from gpusched._model.errors import GpuschedError
from gpusched._model.events import JobAdded
from gpusched._model.units import counted
from gpusched._record.recorder import Recorder
from gpusched._record.summary import RunSummary
from gpusched._study.job_list import enqueue_next


def top_up(study: optuna.Study, in_file: int) -> None:
    added = sum(name.startswith(ADDED_JOB) for name in study.user_attrs)
    enqueue_next(study, range(1, in_file + added + 1))


async def add_job(
    recorder: Recorder,
    study: optuna.Study,
    study_thread: SerialThread,
    scheduler: Scheduler,
    command: str,
) -> str:
    """Adds a job to a live queue. Calls must not overlap, since each takes the next number."""
    run = recorder.summary
    assert run.invocation
    if run.calls[-1].started.gpus and (mask := next(masks_in(command), None)):
        raise GpuschedError(
            f"The job has {mask}, and so would not run on the GPU that it is given. "
            f"{OWN_CHOICE_REMEDY}"
        )
    in_file = len(JobFile.from_args(run.invocation.args).jobs)
    number = in_file + len(run.added_jobs) + 1

    recorder.secrets.add_command([command])

    def enqueue() -> None:
        study.set_user_attr(f"{ADDED_JOB}{number}", command)
        top_up(study, in_file)

    await study_thread.call(enqueue)
    course = scheduler.course
    budget = course.n_trials or 0
    if _is_over(run, budget):
        raise GpuschedError("The queue is ending, and takes no more jobs.")
    recorder.write(JobAdded(number, recorder.secrets.hide_in_data(command)))
    if budget == number - 1:
        scheduler.steer(replace(course, time=0.0, n_trials=number))
    ahead = number - 1 - run.calls[-1].new_trials
    text = f"Job {number} is added" + f", behind {counted(ahead, 'waiting job')}" * (ahead > 0)
    if budget < number - 1:
        return f"{text}. It is beyond the budget; `gpusched control trials {number}` lets it run."
    if course.paused or course.draining:
        return f"{text}. No job starts until `gpusched control continue`."
    return f"{text}."


def _is_over(run: RunSummary, budget: int) -> bool:
    call = run.calls[-1]
    is_spent = call.draining or call.new_trials >= budget
    return call.stopped or (is_spent and all(trial.finished for trial in run.trials.values()))
