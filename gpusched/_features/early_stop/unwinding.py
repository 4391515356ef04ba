"""Lets a command's Python run its `finally` blocks when it is stopped, which TERM would skip.

It runs in that Python, so it uses the standard library only.
"""

import signal

STOP_SIGNAL = signal.SIGRTMIN + 8


def handle_stop_signal() -> None:
    signal.signal(STOP_SIGNAL, _unwind)


def _unwind(*_: object) -> None:
    if callable(signal.getsignal(signal.SIGTERM)):  # the program has its own way to stop
        signal.raise_signal(signal.SIGTERM)
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a launcher passes its own stop on
    raise SystemExit(0)  # or a data loader's worker would make its parent raise as it cleans up
