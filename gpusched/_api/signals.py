"""Turns Ctrl-C, TERM and HUP into an orderly stop, for as long as a run lasts."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import optuna

from gpusched._api.execution import Execution
from gpusched._model.outcome import STOP_SIGNALS
from gpusched._study import compat

_DEFAULTS = (signal.SIG_DFL, signal.default_int_handler)


@contextmanager
def stopping_on_signals(execution: Execution, own_loop: bool) -> Iterator[None]:
    """Handles the stop signals. In the caller's own loop, it leaves other handlers alone."""
    received = 0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal received
        received += not (
            received and number == signal.SIGTERM and execution.allocation.repeats_term
        )
        if not own_loop:
            execution.interrupt(number)
        elif received > 1 and execution.source and execution.source.in_users_code:
            raise KeyboardInterrupt  # the only way out of a callback that hangs

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            if own_loop:  # the loop then wakes even while this thread is in a database driver
                previous = signal.set_wakeup_fd(
                    execution.mailbox.writer.fileno(), warn_on_full_buffer=False
                )
                undo.callback(signal.set_wakeup_fd, previous)
            for number in STOP_SIGNALS:
                handler = signal.getsignal(number)
                if handler in _DEFAULTS or (own_loop and callable(handler)):
                    undo.callback(signal.signal, number, signal.signal(number, handle))
        yield


def raise_for(number: int, study: optuna.Study) -> None:
    """Once the trials have ended: run the program's own handler, then unwind, unless that
    handler asks for no more than `study.stop()`."""
    handler = signal.getsignal(number)
    if callable(handler) and handler not in _DEFAULTS:
        compat.allow_stop(study, True)
        compat.set_stopped(study, False)
        try:
            handler(number, None)
        finally:
            compat.allow_stop(study, False)
        if compat.is_stopped(study):
            return
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
