"""The report's table of trials, within a size."""

from typing import Any

import msgspec

from gpusched._model.events import json_safe
from gpusched._model.text import printable, shorten
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views.lines import show_slot
from gpusched._views.report.plots import Results, standings
from gpusched._views.timeline import Timeline, trial_table

_MOST_COLUMNS, _LONGEST_CELL, _SHORT_CELL = 200, 300, 40
_DISPENSABLE = ("user_attrs_", "metrics_", "params_")  # in this order

Columns = dict[str, list[Any]]


def as_script(data: object) -> bytes:
    """Encodes JSON in which no text can end the <script> tag around it."""
    return msgspec.json.encode(data).replace(b"<", b"\\u003c")


def table_of(
    timeline: Timeline, results: Results, folder: RunFolder, room: int, left_out: list[str]
) -> dict[str, Any]:
    """The table's columns and rows, in at most `room` bytes. Its cuts are added to `left_out`."""
    whole = _columns(timeline, results, folder)
    columns = {name: [_cell(c, _LONGEST_CELL) for c in cells] for name, cells in whole.items()}
    sizes = {name: len(as_script(cells)) for name, cells in columns.items()}
    if sum(sizes.values()) > room:
        left_out.append(
            f"The table's texts are cut to {_SHORT_CELL} characters, and its numbers to 6 digits; "
            "`gpusched status --csv` has them whole."
        )
        columns = {name: list(map(_short_cell, cells)) for name, cells in columns.items()}
        sizes = {name: len(as_script(cells)) for name, cells in columns.items()}
    spare = [name for kind in _DISPENSABLE for name in reversed(columns) if name.startswith(kind)]
    size = sum(sizes.values())
    for name in spare:
        if len(columns) > _MOST_COLUMNS or size > room:
            size -= sizes[name]
            del columns[name]
    if len(columns) < len(whole):
        left_out.append(
            f"The table has {len(columns)} of the {len(whole)} columns of `gpusched status --csv`."
        )
    names = [_cell(name, _LONGEST_CELL) for name in columns]
    return {"columns": names, "rows": list(zip(*columns.values(), strict=True))}


def _columns(timeline: Timeline, results: Results, folder: RunFolder) -> Columns:
    """The CSV's columns that hold anything, and each trial's standing."""
    run, (names, rows) = timeline.run, trial_table(timeline, folder)
    trials = run.every_trial()
    marks = standings(results)
    named = {f"values_{n}": f"values_{name}" for n, name in enumerate(run.objective_names)}
    named["value"] = "_".join(["value", *run.objective_names[:1]])
    columns: Columns = {}
    for place, name in enumerate(names):
        cells = [row[place] for row in rows]
        if name.startswith("params_"):  # None as a choice is not a parameter that a trial lacks
            has = (name.removeprefix("params_") in trial.params for trial in trials)
            cells = ["None" if c is None and h else c for c, h in zip(cells, has, strict=True)]
        elif name == "state":
            cells = list(map(_state_word, trials))
        elif name == "device":
            cells = [_device(trial, run) for trial in trials]
        columns[named.get(name, name)] = cells
        if name == "state":
            columns["standing"] = [marks.get(trial.number) for trial in trials]
    return {name: cells for name, cells in columns.items() if set(cells) - {None, ""}}


def _state_word(trial: TrialSummary) -> str:
    """As the rest of the page calls it."""
    if trial.state == "FAIL":
        return "interrupted" if trial.cause == "interrupted" else "failed"
    return trial.state.lower()


def _device(trial: TrialSummary, run: RunSummary) -> str | None:
    """As the timeline names its lane."""
    if not trial.attempts:
        return None
    return run.where(trial.gpus) if trial.gpus else show_slot(trial.node, trial.attempts[-1].slot)


def _cell(value: object, limit: int) -> object:
    if isinstance(value, str):
        return printable(shorten(value, limit))
    if isinstance(value, int) and abs(value) > 2**53:  # JavaScript would round it
        return str(value)
    return json_safe(value)


def _short_cell(value: object) -> object:
    return float(f"{value:.6g}") if isinstance(value, float) else _cell(value, _SHORT_CELL)
