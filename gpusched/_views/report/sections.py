"""The parts of the report that are plain HTML. Users' text enters only through `text`."""

import html
import os
import shlex
import textwrap
import time
from collections.abc import Iterable, Iterator
from typing import Any

from gpusched._model.text import HIDDEN_PASSWORD, printable, shorten
from gpusched._model.units import counted, show_duration
from gpusched._record.error_log import end_of
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views import lines
from gpusched._views.confirmation import Confirmation
from gpusched._views.edges import edge_notes
from gpusched._views.report.plots import Results
from gpusched._views.status import RunState
from gpusched._views.timeline import Timeline

_MOST_GROUPS, _MOST_NUMBERS, _MOST_OF_FRONT, _MOST_EDGES = 100, 50, 200, 12
_LONGEST_LOG, _ALL_LOGS, _LONGEST_PARAMETERS = 40_000, 400_000, 2000


def text(value: object) -> str:
    return html.escape(printable(str(value)))


def link(number: int, words: str = "") -> str:
    """Makes a link that opens a trial."""
    return f'<a href="#trial-{number}">{words or number}</a>'


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Makes a table of headings that are plain text, and cells that are HTML."""
    names = "".join(f"<th>{text(name)}</th>" for name in head)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{names}</tr></thead>{body}</table></div>'


def overview(
    timeline: Timeline,
    results: Results,
    folder: RunFolder,
    state: RunState,
    confirmed: Confirmation | None,
) -> Iterator[str]:
    run = timeline.run
    best = run.best if results.trials else None
    own = run.own_best if best and run.own_best is not best else None
    winner = confirmed.first if confirmed and not run.is_confirmation else None
    until = ", to its last event" * (state.name == "killed")
    facts = {
        "State": text(lines.state_name(run, state.name)),
        "Trials": text(lines.tally(run)),
        f"Running time{until}": show_duration(timeline.clock),
        "GPUs in use": _share((c.busy_gpu_seconds, c.gpu_seconds) for c in run.calls),
        "CPU slots in use": _share((c.busy_cpu_seconds, c.cpu_seconds) for c in run.calls),
        "Confirmed best": winner and f"trial {winner.trial} {link(winner.trial, 'open')}",
        "Best in the search" if winner else "Best": best and _result(best),
        "This run's best": own and _result(own),
        "Pareto front": results.front
        and f'<a href="#front">{counted(len(results.front), "trial")}</a>',
    }
    yield '<dl id="facts">'
    yield from (f"<div><dt>{k}</dt><dd>{v}</dd></div>" for k, v in facts.items() if v)
    yield "</dl>"
    if confirmed and not run.is_confirmation:
        yield f'<p>{text(confirmed.headline)} <a href="#ranking">See the ranking.</a></p>'
    if (chosen := winner or best) and chosen.params:
        whose = "Confirmed best" if winner else "Best"
        yield f"<p>{whose} parameters: <code>{_parameters(chosen.params)}</code></p>"
    if results.trials and not any(trial.feasible for trial in results.trials):
        yield '<p class="edge">No complete trial meets the constraints.</p>'
    objectives = range(len(run.directions))
    notes = [note for n in objectives for note in edge_notes(run, n, results.winner).values()]
    yield from (f'<p class="edge">{text(note)}</p>' for note in notes[:_MOST_EDGES])
    if run.calls:
        start, ended = run.calls[-1].started, run.calls[-1].ended
        models = ", ".join(sorted({gpu.name or "unknown model" for gpu in run.gpus.values()}))
        when = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(run.last_time))
        about = f"Study {lines.study_label(run)} on {start.host} ({models or 'CPU'}), as of {when}."
        yield f'<p class="note">{text(about)} {text(ended.message if ended else "")}</p>'
    for block in (lines.warnings(run), lines.launches(run) + lines.files(run)):
        if block:
            yield "<pre>" + text(textwrap.dedent("\n".join(block))) + "</pre>"
    for line in state.node_lines:
        yield f'<p class="note">{text(line)}</p>'
    if command := dashboard_command(run, folder):
        yield f'<p class="note">For deeper analysis: <code>{text(command)}</code></p>'


def _share(busy_and_held: Iterable[tuple[float, float]]) -> str:
    busy, held = map(sum, zip((0, 0), *busy_and_held, strict=True))
    return f"{busy / held:.0%} of the time" if held else ""


def _result(trial: TrialSummary) -> str:
    return f"{lines.show_values(trial.values)} (trial {trial.number}) {link(trial.number, 'open')}"


def _parameters(params: dict[str, Any]) -> str:
    return text(shorten(lines.show_params(params), _LONGEST_PARAMETERS))


def ranking(ranked: Confirmation, run: RunSummary) -> str:
    head, *rows = ranked.table()
    known = set() if run.is_confirmation else {str(t.number) for t in run.every_trial()}
    cells = (
        [link(int(first)) if first in known else text(first), *map(text, rest)]
        for first, *rest in rows
    )
    notes = "".join(f'<p class="note">{text(note)}</p>' for note in ranked.notes())
    return (
        f'<section id="ranking"><h2>{text(ranked.heading)}</h2>{table(head, cells)}'
        f"<p><b>{text(ranked.verdict.text)}</b></p>{notes}</section>"
    )


def front(results: Results, left_out: list[str]) -> str:
    run, shown = results.run, lines.evenly(results.front, _MOST_OF_FRONT)
    if not shown:
        return ""
    if len(shown) < len(results.front):
        left_out.append(
            f"The list of the front has {len(shown)} of its {len(results.front):,} trials. "
            'For all, filter the table by "front".'
        )
    names = [f"{run.objective_name(n)}, to {to}" for n, to in enumerate(run.directions)]
    rows = (
        [link(t.number), *map(lines.show_value, t.values or ()), _parameters(t.params)]
        for t in shown
    )
    return (
        '<section id="front"><h2>Trials of the front</h2><p class="note">No other trial is as '
        "good in every objective and better in one.</p>"
        f"{table(['trial', *names, 'parameters'], rows)}</section>"
    )


def failures(run: RunSummary, folder: RunFolder) -> Iterator[str]:
    groups = run.failure_groups()
    shown, rest = groups[:_MOST_GROUPS], groups[_MOST_GROUPS:]
    for index, group in enumerate(shown):
        first = group[0]
        where = lines.site_line(run, first) if len({t.site for t in group}) == 1 else ""
        numbers = ", ".join(link(trial.number) for trial in group[:_MOST_NUMBERS])
        more = f" and {len(group) - _MOST_NUMBERS} more" if len(group) > _MOST_NUMBERS else ""
        others = "".join(f"<br>{text(other)}" for other in lines.other_messages(group))
        log = _error_log(first, folder, min(_LONGEST_LOG, _ALL_LOGS // len(shown)))
        yield (
            f"<details{' open' * (index == 0)}><summary><b>{counted(len(group), 'trial')}</b> "
            f"[{text(first.cause)}] {text(first.message)}"
            f"{where and f'<br><code>{text(where)}</code>'}{others}</summary>"
            f'<p class="note">Numbers: {numbers}{more}. The error log of trial {first.number}:</p>'
            f"<pre>{text(log)}</pre></details>"
        )
    if rest:
        yield f"<p>{sum(map(len, rest))} more failed in other ways; the table has them all.</p>"


def _error_log(trial: TrialSummary, folder: RunFolder, most: int) -> str:
    try:
        return shorten(end_of(folder.error(trial.number), 10 * _LONGEST_LOG)[0], most)
    except OSError as error:
        return f"It cannot be read: {error.strerror}."


def dashboard_command(run: RunSummary, folder: RunFolder) -> str | None:
    """The command that opens the study in optuna-dashboard, if its storage has an address."""
    storage = run.calls[-1].started.storage if run.calls else None
    cwd = run.invocation.cwd if run.invocation else ""
    if storage is None:
        storage = str(folder.journal)
    elif storage.startswith("sqlite:///"):
        storage = "sqlite:///" + os.path.join(cwd, storage.removeprefix("sqlite:///"))
    elif "://" not in storage:
        storage = os.path.join(cwd, storage)
        if not os.path.isfile(storage):
            return None
    hint = f"  # with the password for {HIDDEN_PASSWORD}" if HIDDEN_PASSWORD in storage else ""
    return f"optuna-dashboard {shlex.quote(storage)}{hint}"
