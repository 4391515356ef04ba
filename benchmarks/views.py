"""What the views cost, on a simulated event log: no trial runs, and no GPU is used.

    python benchmarks/views.py [--keep FOLDER] [--report-only]

Live views follow 64 slots on 16 GPUs, each trial reporting twice a second. The cost is
the CPU time of the views' thread. The report is of 10,000 trials with 5 parameters, 50 reports
and 100 lines of output each, of which 5% fail with a traceback of 40 frames.
"""

import argparse
import fcntl
import heapq
import os
import pty
import random
import resource
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from gpusched._model import events as ev
from gpusched._model.devices import Gpu
from gpusched._model.outcome import Outcome, failure
from gpusched._record.eventlog import EventLog
from gpusched._record.folder import RunFolder
from gpusched._record.recorder import append_error
from gpusched._views.feed import EventFeed, feeding_in_thread
from gpusched._views.live import TrialOutput
from gpusched._views.notebook.display import NotebookDisplay
from gpusched._views.plain_lines import PlainLines
from gpusched._views.tensorboard_files import TensorBoardFiles
from gpusched._views.terminal import TerminalPanel

GPUS = tuple(Gpu(n, f"GPU-{n:08}", "Simulated", None, 80 * 2**30, 2**34, 90) for n in range(16))
SLOTS, STEPS, STEP_SECONDS, LIVE_SECONDS = 64, 50, 0.5, 10


def slot_events(slot: int, trials: int, now: float) -> Iterator[ev.Event]:
    rng = random.Random(slot)
    now += rng.uniform(0, STEPS * STEP_SECONDS)
    for number in range(slot, trials, SLOTS):
        params = {f"p{n}": rng.random() for n in range(5)}
        yield ev.TrialStarted(number, time=now)
        yield ev.AttemptStarted(number, 0, slot, (GPUS[slot % len(GPUS)].uuid,), time=now)
        yield from (ev.Suggested(number, name, value, time=now) for name, value in params.items())
        for step in range(STEPS):
            now += STEP_SECONDS * rng.uniform(0.9, 1.1)
            yield ev.Reported(number, 0, step, params["p0"] + 1 / (step + 1), time=now)
        end = Outcome("COMPLETE", (params["p0"],))
        end = failure("exception", f"ValueError: {number}") if rng.random() < 0.05 else end
        yield ev.AttemptEnded(number, 0, end, True, time=now)
        yield ev.TrialFinished(number, end.state, end.values, end.cause, params, time=now)


def simulated_run(trials: int, began: float) -> Iterator[ev.Event]:
    yield ev.Header(ev.FORMAT, "0", "simulated", time=began)
    yield ev.RunStarted(
        0, "simulated", ("minimize",), None, GPUS, SLOTS, "fork", {}, "host", 1, trials, time=began
    )
    yield from (ev.RangeSeen(f"p{n}", ev.Range(0.0, 1.0), time=began) for n in range(5))
    seconds = int(trials / SLOTS * STEPS * STEP_SECONDS)
    samples = (ev.GpusSampled(GPUS, time=began + at) for at in range(0, seconds, 5))
    slots = (slot_events(slot, trials, began) for slot in range(SLOTS))
    yield from heapq.merge(samples, *slots, key=lambda event: event.time)


class UnseenNotebook(NotebookDisplay):
    """All but the kernel's sending of the message."""

    def _publish(self, bundle: dict[str, str], display_id: str, update: bool) -> None:
        pass


def live_cost(folder: RunFolder, make_views) -> float:
    """The share of one core, with ten minutes of the run behind it."""
    folder.path.mkdir()
    events = simulated_run(10_000, time.time() - 600)
    with closing(EventLog(folder.events)) as log:
        while (event := next(events)).time < time.time():
            log.write(event)
        feed = EventFeed(folder)
        feed.views = make_views(folder)
        for view in feed.views:  # as if they had been there from the start
            view.take(feed.summary.run.calls[-1].started, feed.summary)
            for number in feed.summary.run.active:
                view.take(ev.AttemptStarted(number, 0, 0), feed.summary)
        before, began = time.process_time() - time.thread_time(), time.monotonic()
        with feeding_in_thread(feed):
            while time.monotonic() < began + LIVE_SECONDS:
                time.sleep(max(0, event.time - time.time()))
                log.write(event)
                event = next(events)
        return (time.process_time() - time.thread_time() - before) / (time.monotonic() - began)


def measure_live(scratch: Path) -> None:
    import tensorboard.plugins.hparams.metadata  # a run pays for these once
    import tensorboard.summary.writer.record_writer  # noqa: F401

    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 80, 120, 0, 0))
    drain = subprocess.Popen(["cat"], stdin=reader, stdout=subprocess.DEVNULL)
    sys.stderr = open(writer, "w", encoding="utf-8")  # noqa: SIM115
    os.environ["TERM"] = "xterm-256color"

    def terminal(folder):
        return [PlainLines(folder), TerminalPanel(sys.stderr)]

    for index, (name, views) in enumerate(
        {
            "terminal": terminal,
            "notebook": lambda folder: [UnseenNotebook(folder)],
            "terminal, --tensorboard, --show-output": lambda folder: [
                TensorBoardFiles(folder),
                TrialOutput(folder),
                *terminal(folder),
            ],
        }.items()
    ):
        print(f"{name}: {live_cost(RunFolder(scratch / str(index)), views):.1%} of one core")
    drain.kill()
    drain.wait()
    sys.stderr = sys.__stderr__


def write_logs(folder: RunFolder) -> None:
    run, rng = folder.summary(), random.Random(0)
    frames = "".join(
        f'  File "/venv/site-packages/torch/nn/module.py", line {n}, in _call\n    return f(x)\n'
        for n in range(40)
    )
    for number, trial in run.trials.items():
        output = "".join(f"epoch {n}: loss={rng.random()} acc={rng.random()}\n" for n in range(100))
        folder.trial(number).mkdir(parents=True, exist_ok=True)
        folder.output(number).write_text(output)
        if trial.cause:
            traceback = f"Traceback (most recent call last):\n{frames}{trial.message}"
            outcome = failure(trial.cause, trial.message, traceback)
            append_error(folder.error(number), run, trial, outcome, output)


def measure_report(folder: RunFolder) -> None:
    folder.path.mkdir(exist_ok=True)
    with folder.events.open("wb") as file:
        file.writelines(map(ev.encode_event, simulated_run(10_000, time.time() - 86_400)))
    write_logs(folder)
    began = time.monotonic()
    command = [sys.executable, "-m", "gpusched", "report", folder.path]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    wall, used = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    size = (folder.path / "report.html").stat().st_size / 1e6
    cpu = used.ru_utime + used.ru_stime
    print(f"report of 10,000 trials: {wall:.1f} s ({cpu:.1f} s of CPU), {size:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the large run here")
    parser.add_argument("--report-only", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure_report(RunFolder(options.keep or Path(scratch) / "large"))
        if not options.report_only:
            measure_live(Path(scratch))
