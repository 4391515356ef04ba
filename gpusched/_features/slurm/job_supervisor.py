"""A job's first process. It keeps the scheduler's log, and answers Slurm's signals.

It is a process of its own so that it can act while the study's script is still loading, and can
say so if the scheduler is killed.
"""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from gpusched._features.slurm import client, job_files
from gpusched._features.slurm.client import Job
from gpusched._features.slurm.job_files import JobSpec
from gpusched._model.errors import GpuschedError, SetupError, one_line
from gpusched._model.outcome import signal_name
from gpusched._model.settings import Settings
from gpusched._model.text import known_secrets, shorten
from gpusched._record.folder import RunFolder
from gpusched._record.output import OutputLog
from gpusched._record.shared_folder import SharedFolder, node_summary
from gpusched._record.stored_secrets import recall_secrets
from gpusched._worker.process_tree import Children, die_with_parent

_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def run_job(was_submitted: bool) -> int:
    """The job's exit status. One that gpusched has not submitted is from --slurm-print."""
    try:
        spec = msgspec.json.decode(sys.stdin.buffer.read(), type=JobSpec)
        node = RunFolder(Path(spec.folder), job_files.node_name(os.environ["SLURM_ARRAY_TASK_ID"]))
    except (msgspec.DecodeError, KeyError):
        raise SetupError("This command is for the job scripts of --slurm-nodes.") from None
    supervisor = JobSupervisor(node, all_must_run=spec.rerun_failed)
    return supervisor.run(lambda: _schedule(spec, node, was_submitted))


def _schedule(spec: JobSpec, node: RunFolder, was_submitted: bool) -> None:
    """Runs the program in the child, and notes for the submitter what keeps it from working."""

    def note(error: Exception, whose: str) -> None:
        text = str(error) if isinstance(error, GpuschedError) else whose + one_line(error)
        _note_fault(node, text)

    try:  # the node may lack a package
        from gpusched._features.slurm.job_session import check_journal, node_session
        from gpusched._script.command_session import run_and_exit
        from gpusched._script.resume import with_secrets
        from gpusched._script.run import run_program

        recall_secrets(node.path)
        typed = with_secrets(spec.invocation, {})
        job_files.check_versions(spec)
        if was_submitted:
            check_journal(typed)
        else:
            job_files.write_whole(node.path / job_files.SPEC, job_files.spec_text(spec))
        session = node_session(typed, spec, node, spec.rerun_failed and not _restarts())
    except Exception as error:
        note(error, "gpusched cannot start there: ")
        raise

    def program() -> None:
        try:
            run_program(typed, session)
        except Exception as error:
            all_failed = session.tried and not session.succeeded
            if error is not session.shown and not all_failed:  # the event log tells of those
                note(error, "The script failed: ")
            raise
        except SystemExit as error:  # the supervisor explains an exit before any trial
            if error.code and session.calls and not (session.interrupted_by or session.shown):
                how = " with status" if isinstance(error.code, int) else ":"
                _note_fault(node, f"The script exited{how} {error.code}")
            raise

    run_and_exit(program, session)


def _restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _note_fault(node: RunFolder, text: str) -> None:
    with suppress(OSError):
        job_files.write_whole(node.home / job_files.FAULT, known_secrets().hide(text))


def deserves_requeue(job: Job, restarts: int, time_is_up: bool) -> bool:
    """Whether the job was pre-empted or ran out of time. TERM alone could also be scancel."""
    if job.restarts > restarts:  # Slurm has done it
        return False
    if job.state in ("RUNNING", "UNKNOWN"):  # it is not being cancelled
        return time_is_up or job.preempted
    return job.preempted or job.reason == "TimeLimit"


class JobSupervisor:
    def __init__(self, node: RunFolder, all_must_run: bool) -> None:
        """With --rerun-failed, each node has trials of its own to run again."""
        self._all_must_run = all_must_run
        self._node, self._job = node, job_files.read_note(node, job_files.JOB_ID)
        self._received: set[int] = set()
        self._requeued = False

    def run(self, scheduler: Callable[[], None]) -> int:
        """The job's exit status. `scheduler` runs in a child, and ends it by SystemExit."""
        output, childs_end = os.pipe()
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        if (child := os.fork()) == 0:
            die_with_parent()
            for stream in (1, 2):
                os.dup2(childs_end, stream)
            os.close(output)
            os.close(childs_end)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            scheduler()
            raise SystemExit(0)
        for number in _SIGNALS:
            signal.signal(number, lambda received, _: self._received.add(received))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        path = os.fsencode(self._node.home / job_files.LOG)
        self._log = OutputLog(path, Settings().log_limit, known_secrets())
        status = self._log_until_exit(child, output)
        self._node.mark_alive(False)
        if status == 0 and not self._all_must_run:
            self._cancel_queued_jobs()
        elif status and self._received:
            self._consider_requeue()
        self._note_why_it_ended(status, self._log.close())
        if status == 0 and not self._received:
            with suppress(OSError):
                job_files.write_whole(self._node.home / job_files.DONE, self._job)
        return 128 - status if status < 0 else status

    def _log_until_exit(self, child: int, output: int) -> int:
        """Logs the scheduler's output, stops it if the job must end, and returns its status."""
        told = asked = False
        with closing(Children()) as children:
            # When a pre-emption's grace time begins, Slurm signals only the steps of the job.
            step = client.start_idle_step()
            children.readers[output] = self._log.write
            while child not in (ended := children.take_exit_codes()):
                if step and step.pid in ended and client.look_up([self._job])[self._job].preempted:
                    self._received.add(signal.SIGUSR1)  # stop first, and only then requeue
                if self._received and not told:
                    told = True
                    os.kill(child, signal.SIGTERM)
                if signal.SIGTERM in self._received and not asked:  # KILL may come before the end
                    asked = True
                    self._consider_requeue()
                children.serve(0.1)
        if step and step.stdin:
            step.stdin.close()
        return ended[child]

    def _consider_requeue(self) -> None:
        job = client.look_up([self._job])[self._job]
        time_is_up = signal.SIGUSR1 in self._received
        if self._requeued or not deserves_requeue(job, _restarts(), time_is_up):
            return
        why = "was pre-empted" if job.preempted else "has reached its time limit"
        self._say(f"The job {why}, and is requeued.")
        try:
            client.requeue(self._job)
            self._requeued = True
        except GpuschedError as error:
            _note_fault(self._node, f"The job {why}, and could not be requeued: {error}")

    def _cancel_queued_jobs(self) -> None:
        """Jobs that are still in the queue would wait, maybe for hours, to find nothing to do."""
        whole = SharedFolder(self._node.path)
        with suppress(GpuschedError):
            runs = [folder.summary() for folder in [whole, *whole.later_studies()]]
            own = node_summary(runs[-1], str(self._node.node))
            is_done = own and own.ended and own.ended.reason == "finished"
            if is_done and not any(run.has_trials_to_rerun() for run in runs):
                for name in client.cancel_queued(client.jobs_of(whole)):
                    self._say(f"The study is done, so the job of {name} is cancelled.")

    def _note_why_it_ended(self, status: int, tail: str) -> None:
        if self._received or job_files.read_note(self._node, job_files.FAULT):
            return
        if status < 0:
            _note_fault(self._node, f"Its scheduler was killed by {signal_name(-status)}.")
        elif not job_files.has_logged_in_this_job(self._node):
            last = shorten(" ".join(tail.strip().splitlines()[-2:]), 600)
            _note_fault(
                self._node, f"The script exited with status {status} before any trial. {last}"
            )

    def _say(self, text: str) -> None:
        self._log.write(f"{text}\n".encode())
