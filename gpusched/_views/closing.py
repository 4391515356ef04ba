"""The summary with which an `optimize` call ends."""

from collections.abc import Collection
from pathlib import Path

from gpusched._model.units import counted, show_duration
from gpusched._record.folder import RunFolder
from gpusched._record.summary import CallSummary, RunSummary
from gpusched._views import lines
from gpusched._views.confirmation import Confirmation, confirmation_of
from gpusched._views.edges import edge_notes
from gpusched._views.wording import reworded

_MOST_EDGES, _MOST_OF_FRONT = 3, 5
_ENDINGS = {"finished": "Finished", "failed": "Stopped", "interrupted": "Interrupted"}


def closing(
    run: RunSummary,
    folder: RunFolder,
    since: int = 0,
    *,
    in_sight: Collection[str] = (),
    with_failures: bool = True,
    with_advice: bool = True,
) -> list[str]:
    """Summarises the calls from number `since` on. The best trial is the whole study's.

    `in_sight` has the warnings and advice that are still on the screen, and so are left out.
    """
    call = run.calls[-1]
    assert call.ended
    is_kept = call.ended.folder_now != ""  # the run folder has not been deleted
    is_finished = call.ended.reason == "finished"
    folder = RunFolder(Path(call.ended.folder_now)) if call.ended.folder_now else folder
    if run.is_confirmation:  # confirm and retrain print their own result
        return [*lines.warnings(run, in_sight), *filter(None, [call.ended.message])]
    shown = [_headline(run, since), *leading_trials(run, confirmation_of(folder))]
    shown += lines.failures(run, folder, since) if with_failures else []
    shown += lines.warnings(run, in_sight)
    if with_advice and is_finished:
        advice = [*_edges(run), reworded(call.closing_note)]
        advice += lines.next_steps(run, folder) if is_kept else []
        shown += [text for text in advice if text and text not in in_sight]
    if call.ended.message:
        shown.append(reworded(call.ended.message))
    if is_kept and not is_finished:
        shown.append(lines.resume_hint(run, folder))
    return shown


def best_lines(run: RunSummary, confirmed: Confirmation | None) -> list[str]:
    """Names the trial that `confirm` ranked first, if it has run, and then the search's best."""
    if confirmed is None or run.is_confirmation:
        return lines.bests(run)
    if (winner := confirmed.first) is None:
        return [*lines.bests(run), f"  {confirmed.headline}"]
    return [
        f"Confirmed best: trial {winner.trial}{lines.bracketed(winner.params)}",
        f"  {confirmed.headline}",
        *lines.bests(run, "Best in the search"),
    ]


def leading_trials(run: RunSummary, confirmed: Confirmation | None) -> list[str]:
    """Names the best trials, or a sample of the Pareto front."""
    shown = best_lines(run, confirmed)
    if front := run.front():
        shown.append(lines.front_heading(run, front, len(front) > _MOST_OF_FRONT))
        shown += [f"  {lines.result(trial, run)}" for trial in lines.evenly(front, _MOST_OF_FRONT)]
    return shown


def _headline(run: RunSummary, since: int) -> str:
    last = run.calls[-1]
    assert last.ended
    calls: list[CallSummary] = [call for call in run.calls if call.started.call >= since]
    word = "Finished early" if last.finished_early else _ENDINGS[last.ended.reason]
    took = show_duration(sum(call.elapsed for call in calls))
    earlier = sum(t.call < since and t.replaced_by is None for t in run.trials.values())
    tally = lines.tally(run, since=since)
    tally += f", after {counted(earlier, 'trial')} of earlier calls" * bool(earlier)
    return " ".join([f"{word} after {took}: {tally}.", *lines.gpu_use(calls)])


def _edges(run: RunSummary) -> list[str]:
    notes = [note for n in range(len(run.directions)) for note in edge_notes(run, n).values()]
    return notes[:_MOST_EDGES]
