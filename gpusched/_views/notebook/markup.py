"""The notebook's displays as plain HTML, which any front end can show."""

import base64
import html
import math
import time
from collections.abc import Sequence

from gpusched._model.text import printable
from gpusched._views.feed import LiveSummary
from gpusched._views.notebook.failures import Failure
from gpusched._views.panel import Panel, Row

_MOST_ROWS, _MOST_PLOTS, _MOST_POINTS = 64, 4, 300
_STALE_SECONDS = 8
# Colours that can be read on a light and on a dark page; all else is inherited.
_BLUE, _RED, AMBER, GREY = "#2f8be0", "#e5484d", "#c98500", "#888"
_CELL = "text-align:left;padding:1px 14px 1px 0;vertical-align:top;border:0;white-space:nowrap"
# An update replaces the whole display, which would fold a traceback while it is being read.
_STAY_OPEN = (
    "const root = this.getRootNode(), box = this.parentNode;"
    "if (!root.gpuschedOpen) {"
    " root.gpuschedOpen = new Set();"
    " new MutationObserver(() => root.gpuschedOpen.forEach(id =>"
    " root.querySelectorAll('details.' + id).forEach(one => one.open = true)"
    " )).observe(root, {childList: true, subtree: true}) }"
    "root.gpuschedOpen[box.open ? 'delete' : 'add'](box.className)"
)

Line = tuple[str, str]  # a text and its colour
Bundle = dict[str, str]  # by MIME type


def progress_bundle(summary: LiveSummary, panel: Panel, headline: str | None) -> Bundle:
    """Renders the part that changes every second. `headline` is given once the run has ended."""
    now = time.strftime("%H:%M:%S")
    condition = panel.condition and f"{panel.condition.capitalize()}: "
    state = headline or f"{condition}{panel.tally} (as of {now})"
    parts = [
        _progress(panel),
        f"<div>{html.escape(state)} {'' if headline else _stale_sign(now)}</div>",
        "" if headline else _table(panel.rows),
        *(_plot(summary, index) for index in range(min(len(panel.best), _MOST_PLOTS))),
    ]
    return _bundle(parts, [f"gpusched: {panel.count}, {panel.times}", state])


def messages_bundle(failures: Sequence[Failure], messages: Sequence[Line]) -> Bundle:
    """Renders a part that changes only when there is news."""
    parts = [*map(_failure, failures), *(_line(*message) for message in messages)]
    plain = [text for one in failures for text in (one.headline, *one.details)]
    return _bundle(parts, [*plain, *(text for text, _ in messages)])


def _bundle(parts: Sequence[str], plain: Sequence[str]) -> Bundle:
    return {
        "text/html": '<div class="gpusched tex2jax_ignore mathjax_ignore" style="line-height:1.5">'
        + "".join(parts)
        + "</div>",
        "text/plain": "\n".join(map(printable, plain)),
    }


def _failure(failure: Failure) -> str:
    shown = [_line(failure.headline, _RED)]
    shown += [_line(f"  {text}", "inherit") for text in failure.details]
    if failure.traceback:
        shown.append(
            f'<details class="{failure.id}" style="margin-left:1.2em">'
            '<summary style="cursor:pointer;display:list-item" '
            f'onclick="{html.escape(_STAY_OPEN)}">'
            f"{failure.caption}</summary>{_line(failure.traceback, 'inherit')}</details>"
        )
    return "".join(shown)


def _stale_sign(now: str) -> str:
    """A warning that appears when its frame is old, as it is on a reloaded page.

    It is an animated image, since such a page runs no script.
    """
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="470" height="16">'
        f'<text y="13" font-family="sans-serif" font-size="13" fill="{AMBER}" '
        f'visibility="hidden">Not updated since {now}. Evaluate the handle to see it live.'
        f'<set attributeName="visibility" to="visible" begin="{_STALE_SECONDS}s"/></text></svg>'
    )
    return _image(svg, "")


def _image(svg: str, description: str) -> str:
    """Wraps an SVG in an <img>, since front ends strip inline SVG from saved notebooks."""
    source = base64.b64encode(svg.encode()).decode()
    return (
        f'<img alt="{description}" src="data:image/svg+xml;base64,{source}" '
        'style="display:inline;vertical-align:middle;margin:0">'
    )


def _text(text: str, colour: str = "inherit") -> str:
    """Puts text in <code>, where no front end looks for mathematics or links."""
    style = f"color:{colour};background:none;padding:0;white-space:pre-wrap;overflow-wrap:anywhere"
    return f'<code style="{style}">{html.escape(printable(text))}</code>'


def _line(text: str, colour: str) -> str:
    return f"<div>{_text(text, colour)}</div>"


def _progress(panel: Panel) -> str:
    bar = "" if panel.share is None else f'<progress value="{panel.share:.3f}" max="1"></progress> '
    return f"<div>{bar}<b>{panel.count}</b>, {panel.times}</div>"


def _table(rows: Sequence[Row]) -> str:
    body = []
    for row in rows[:_MOST_ROWS]:
        work = [
            _text(f"#{t.number}  {f'step {t.step}: {t.value}  ' if t.step else ''}{t.age}")
            for t in row.trials
        ]
        if row.why_idle:
            work.append(_text(row.why_idle if row.trials else f"idle: {row.why_idle}", AMBER))
        cells = [f"<b>{row.label}</b>", *filter(None, [row.memory, row.utilization])]
        cells.append("<br>".join(work))
        shown = "".join(f'<td style="{_CELL}">{cell}</td>' for cell in cells)
        body.append(f'<tr style="background:none">{shown}</tr>')
    more = _line(f"and {len(rows) - _MOST_ROWS} more", GREY) if len(rows) > _MOST_ROWS else ""
    return f'<table style="margin:6px 0;table-layout:auto">{"".join(body)}</table>{more}'


def _plot(summary: LiveSummary, index: int) -> str:
    """Plots the best value so far against the number of finished trials."""
    points = [
        (summary.improved_at[trial.number], trial.values[index])
        for trial in summary.improvements[index]
        if trial.values and math.isfinite(trial.values[index])
    ]
    if not points:
        return ""
    points = [*points[: -1 : len(points) // _MOST_POINTS + 1], points[-1]]
    first, last = points[0][1], points[-1][1]
    low, high = min(first, last), max(first, last)
    left, top, width, height = 76, 22, 390, 90

    def y(value: float) -> float:
        return top + height * ((high / 2 - value / 2) / (high / 2 - low / 2 or 1) or 0)

    steps = "".join(
        f"{'H' if n else 'M'}{left + width * place / summary.finished:.1f}"
        f"{'V' if n else ' '}{y(value):.1f}"
        for n, (place, value) in enumerate(points)
    )
    title = "This run's best value" if summary.run.best_elsewhere() else "Best value"
    if len(summary.improvements) > 1:
        title += f" of {html.escape(printable(summary.run.objective_name(index)))}"
    labels = "".join(
        f'<text x="{left - 6}" y="{y(value) + 4:.1f}" text-anchor="end">{value:.4g}</text>'
        for value in {low, high}
    )
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="480" height="136" fill="{GREY}" '
        f'font-family="sans-serif" font-size="12"><text x="{left}" y="12">{title}</text>{labels}'
        f'<text x="{left + width}" y="132" text-anchor="end">{summary.finished} trials</text>'
        f'<path d="M{left} {top - 4}V{top + height + 5}h{width}" fill="none" stroke="{GREY}"/>'
        f'<path d="{steps}H{left + width}" fill="none" stroke="{_BLUE}" stroke-width="2" '
        'stroke-linecap="round"/></svg>'
    )
    return f"<div>{_image(svg, f'{title}: {last:.6g}')}</div>"
