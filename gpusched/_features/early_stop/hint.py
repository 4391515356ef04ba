"""Adds to the closing summary of a run without `--early-stop`, if its trials had curves."""

from contextlib import suppress

from gpusched._engine.mailbox import SerialThread
from gpusched._engine.protocols import Hook
from gpusched._model.events import Notice
from gpusched._record.eventlog import EventReader
from gpusched._record.recorder import Recorder

# A longer event log is not read, so that the estimate takes no noticeable part of the run.
_BYTES_AT_LEAST, _BYTES_PER_SECOND = 2**20, 2**14


class SavingsHint(Hook):
    def __init__(self, recorder: Recorder, disk_thread: SerialThread) -> None:
        self._recorder, self._disk_thread = recorder, disk_thread

    async def after_run(self) -> None:
        run = self._recorder.summary
        has_curve = (best := run.own_best) and (best.step is not None or best.metrics)
        is_pruning = any(trial.state == "PRUNED" for trial in run.trials.values())
        has_problems_for_steps = run.calls and run.calls[-1].started.pruner == "WilcoxonPruner"
        if has_curve and run.kind == "search" and not (is_pruning or has_problems_for_steps):
            await self._disk_thread.call(self._write)

    def _write(self) -> None:
        from gpusched._features.early_stop.savings import savings_line

        recorder = self._recorder
        with suppress(OSError):  # The run itself tells of a log that it cannot use.
            room = _BYTES_AT_LEAST + _BYTES_PER_SECOND * recorder.summary.calls[-1].elapsed
            if recorder.log_path.stat().st_size > room:
                return
            if line := savings_line(recorder.summary, EventReader(recorder.log_path).read()):
                recorder.write(Notice(line, printed=True, closing=True))
