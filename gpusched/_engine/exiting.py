"""Waits for a trial whose objective has returned, but whose process has not ended."""

import time
from contextlib import suppress
from pathlib import Path

import anyio
import psutil

from gpusched._model.units import show_duration
from gpusched._record.processes import start_time
from gpusched._record.recorder import Recorder

_LOOK_SECONDS = 1.0
_BUSY_CPU_SECONDS = 0.05  # between two looks; a thread that only polls uses less
_SHORTEST_WAIT = 5.0
_GRACES_WHEN_IDLE = 3  # An upload may be waiting for its server.
_STILL_WORKING = (
    "A trial keeps its slot after its objective returned, since a thread or exit hook is still at "
    "work. If that thread never ends, start it with daemon=True."
)


async def wait_while_working(pid: int, output: Path, grace: float, recorder: Recorder) -> None:
    """Returns when the trial's processes are to be ended. Their own end cancels it.

    Python waits for threads and exit hooks, which may be saving a model. So does this, for as long
    as they compute or write. Children that outlive the process have the grace.
    """
    began = worked_at = time.monotonic()
    before, wait = None, _SHORTEST_WAIT
    while time.monotonic() < worked_at + wait:
        await anyio.sleep(_LOOK_SECONDS)
        now = _work_done(pid, output) if start_time(pid) else None
        wait = max(grace * (_GRACES_WHEN_IDLE if now else 1), _SHORTEST_WAIT)
        if before and now and (now[0] > before[0] + _BUSY_CPU_SECONDS or now[1] > before[1]):
            worked_at = time.monotonic()
            if worked_at > began + max(grace, _SHORTEST_WAIT):
                recorder.say(_STILL_WORKING, warning=False, topic="still working")
        before = now
    kept = "an idle thread or exit hook" if before else "a child process"
    recorder.warn(
        f"A trial was ended after its objective returned, since {kept} kept it alive for "
        f"{show_duration(wait)}. Its result counts. A longer --grace waits longer."
    )


def _work_done(pid: int, output: Path) -> tuple[float, int]:
    """Returns the CPU time of a process tree, and the bytes that it has written but not printed."""
    seconds, written = 0.0, 0
    with suppress(psutil.Error, OSError):
        for process in [root := psutil.Process(pid), *root.children(recursive=True)]:
            with suppress(psutil.Error, AttributeError):  # Some kernels do not count I/O.
                seconds += sum(process.cpu_times()[:4])
                written += process.io_counters().write_chars
        written -= output.stat().st_size
    return seconds, written
