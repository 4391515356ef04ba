"""The three ways to run a study from Python."""

import atexit
import threading
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import anyio
import optuna
from typing_extensions import Unpack

from gpusched._api.execution import Execution
from gpusched._api.search import Search, make_search
from gpusched._api.session import current_session
from gpusched._api.signals import raise_for, stopping_on_signals
from gpusched._study.adapter import Callback
from gpusched._values.settings import Duration, Options
from gpusched._worker.work import Objective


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

    Raises SetupError if the run cannot start, and RunFailed if every trial failed or
    failures stopped it.
    """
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
    _raise_ending(execution)


def start(
    study: optuna.Study,
    objective: Objective,
    n_trials: int | None = None,
    timeout: Duration | None = None,
    **options: Unpack[Keywords],
) -> "Run":
    """`optimize` in the background. A run that cannot start raises here."""
    return Run(_prepare(_search(study, objective, n_trials, timeout, options)))


class Run:
    """A run in the background, as `start` returns it. It is stopped when Python exits."""

    def __init__(self, execution: Execution | None) -> None:
        self._execution = execution
        self._done, started = threading.Event(), threading.Event()
        if execution is None:
            self._done.set()
            return
        self._thread = threading.Thread(
            target=self._drive, args=(execution, started), name="gpusched-study", daemon=True
        )
        atexit.register(self.stop)
        self._thread.start()
        started.wait()
        if execution.adapter is None:
            self.wait()

    def _drive(self, execution: Execution, started: threading.Event) -> None:
        try:
            with closing(execution):
                _serve_study(execution, started.set)
        finally:
            atexit.unregister(self.stop)
            self._done.set()
            started.set()

    @property
    def dir(self) -> Path | None:
        """The run folder."""
        return self._execution.folder.path if self._execution else None

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the run's end, and raise as `optimize` does. False if time ran out first."""
        if not self._done.wait(timeout):
            return False
        if self._execution:
            self._thread.join()
            _raise_ending(self._execution)
        return True

    def stop(self) -> None:
        """End the running trials, as Ctrl-C does, and wait for them. The run can be resumed."""
        if self._execution and not self.done:
            self._execution.interrupt()
            if threading.current_thread() is not self._thread:  # as it is in a callback
                self._thread.join()


def _search(study: Any, objective: Any, n_trials: Any, timeout: Any, options: Any) -> Search:
    keywords = {"n_trials": n_trials, "timeout": timeout, **options}
    return make_search(study, objective, keywords, current_session())


def _prepare(search: Search) -> Execution | None:
    """None if there is nothing to run."""
    session = current_session()
    session.calls += 1
    if session.takes_over(search):
        return None
    execution = Execution(search, session)
    if execution.standing.is_past:
        execution.close()
        return None
    return execution


def run_search(search: Search) -> None:
    if execution := _prepare(search):
        with closing(execution), stopping_on_signals(execution, own_loop=True):
            _serve_study(execution, lambda: None)
        _raise_ending(execution)


def _serve_study(execution: Execution, on_start: Any) -> None:
    """The loop gets a thread of its own, and this one serves the study until the run ends."""

    def run_loop() -> None:
        try:
            anyio.run(execution.run, on_start)
        except BaseException as error:
            execution.ending.error = error
        finally:
            execution.study_thread.close()

    loop = threading.Thread(target=run_loop, name="gpusched-loop", daemon=True)
    loop.start()
    try:
        execution.study_thread.serve()
    except BaseException:  # from one of the program's own signal handlers
        execution.interrupt()
        execution.study_thread.serve()
        raise
    finally:
        loop.join()


def _raise_ending(execution: Execution) -> None:
    ending = execution.ending
    if ending.signal:
        raise_for(ending.signal)
    if ending.error and not ending.interrupted:
        raise ending.error
