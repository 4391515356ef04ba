"""Takes an `Execution` to its end from a thread that has no event loop."""

import threading
from typing import Any

import anyio

from gpusched._api.execution import Execution
from gpusched._api.signals import raise_for
from gpusched._views.wording import rewording_errors


def serve_study(execution: Execution, on_start: Any) -> None:
    """Starts the event loop in a new thread, and serves the study here until the run ends."""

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


@rewording_errors()
def raise_ending(execution: Execution) -> None:
    ending = execution.ending
    if ending.signal:
        raise_for(ending.signal, execution.study)
    if ending.error and not ending.interrupted:
        raise ending.error
