"""Joins the run of a queue."""

from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpusched._engine.protocols import Hook
    from gpusched._study.parts import Parts


def make_hook(parts: "Parts") -> "Hook | None":
    run = parts.recorder.summary
    if not (run.invocation and run.invocation.command == "queue"):
        return None
    from gpusched._features.commands.queue import adding, jobs, waiting

    parts.add_job = partial(adding.add_job, parts.recorder, parts.study, parts.study_thread)
    waits = jobs.JobFile.from_args(run.invocation.args).waits
    return waiting.Waits(waits, parts.study, run, parts.settings.rerun_failed) if waits else None
