"""`gpusched compare`."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence

from rich.cells import chop_cells

from gpusched._features.results.listing import Run, program_of
from gpusched._model import features
from gpusched._model.events import Range
from gpusched._model.settings import RUN_OPTIONS, STUDY_OPTIONS
from gpusched._model.units import show_duration
from gpusched._record.summary import RunSummary
from gpusched._views import lines
from gpusched._views.columns import clipped, table

Facts = Mapping[str, str]

_MOST_ROWS = 30  # of one part
_LONGEST_TEXT = 600
_WIDEST_LABEL = 28
_LEAST_WIDTH = 12


def comparison(runs: Sequence[Run], width: int) -> list[str]:
    summaries = [run.summary for run in runs]
    rows = _rows([_results(run) for run in runs], lambda cells: True)
    if best := _rows([_best_params(run) for run in summaries], lambda cells: True):
        rows += [["Best parameters"], *_indented(best)]
    parts = {
        "Command": list(map(_command, summaries)),
        "Code": list(map(_code, summaries)),
        "Space": list(map(_space, summaries)),
    }
    for heading, facts in parts.items():
        if not any(facts):
            rows.append([f"{heading}: not recorded"])
        elif differing := _rows(facts, lambda cells: len(set(cells)) > 1):
            rows += [[f"{heading}, where it differs"], *_indented(differing)]
        else:
            rows.append([f"{heading}: the same"])
    return _laid_out(rows, width)


def _rows(facts: Sequence[Facts], is_wanted: Callable[[list[str]], bool]) -> list[list[str]]:
    labels = dict.fromkeys(label for each in facts for label in each)
    rows = ([label, *(each.get(label, "-") for each in facts)] for label in labels)
    return [row for row in rows if is_wanted(row[1:])]


def _indented(rows: list[list[str]]) -> list[list[str]]:
    shown = [[f"  {label}", *cells] for label, *cells in rows[:_MOST_ROWS]]
    return shown + [[f"  and {len(rows) - _MOST_ROWS} more"]] * (len(rows) > _MOST_ROWS)


def _laid_out(rows: list[list[str]], width: int) -> list[str]:
    """Makes the table. A long cell is wrapped, since the difference may lie at its end."""
    count = len(rows[0]) - 1
    label = min(_WIDEST_LABEL, max(len(row[0]) for row in rows if len(row) > 1))
    widths = [label, *[max(_LEAST_WIDTH, (width - label) // count - 2)] * count]
    cells: list[list[str]] = []
    headings: dict[int, str] = {}
    for row in rows:
        if len(row) == 1:
            headings[len(cells)] = row[0]
        parts = [
            chop_cells(clipped(text, _LONGEST_TEXT), room) or [""]
            for text, room in zip(row if len(row) > 1 else [""] * len(widths), widths, strict=True)
        ]
        for line in range(max(map(len, parts))):
            cells.append([part[line] if line < len(part) else "" for part in parts])
    return [headings.get(index, line) for index, line in enumerate(table(cells))]


def _results(run: Run) -> Facts:
    summary, live = run.summary, run.state == "running"
    best = summary.best if run.best_value is not None else None
    return {
        "Run": run.folder.path.name,
        "Started": run.show_start(),
        "State": lines.state_name(summary, run.overall_state),
        "Running time": show_duration(lines.elapsed(summary, live)),
        "Trials": lines.tally(summary, live),
        "Goal": "-" if summary.is_queue else " and ".join(summary.directions),
        "Best": run.show_best() + (f" (trial {best.number})" if best else ""),
    }


def _best_params(run: RunSummary) -> Facts:
    params = run.best.params if run.best and not run.is_queue else {}
    return {name: lines.show_value(value) for name, value in params.items()}


def _command(run: RunSummary) -> Facts:
    facts: dict[str, str] = {}
    if typed := run.invocation:
        words = (run.name_of(word) if os.path.isabs(word) else word for word in program_of(typed))
        facts |= {"program": " ".join(words), "working folder": typed.cwd}
        own = features.call_first("cli", "command_facts", typed)
        facts |= own or {"arguments": shlex.join(typed.args) or "-"}
        options = RUN_OPTIONS | STUDY_OPTIONS
        for name, value in typed.flags.items():
            flag = options[name].flag if name in options else "--" + name.replace("_", "-")
            facts[flag] = "yes" if value is True else str(value)
        facts |= {f"job {number}": command for number, command in run.added_jobs.items()}
    if len(run.launches) > 1 and run.launches[-1].command:
        facts["latest command"] = shlex.join(run.launches[-1].command)
    if run.calls:
        start = run.calls[-1].started
        facts |= {"sampler": start.sampler or "-", "pruner": start.pruner or "-"}
        facts["devices"] = lines.show_devices(start)
    return facts


def _code(run: RunSummary) -> Facts:
    commits = [f"{x.commit[:12]}{', dirty' * bool(x.dirty)}" for x in run.launches if x.commit]
    facts = {"git commit": " then ".join(dict.fromkeys(commits))} if commits else {}
    return facts | {os.path.normpath(run.name_of(p)): lines.versions(run, p) for p in run.sources}


def _space(run: RunSummary) -> Facts:
    return {} if run.is_queue else {name: _range(span) for name, span in run.space.items()}


def _range(span: Range) -> str:
    if span.choices:
        return f"one of {', '.join(map(repr, span.choices))}"
    step = f", step {span.step}" * (span.step is not None and repr(span.step) != "1")
    return f"{span.low} to {span.high}{', log' * span.log}{step}"
