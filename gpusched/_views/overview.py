"""`gpusched status` on one screen."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gpusched._model.text import shorten
from gpusched._model.units import counted, show_duration
from gpusched._record.folder import RunFolder
from gpusched._record.ranking import best_first
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views import lines
from gpusched._views.closing import best_lines
from gpusched._views.columns import Screen, clipped, table
from gpusched._views.confirmation import confirmation_of
from gpusched._views.feed import Progress

_TOP = 10
_MOST_ITEMS = 200  # more than any screen has room for


@dataclass
class _Section:
    """A list of which as much is shown as there is room for."""

    items: Sequence[Sequence[str]]
    head: Sequence[str] = ()
    size: int = 0  # of the whole list; 0 if what is left out goes without saying
    shown: int = 1

    def lines(self) -> list[str]:
        items = self.items[: self.shown]
        rest = [f"  and {self.size - len(items)} more"] * (self.size > len(items))
        return [*self.head, *(line for item in items for line in item), *rest] if items else []


def overview(
    run: RunSummary,
    folder: RunFolder,
    state: str,
    node_lines: Sequence[str],
    progress: Progress | None,
    screen: Screen,
) -> list[str]:
    """Shows the start of each list, and then lengthens the lists while the screen has room."""
    live, result = state == "running", confirmation_of(folder)

    def listed(texts: Sequence[str], rows: int = 1, shown: int = 1) -> _Section:
        items = [[clipped(text, rows * screen.columns)] for text in texts[:_MOST_ITEMS]]
        return _Section(items, size=len(texts), shown=shown)

    def whole(texts: Sequence[str], rows: int = 2) -> _Section:
        return listed(texts, rows, shown=len(texts))

    head = lines.heading(run, folder)  # the GPUs are between its first line and its last
    unfinished = [trial for trial in run.trials.values() if not trial.finished]
    top = _top(run, screen.columns)
    sections = [
        whole(head[:1] + head[-1:]),
        whole(lines.launches(run)[:3], rows=1),
        files := listed(lines.files(run), shown=0),
        devices := listed(head[1:-1], shown=0),
        nodes := listed(node_lines, rows=3),
        whole([lines.state_line(run, state), *_progress(run, live, progress)]),
        waits := listed(lines.waits(run.waiting) if live else [], rows=2),
        running := listed([lines.unfinished_line(trial, run, live) for trial in unfinished]),
        whole(best_lines(run, result), rows=1 if top.items and not result else 2),
        top,
        confirmed := listed(result.lines() if result else [], rows=3, shown=0),
        failures := _failures(run, screen.columns),
        warnings := _warnings(run, screen.columns),
        use := listed(lines.gpu_use(run.calls), shown=0),
        studies := listed(lines.further_studies(folder)),
        whole(_what_next(run, folder, state), rows=5),
    ]

    def fits() -> bool:
        return sum(screen.rows_for(section.lines()) for section in sections) <= screen.rows

    def grow(section: _Section) -> bool:
        section.shown += 1
        if section.shown <= len(section.items) and fits():
            return True
        section.shown -= 1
        return False

    for section in (nodes, waits, warnings, failures):
        if not fits():  # one item of each list is too much, so each item gets only a row
            section.items = [[clipped(item[0], screen.columns)] for item in section.items]
    for rank in (
        [confirmed],
        [top],
        [failures, warnings, waits, nodes, running, studies],
        [use, files, devices],
    ):
        while rank:  # by turns, so that no long list crowds out another
            rank = list(filter(grow, rank))
    return [line for section in sections for line in section.lines()]


def _progress(run: RunSummary, live: bool, progress: Progress | None) -> list[str]:
    if not run.calls:
        return []
    parts = []
    if progress and progress.budget is not None:
        call = f" of optimize call {run.calls[-1].started.call + 1}" * (len(run.calls) > 1)
        parts.append(f"{progress.done} of {counted(progress.budget, 'trial')}{call}")
    parts.append(f"{show_duration(lines.elapsed(run, live))} of running time")
    if live and progress and progress.left:
        parts.append(f"about {show_duration(progress.left)} left")
    if run.header:
        parts.append(time.strftime("started %Y-%m-%d %H:%M", time.localtime(run.header.time)))
    return [f"  {', '.join(parts)}"]


def _top(run: RunSummary, width: int) -> _Section:
    if run.is_queue or (run.best is None and len(run.directions) < 2):
        return _Section([])
    if len(run.directions) > 1:
        front = run.front()
        trials = lines.evenly(front, _TOP)
        head = [lines.front_heading(run, front, len(front) > 3)]
    else:
        known = {t.number: t for t in [*run.best_elsewhere(), *run.added.values()]}
        known |= {t.number: t for t in run.trials.values() if t.is_candidate}
        trials, head = best_first(known.values(), run.directions[0])[:_TOP], []
    if not trials or (len(trials) == 1 and not head):
        return _Section([])
    columns, *rows = (clipped(f"  {row}", width) for row in table(_cells(trials, run), 30))
    return _Section([[row] for row in rows], [*head, columns], shown=3)


def _cells(trials: Sequence[TrialSummary], run: RunSummary) -> list[list[str]]:
    names = list(dict.fromkeys(name for trial in trials for name in trial.params))
    goals = [run.objective_name(n) for n in range(len(run.directions))]
    goals = goals if run.objective_names else [goal.capitalize() for goal in goals]
    return [
        ["Trial", *goals, *names],
        *(
            [
                str(trial.number),
                *map(lines.show_value, trial.values or ()),
                *(lines.show_value(trial.params.get(name, "-")) for name in names),
            ]
            for trial in trials
        ),
    ]


def _failures(run: RunSummary, width: int) -> _Section:
    groups = run.failure_groups()
    items = []
    for group in groups[:_MOST_ITEMS]:
        first, outcome = group[0], group[0].outcome
        example = f"; see trials/{first.number}/error.log"
        text = shorten(lines.failure_line(group, run), max(40, 2 * width - len(example) - 7))
        advice = [clipped(f"  {outcome.advice}", 2 * width)] if outcome and outcome.advice else []
        others = [clipped(f"  {other}", width) for other in lines.other_messages(group)]
        items.append([clipped(text + example, 2 * width), *advice, *others])
    counts = Counter(trial.cause for group in groups for trial in group)
    causes = ", ".join(f"{count} {cause}" for cause, count in counts.most_common())
    head = [clipped(f"Failures: {causes}", width)] * (len(groups) > 1)
    return _Section(items, head, len(groups))


def _warnings(run: RunSummary, width: int) -> _Section:
    """Lists the warnings, the first of each kind before the second of any."""
    groups = run.warning_groups()
    texts = [group[n] for n in range(lines.MOST_ALIKE) for group in groups if n < len(group)]
    items = [[clipped(f"  {text}", 3 * width)] for text in texts[:_MOST_ITEMS]]
    return _Section(items, [f"{counted(len(run.warnings), 'warning')}:"], len(run.warnings))


def _what_next(run: RunSummary, folder: RunFolder, state: str) -> list[str]:
    if state not in ("running", "queued", "finished"):
        return [lines.resume_hint(run, folder)]
    return ["With --all, every trial is listed."] if run.trials else []
