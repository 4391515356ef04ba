"""The life of a trial's process, from the fork to its exit."""

import ctypes
import faulthandler
import os
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from gpusched._model.assignment import Assignment, assignment
from gpusched._model.errors import one_line
from gpusched._model.messages import Result
from gpusched._model.outcome import failure
from gpusched._worker import client, frameworks, patches, remote
from gpusched._worker.environ import LateImports, MaskGuard
from gpusched._worker.objective import Work, call_objective, result_of
from gpusched._worker.process_tree import DUMP_SIGNAL, libc
from gpusched._worker.seeds import apply_seeds
from gpusched._worker.tracebacks import users_traceback

_UNBUFFERED = 2


def _watch_for_crashes(stacks: int) -> None:
    faulthandler.enable(stacks, all_threads=True)
    faulthandler.register(DUMP_SIGNAL, stacks, all_threads=True)


def unbuffer_native_output() -> None:
    with suppress(ValueError):
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _UNBUFFERED, 0)


def run_trial(load: Callable[[], Work], stacks: int) -> None:
    """Run the attempt that the environment describes, and send its result.

    `stacks` is the descriptor of the file for its threads' stacks.
    """
    _watch_for_crashes(stacks)
    given = assignment()
    assert given is not None
    client.become_main_process()
    to_scheduler = client.Client(given.address).post
    if not given.ddp:
        _run(load, given, to_scheduler)
        return
    from gpusched._worker.ranks.group import RankGroup

    ranks = RankGroup(given, stacks)
    if rank := ranks.fork():
        client.become_main_process()
        _watch_for_crashes(rank.stacks)
        _run(load, given, rank.results.send, rank.share_pruning)
    else:
        ranks.watch(to_scheduler)


def _run(
    load: Callable[[], Work],
    given: Assignment,
    deliver: Callable[[Result], None],
    prepare: Callable[[remote.Trial], None] = lambda trial: None,
) -> None:
    (guard := MaskGuard()).install()  # first: loading imports the user's modules again
    client.watch_signals()
    patches.enable("trial")
    if given.entry_script:
        patches.enable_in_children("script")
    pid, late_imports = os.getpid(), LateImports()
    try:
        work = load()
        trial = remote.join(work.study, given.address)
        prepare(trial)
        frameworks.forget_gpu_count()
        frameworks.fit_arguments_to_trial(given.gpus, given.ddp)
        apply_seeds(given.seeds)
    except BaseException as error:
        message = f"could not start: {one_line(error)}"
        outcome, errors = failure("start-failed", message, users_traceback(error)), ""
    else:
        outcome, errors = call_objective(work, trial)
    if os.getpid() == pid:  # not a fork of the objective's own that ran on to its end
        guard.look_for_native_change()
        cpu_only = frameworks.cpu_only_builds() if given.gpus else ()
        result = replace(result_of(outcome, errors), signalled=client.may_have_been_signalled())
        deliver(replace(result, late_imports=late_imports.names(), cpu_only=cpu_only))
