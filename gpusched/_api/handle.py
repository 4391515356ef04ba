"""A run in the background."""

import atexit
import threading
from contextlib import closing
from pathlib import Path

from gpusched._api.driving import raise_ending, serve_study
from gpusched._api.execution import Execution
from gpusched._model import features, orders
from gpusched._model.errors import SetupError
from gpusched._model.interpreter import in_notebook


class Run:
    """A run in the background, as `start` returns it. It is stopped when Python exits.

    The methods that steer it return once the run has taken the order, and raise
    SetupError if it cannot follow it.
    """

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
        if execution.source is None:
            self.wait()

    def _drive(self, execution: Execution, started: threading.Event) -> None:
        try:
            with closing(execution):
                serve_study(execution, started.set)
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
            raise_ending(self._execution)
        return True

    def stop(self) -> None:
        """End the running trials, as Ctrl-C does, and wait for them. The run can be resumed."""
        if self._execution and not self.done:
            self._execution.interrupt()
            if threading.current_thread() is not self._thread:  # a callback runs in that thread
                self._thread.join()

    def finish(self) -> None:
        """Let the running trials end, then stop. The run can be resumed."""
        if self._execution and not self.done:
            self._execution.ended_by_program = True
            self._order(orders.Finish())

    def pause(self) -> None:
        """Start no new trial. Those that are running go on."""
        self._order(orders.Pause())

    def unpause(self) -> None:
        """Start trials again, after `pause` or `finish`."""
        self._order(orders.Continue())

    def set_trials(self, n_trials: int) -> None:
        """Change this run's budget. Trials that have started count towards it."""
        self._order(orders.budget_order(n_trials))

    def kill(self, number: int) -> None:
        """End one running trial, which fails with the cause ``killed`` and is not retried."""
        self._order(orders.Kill(orders.whole_number(number, "The trial number")))

    def give_back(self, gpu: int | str, *, now: bool = False) -> None:
        """Start nothing more on a GPU, named by its number in nvidia-smi or its UUID.

        With ``now``, its trials are ended, and run again elsewhere from their checkpoints.
        """
        self._order(orders.GiveBack(orders.named_gpu(gpu), bool(now)))

    def add_gpu(self, gpu: int | str) -> None:
        """Use a further GPU, named by its number in nvidia-smi or its UUID."""
        self._order(orders.AddGpu(orders.named_gpu(gpu)))

    def _order(self, order: orders.Order) -> None:
        if self._execution is None or self.done:  # a later run may have the same folder
            raise SetupError("The run has ended, so it takes no orders.")
        features.call_all("plugin", "give_order", self._execution.folder, order)

    def _repr_html_(self) -> str | None:
        from gpusched._views.notebook.display import snapshot

        parts = snapshot(self._execution.folder) if self._execution else []
        return "".join(part["text/html"] for part in parts) or None

    def _ipython_display_(self) -> None:
        if self._execution and in_notebook():
            from gpusched._views.notebook.display import show

            show(self._execution.folder, not self.done)
        else:
            print(repr(self))

    def __repr__(self) -> str:
        return f"<gpusched.Run, {'ended' if self.done else 'running'}, in {self.dir}>"
