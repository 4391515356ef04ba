"""In a trial's process: what the command gives to wandb becomes its metrics and its result."""

import json
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from operator import itemgetter

from gpusched._metrics.progress import EVERY_VALUE_UP_TO, Progress, Unreadable
from gpusched._metrics.reading import Metric
from gpusched._worker.client import remark
from gpusched._worker.logged import BEGINS, WANDB, Value

_THINNING = 100  # beyond EVERY_VALUE_UP_TO values of a name, one in so many is recorded
_MOST_NAMES = 10_000
_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "first": itemgetter(0),
    "last": itemgetter(-1),
}

Values = dict[str, float | None]  # None for what is not one number


class WandbListener:
    """Reads the lines that `site/sitecustomize.py` writes to the report pipe."""

    def __init__(self, progress: Progress, metrics: Sequence[Metric], offline: bool) -> None:
        """`offline`: by gpusched's choice, not the user's."""
        self._progress, self._metrics, self._offline = progress, metrics, offline
        self._counts = Counter[str]()
        self._doubts: dict[str, str] = {}  # why a metric's latest value cannot count
        self._error = ""  # of gpusched's patches, since the latest summary
        self._ranks: dict[str, int] = {}  # the lowest that has given each metric
        self._runs, self._run_of = Counter[int](), dict[str, int]()
        self._defined: dict[str, list[str]] = {}  # a disabled run's summaries, by pattern
        self._history: dict[str, list[float]] = {}
        progress.listeners[b"wandb"] = self._on_line

    def _on_line(self, line: bytes) -> None:
        kind, rank, step, values = json.loads(line)
        if kind == "init":
            self._runs[rank] += 1
            if rank == 0:
                self._progress.stream.put(Value(WANDB, BEGINS, None, 0.0))
            if self._offline:
                text = "wandb runs offline. WANDB_MODE=online sends the trials to your account."
                remark(text, warning=False)
        elif kind == "log":
            self._on_log(rank, step, values)
        elif kind == "summary":
            self._on_summary(rank, values)
        elif kind == "define":
            pattern, *kinds = values
            self._defined[pattern] = kinds
        elif kind == "agent":
            text = "The script's wandb.agent runs its function once a trial, with this sweep's"
            remark(f"{text} parameters. Its own sweep is not created.", warning=False)
        elif kind == "error":
            self._error = f"values given to wandb may be missing: {', '.join(values)}"
            remark(f"In a trial, {self._error}")

    def _on_log(self, rank: int, step: int, values: Values) -> None:
        for metric in self._metrics:
            if metric.name in values:
                self._take(metric.name, values[metric.name], rank)
        numbers = {name: value for name, value in values.items() if value is not None}
        for name in numbers if self._defined else ():
            if any(name in (m.name, m.name.rpartition(".")[0]) for m in self._metrics):
                self._history.setdefault(name, []).append(numbers[name])
        if rank == 0 and (due := {n: v for n, v in numbers.items() if self._is_due(n)}):
            self._progress.log(step, due)
        for name, value in numbers.items() if rank == 0 else ():
            self._progress.stream.put(Value(WANDB, name, step, value))

    def _is_due(self, name: str) -> bool:
        """By count and not by time, so that all trials keep the same values."""
        if name not in self._counts and len(self._counts) >= _MOST_NAMES:
            return False
        self._counts[name] += 1
        return self._counts[name] <= EVERY_VALUE_UP_TO or self._counts[name] % _THINNING == 0

    def _on_summary(self, rank: int, values: Values) -> None:
        self._error = ""
        for name, history in self._history.items():
            kinds = next((k for p, k in self._defined.items() if fnmatchcase(name, p)), [])
            known = [kind for kind in kinds if kind in _STATISTICS]
            if known and values.get(name) == history[-1]:  # or the script has set it
                del values[name]
                values |= {f"{name}.{kind}": _STATISTICS[kind](history) for kind in known}
        for name in list(values)[: _MOST_NAMES - len(self._counts)]:
            self._counts[name] += 0
        for metric in self._metrics:
            own = (metric.name, *(f"{metric.name}.{kind}" for kind in _STATISTICS))
            found = [name for name in own if name in values]
            if metric.name in values or len(found) == 1:
                self._take(metric.name, values[found[0]], rank)
            elif found:
                self._doubts[metric.name] = (
                    f"{metric.name} is ambiguous: wandb's summary has {' and '.join(found)}; "
                    "choose one of those as the metric"
                )

    def _take(self, name: str, value: float | None, rank: int) -> None:
        if rank > self._ranks.setdefault(name, rank):
            return
        self._ranks[name] = rank
        if self._run_of.setdefault(name, self._runs[rank]) < self._runs[rank]:
            remark(
                f"One trial gave {name} in several wandb runs, and the last counts. For their "
                "mean, log it under a name of its own, and make that the metric."
            )
        if value is None:
            self._doubts[name] = f"the last {name} given to wandb is not one number"
        else:
            self._doubts.pop(name, None)
            self._progress.settled[name] = value

    def names_seen(self) -> list[str]:
        return list(self._counts)

    def was_used(self) -> bool:
        """Whether the command began a wandb run, as far as can be known."""
        lines = self._progress.last_lines(100)
        return bool(self._runs) or any(line.startswith("wandb: ") for line in lines)

    def conclude(self) -> None:
        """Raises Unreadable rather than let an earlier value pass for the last."""
        if not self._runs and self._metrics and self.was_used():
            remark(
                "wandb.log could not be followed, so only printed values count, and wandb rounds "
                "those that it prints. The command must keep what is in PYTHONPATH, as in "
                "PYTHONPATH=src:$PYTHONPATH, and start Python without -I, -E or -S."
            )
        for doubt in self._doubts.values():
            raise Unreadable(doubt)
        if self._error and self._ranks:
            raise Unreadable(self._error)
