"""Puts the report together. Users' text enters the page only escaped, or as JSON data."""

import base64
import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import resources
from pathlib import Path

from msgspec.structs import replace

from gpusched._model.errors import SetupError
from gpusched._record.error_log import details_by_attempt, site_of
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._views import lines
from gpusched._views.confirmation import confirmation_of
from gpusched._views.report import sections
from gpusched._views.report.details import details_of
from gpusched._views.report.figures import figures
from gpusched._views.report.plots import Results
from gpusched._views.report.sections import dashboard_command, text
from gpusched._views.report.table import as_script, table_of
from gpusched._views.status import RunState, run_state
from gpusched._views.timeline import Timeline, timeline_of

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:"
_TITLE_END = ": gpusched report</title>"
_SCRIPTS = "report.js", "filter.js", "table.js", "trial.js"
_MOST_BYTES = 24_000_000
_TABLE_SHARE = 0.5  # of the room that the plots leave; the trials' details get the rest


def write_report(
    folder: RunFolder,
    output: str | None,
    state_of: Callable[[RunSummary, bool], RunState] = run_state,
) -> list[str]:
    """Writes the report, and returns the lines to print."""
    plotly = _plotly_script()
    live = folder.is_live()
    timeline = _timeline(folder, live)
    state = state_of(timeline.run, live)
    path = folder.path if output is None else Path(output).expanduser().absolute()
    if path.is_dir():
        path /= "report.html"
        if path.is_file() and _TITLE_END.encode() not in path.read_bytes():
            raise SetupError(
                f"{path} is not a report of gpusched, so it is left as it is. "
                "Choose another file with --output."
            )
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        raise SetupError(f"{path} exists and is no HTML file, so it is left as it is.")
    try:
        path.write_text(_page(timeline, folder, state, plotly), encoding="utf-8")
    except OSError as error:
        raise SetupError(
            f"{path} cannot be written: {error.strerror}. Choose another file with --output."
        ) from None
    command = dashboard_command(timeline.run, folder)
    return [
        f"Report: {lines.show_path(path)}",
        *([f"For deeper analysis: {command}"] if command else []),
        *lines.further_studies(folder),
    ]


def _plotly_script() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise SetupError("The report needs a package: pip install plotly") from None
    return str(get_plotlyjs())


def _timeline(folder: RunFolder, live: bool) -> Timeline:
    """Reads the run, and marks the trials that a killed run has left open as interrupted."""
    timeline = timeline_of(folder, live, now=time.time() if live else None)
    run = timeline.run
    working = {"", *(start.node for start in run.current_starts())} if live else set()
    for trial in run.trials.values():
        if not trial.finished and trial.node not in working:
            trial.state, trial.cause = "FAIL", "interrupted"  # as a resume will record it
        elif trial.cause and trial.outcome and not trial.site:  # older logs lack it
            with suppress(OSError):
                *_, last = "", *details_by_attempt(folder.error(trial.number)).values()
                trial.outcome = replace(trial.outcome, site=site_of(last))
    run.added |= {t.number: t for t in run.best_elsewhere() if t.number not in run.trials}
    return timeline


def _page(
    timeline: Timeline,
    folder: RunFolder,
    state: RunState,
    plotly: str,
) -> str:
    run, files = timeline.run, resources.files(__package__)
    confirmed = confirmation_of(folder)
    results = Results(timeline, confirmed.first.trial if confirmed and confirmed.first else None)
    own = "".join(files.joinpath(name).read_text(encoding="utf-8") for name in _SCRIPTS)
    scripts = [plotly, own]
    allowed = " ".join(
        f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
        for script in scripts
    )
    name = run.header.name if run.header else folder.path.name
    left_out: list[str] = []
    top = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}; script-src {allowed}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{text(name)}{_TITLE_END}
<style>{files.joinpath("report.css").read_text(encoding="utf-8")}</style></head><body>
<h1>{text(name)}</h1>
{"".join(sections.overview(timeline, results, folder, state, confirmed))}
<p class="note">A click on a trial opens it, in any plot and in the <a href="#trials">table</a>.</p>
{sections.ranking(confirmed, run) if confirmed else ""}
{sections.front(results, left_out)}
<noscript>The plots and the table need JavaScript.</noscript>
<div id="figures"></div>
<section id="failures"><h2>Failures</h2>
{"".join(sections.failures(run, folder)) or "<p>None.</p>"}</section>
<section id="trials"><h2>Trials</h2>
<p><input id="filter" type="search" placeholder="Filter: #12, failed, lr&lt;0.01"
aria-label="Filter the trials">
<button id="previous">Previous</button> <button id="next">Next</button>
<span id="range" role="status"></span></p>
<div class="scroll"><table><thead><tr></tr></thead><tbody></tbody></table></div></section>
<dialog id="trial" aria-label="A trial" data-folder="{text(lines.quoted_path(folder))}"></dialog>
"""
    code = "".join(f"<script>{script}</script>" for script in scripts)
    data = _data(timeline, results, folder, _MOST_BYTES - len((top + code).encode()), left_out)
    items = "".join(f"<li>{text(item)}</li>" for item in left_out)
    omissions = items and f'<section id="left-out"><h2>Left out</h2><ul>{items}</ul></section>'
    return f"""{top}{omissions}
<script id="data" type="application/json">{data}</script>{code}
</body></html>
"""


def _data(
    timeline: Timeline, results: Results, folder: RunFolder, room: int, left_out: list[str]
) -> str:
    plots = as_script(figures(timeline, results, left_out))
    room -= len(plots)
    table = as_script(table_of(timeline, results, folder, int(room * _TABLE_SHARE), left_out))
    details = details_of(timeline, results, folder, max(1, room - len(table)), left_out)
    return (b'%s,"figures":%s,"details":%s}' % (table.removesuffix(b"}"), plots, details)).decode()
