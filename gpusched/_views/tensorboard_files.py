"""Each trial's curves and parameters as TensorBoard reads them.

Built from TensorBoard's protocol buffers, since its own helpers import TensorFlow.
"""

import importlib.util
import io
import json
import math
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from gpusched._model import events as ev
from gpusched._model.errors import SetupError
from gpusched._record.folder import RunFolder
from gpusched._views.feed import LiveSummary, View, is_discard

_FILE = "events.out.tfevents.0.gpusched"
_FLUSH_SECONDS = 5.0
_LARGEST_FLOAT32 = 3.4028234e38
_CURVE, _RESULT = "objective", "result"

Pending = ev.Reported | ev.Logged | ev.TrialFinished


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise SetupError("--tensorboard (tensorboard=) needs a package: pip install tensorboard")


def log_dir(folder: RunFolder) -> Path:
    return folder.path / "tensorboard"


class TensorBoardFiles(View):
    wants_curves = True

    def __init__(self, folder: RunFolder) -> None:
        self._root = log_dir(folder)
        self._pending: dict[int, list[Pending]] = defaultdict(list)
        self._next_flush = 0.0

    def take(self, event: ev.Event, summary: LiveSummary) -> None:
        if isinstance(event, Pending) and event.number in summary.run.trials:
            self._pending[event.number].append(event)
            if isinstance(event, ev.TrialFinished):
                self._flush(event.number, summary)
        elif is_discard(event):
            self._pending.pop(event.number, None)
            self._path(event.number).unlink(missing_ok=True)

    def _path(self, number: int) -> Path:
        return self._root / f"trial-{number}" / _FILE

    def refresh(self, summary: LiveSummary) -> None:
        if time.monotonic() >= self._next_flush:
            self._next_flush = time.monotonic() + _FLUSH_SECONDS
            self.close(summary)

    def close(self, summary: LiveSummary) -> None:
        for number in list(self._pending):
            self._flush(number, summary)

    def _flush(self, number: int, summary: LiveSummary) -> None:
        events = self._pending.pop(number)  # first, so that a fault cannot make them pile up
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        path = self._path(number)
        records = io.BytesIO()
        write = RecordWriter(records).write
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(Event(wall_time=events[0].time, file_version="brain.Event:2").SerializeToString())
        for event in events:
            record = Event(wall_time=event.time)
            if isinstance(event, ev.TrialFinished):
                _add_session(record, event, summary)
            elif abs(event.step) < 2**63:
                record.step = event.step
                _add_scalars(record, _curves(event))
            write(record.SerializeToString())
        with path.open("ab") as file:
            file.write(records.getvalue())


def _curves(event: ev.Reported | ev.Logged) -> dict[str, float]:
    if isinstance(event, ev.Reported):
        return {_CURVE: event.value}
    return {f"metrics/{name}": value for name, value in event.metrics.items()}


def _add_scalars(record: Any, scalars: dict[str, float]) -> None:
    for tag, value in scalars.items():
        fitting = math.copysign(math.inf, value) if abs(value) > _LARGEST_FLOAT32 else value
        record.summary.value.add(tag=tag, simple_value=fitting)


def _add_session(record: Any, end: ev.TrialFinished, summary: LiveSummary) -> None:
    """Adds a finished trial's parameters and result, for TensorBoard's HParams page."""
    from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

    trial = summary.run.trials[end.number]
    start, finish = plugin_data_pb2.HParamsPluginData(), plugin_data_pb2.HParamsPluginData()
    start.session_start_info.group_name = f"trial-{end.number}"
    start.session_start_info.start_time_secs = trial.attempts[0].started if trial.attempts else 0
    for name, value in trial.params.items():
        hparam = start.session_start_info.hparams[name]
        if isinstance(value, bool):
            hparam.bool_value = value
        elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
            hparam.number_value = value
        else:
            hparam.string_value = value if isinstance(value, str) else json.dumps(value)
    failed = end.state == "FAIL"
    finish.session_end_info.status = api_pb2.STATUS_FAILURE if failed else api_pb2.STATUS_SUCCESS
    finish.session_end_info.end_time_secs = end.time
    for tag, data in [
        (metadata.SESSION_START_INFO_TAG, start),
        (metadata.SESSION_END_INFO_TAG, finish),
    ]:
        described = metadata.create_summary_metadata(data)
        record.summary.value.add(tag=tag, metadata=described, tensor=metadata.NULL_TENSOR)
    values = end.values or () if end.state == "COMPLETE" else ()
    names = [_RESULT] if len(values) == 1 else [f"{_RESULT}/{n}" for n in range(len(values))]
    _add_scalars(record, dict(zip(names, values, strict=True)))


def export(folder: RunFolder) -> Path:
    """Write the files of the whole run afresh."""
    require_tensorboard()
    summary, files = LiveSummary(folder.empty_summary()), TensorBoardFiles(folder)
    try:
        for stale in log_dir(folder).glob(f"trial-*/{_FILE}"):
            stale.unlink()
        for event in folder.read_events():
            summary.apply(event)
            files.take(event, summary)
        files.close(summary)
    except OSError as error:
        raise SetupError(f"{log_dir(folder)} cannot be written: {error.strerror}.") from None
    return log_dir(folder)
