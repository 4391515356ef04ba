"""The three ways to run a study from Python."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import anyio
import optuna
from typing_extensions import Unpack

from gpusched._api.driving import raise_ending, serve_study
from gpusched._api.execution import Execution
from gpusched._api.handle import Run as Run
from gpusched._api.search import Search, make_search
from gpusched._api.session import current_session
from gpusched._api.signals import stopping_on_signals
from gpusched._api.unnamed_studies import TRAITS, traits_of
from gpusched._model.errors import RunFailed
from gpusched._model.settings import Duration, Options
from gpusched._study.source import Callback, Callbacks
from gpusched._study.ties import break_ties_in_database
from gpusched._views.live import check_views
from gpusched._views.wording import rewording_errors
from gpusched._worker import exceptions
from gpusched._worker.objective import Objective


class Keywords(Options, total=False):
    """gpusched's options, and the rest of those of ``Study.optimize``."""

    n_jobs: int
    catch: Iterable[type[Exception]] | type[Exception]
    callbacks: Iterable[Callback] | None
    gc_after_trial: bool
    show_progress_bar: bool


def optimize(
    study: optuna.Study,
    objective: Objective,
    n_trials: int | None = None,
    timeout: Duration | None = None,
    **options: Unpack[Keywords],
) -> None:
    """Like ``study.optimize``, with each trial in a process and on a GPU of its own.

    The sampler, the storage and the callbacks run in the calling thread.

    >>> gpusched.optimize(study, objective, n_trials=100, gpus=4, trial_timeout="30m")

    Raises SetupError if the run cannot start, and RunFailed if most trials failed or failures
    stopped it. With ``max_failures=1`` it raises the objective's own exception.
    """
    with _raising_objectives_exception():
        run_search(_search(study, objective, n_trials, timeout, options))


async def optimize_async(
    study: optuna.Study,
    objective: Objective,
    n_trials: int | None = None,
    timeout: Duration | None = None,
    **options: Unpack[Keywords],
) -> None:
    """`optimize` in the caller's event loop. Cancelling it ends the trials, as Ctrl-C does.

    The sampler, the storage and the callbacks run in one other thread.
    """
    if (execution := _prepare(_search(study, objective, n_trials, timeout, options))) is None:
        return
    done = anyio.Event()

    async def run_to_the_end() -> None:
        with anyio.CancelScope(shield=True):
            await execution.run()
        done.set()

    with closing(execution), closing(execution.study_thread):
        execution.study_thread.serve_in_thread("study")
        with stopping_on_signals(execution, own_loop=False):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(run_to_the_end)
                try:
                    await done.wait()
                except anyio.get_cancelled_exc_class():
                    execution.interrupt()
                    raise
    with _raising_objectives_exception():
        raise_ending(execution)


def start(
    study: optuna.Study,
    objective: Objective,
    n_trials: int | None = None,
    timeout: Duration | None = None,
    **options: Unpack[Keywords],
) -> Run:
    """`optimize` in the background. A run that cannot start raises here."""
    return Run(_prepare(_search(study, objective, n_trials, timeout, options)))


@contextmanager
def _raising_objectives_exception() -> Iterator[None]:
    """As Optuna does. For a program that calls gpusched itself, it is a RunFailed too."""
    try:
        yield
    except RunFailed as failed:
        also = None if current_session().is_command else RunFailed
        if failed._exception and (own := exceptions.unpack(failed._exception, also)):
            raise own from failed
        raise


@rewording_errors()
def _search(study: Any, objective: Any, n_trials: Any, timeout: Any, options: Any) -> Search:
    if isinstance(n_trials, int):  # as in `total - len(study.trials)`, which Optuna takes for 0
        n_trials = max(n_trials, 0)
    keywords = {"n_trials": n_trials, "timeout": timeout, **options}
    return make_search(study, objective, keywords, current_session())


@rewording_errors()
def _prepare(search: Search) -> Execution | None:
    """None if there is nothing to run."""
    session = current_session()
    session.calls += 1
    if session.file_backup:
        with session.noting_refusal():
            session.file_backup.restore()
    if session.invocation() is None:
        session.traits = traits_of(search.work.study, search.work.objective)
        search.program_state[TRAITS] = session.traits
    break_ties_in_database(search.work.study)
    if session.on_call(search):
        return None
    check_views(search.settings)
    execution = Execution(search, session)
    if execution.position.is_done:
        execution.close()
        _guard_files_until_next_call(execution)
        return None
    return execution


def run_search(search: Search, is_enough: Callable[[], bool] | None = None) -> None:
    """`is_enough` is asked after each trial, and ends the run at once by returning true."""
    if execution := _prepare(search):
        if is_enough:
            search.hooks = Callbacks([lambda *_: execution.interrupt() if is_enough() else None])
        with closing(execution), stopping_on_signals(execution, own_loop=True):
            serve_study(execution, lambda: None)
        raise_ending(execution)
        _guard_files_until_next_call(execution)


def _guard_files_until_next_call(execution: Execution) -> None:
    """Backs up the user's files, since a resumed script repeats what it did between its calls."""
    session = current_session()
    if session.catching_up or (execution.position.is_past and not session.is_command):
        session.back_up_files(execution.folder, [execution.folder.summary()])
