"""A confirmation's result as it stands, read from its folder, for the command and the views."""

import math
import shlex
from dataclasses import dataclass, replace
from typing import Any

from gpusched._model.events import TrialFinished, json_safe
from gpusched._model.units import counted
from gpusched._record.folder import RunFolder
from gpusched._record.ranking import (
    FIXED_SEED,
    LEVEL,
    Sample,
    Verdict,
    best_first,
    judge,
    ranked,
    sign_of,
)
from gpusched._record.repeat_plan import Candidate, Plan, plans_in, read_plan
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views.lines import show_params, show_path, show_value

# A repeat's user attributes: a digest of its random generators' last states, and torch's seed.
DRAWS, TORCH_SEED = "gpusched:draws", "gpusched:torch_seed"

_GPU_NOISE = 1e-3  # relative: how far values may differ although torch had the same seed
_MOST_FOLDERS = 10


@dataclass(frozen=True)
class Row:
    candidate: Candidate
    sample: Sample
    repeats: dict[int, TrialSummary]  # those that have ended, by seed


def confirmation_of(folder: RunFolder) -> "Confirmation | None":
    """Reads a search's latest confirmation, or the one whose own folder this is."""
    if (plan := read_plan(folder)) and not folder.path.name.startswith("retrain"):
        return Confirmation(folder, plan, folder.is_live())
    for latest, plan in plans_in(folder, "confirm")[:1]:
        result = Confirmation(latest, plan, latest.is_live())
        result.note_later_trials(folder.summary())
        return result
    return None


class Confirmation:
    def __init__(self, folder: RunFolder, plan: Plan, live: bool) -> None:
        self._folder, self._plan, self._run = folder, plan, folder.summary()
        self.better_trial: int | None = None  # one that the search has found since
        ended = plan.ended(self._run)
        rows = {candidate.trial: self._row(candidate, ended) for candidate in plan.candidates}
        ranking = ranked([row.sample for row in rows.values()], plan.direction)
        self.rows = [rows[sample.trial] for sample in ranking]
        events = folder.read_events()
        self._attrs = {e.number: e.user_attrs for e in events if isinstance(e, TrialFinished)}
        done, due = sum(len(row.repeats) for row in self.rows), len(plan.wanted)
        self.is_cut_short = done < due and self._shows_fixed_seed()
        is_over = done == due or self.is_cut_short
        self.state = "finished" if is_over else "running" if live else "stopped"
        if is_over:
            self.verdict = FIXED_SEED if self.is_cut_short else judge(ranking, plan.direction)
        else:
            so_far = f"No verdict yet: {done} of {counted(due, 'repeat')} done."
            self.verdict = Verdict("no verdict", so_far)

    @property
    def first(self) -> Candidate | None:
        """The confirmed winner: the set that a finished confirmation has ranked first."""
        leader = self.rows[0]
        is_usable = leader.sample.values and not leader.sample.infeasible
        return leader.candidate if self.state == "finished" and is_usable else None

    @property
    def headline(self) -> str:
        """One sentence that names the winner, for wherever the search's best trial is shown."""
        if self.first is None:
            return f"confirm has ranked no trial first. {self.verdict.text}"
        mean = show_value(self.rows[0].sample.mean)
        later = "" if self.better_trial is None else f"; trial {self.better_trial} was found since"
        return (
            f"On fresh seeds, confirm ranked trial {self.first.trial} first, with a mean of "
            f"{mean} ({self.verdict.kind}{later})."
        )

    @property
    def has_failures(self) -> bool:
        return any(t.state == "FAIL" for row in self.rows for t in row.repeats.values())

    @property
    def seeds_matter(self) -> bool:
        """Whether two repeats of one set differ, in their values or in the numbers they drew."""
        return any(
            len(self._attr_values(DRAWS, row)) > 1
            or not self._are_alike(*row.sample.values.values())
            for row in self.rows
            if row.sample.values
        )

    def _are_alike(self, *values: float) -> bool:
        noise = 0 if self._fixed_torch_seed() is None else _GPU_NOISE
        return math.isclose(min(values), max(values), rel_tol=noise)

    def _shows_fixed_seed(self) -> bool:
        """Whether two repeats agree, and every other set has agreed with itself or the search.

        One set is not enough, since it may draw no random numbers where another does.
        """

        def has_agreed(row: Row) -> bool:
            values, in_search = row.sample.values.values(), row.candidate.value
            if len(row.repeats) > 1:
                return True
            return bool(values) and in_search is not None and self._are_alike(in_search, *values)

        has_pair = any(len(row.sample.values) > 1 for row in self.rows)
        return has_pair and all(map(has_agreed, self.rows)) and not self.seeds_matter

    def _attr_values(self, name: str, *rows: Row) -> set[object]:
        numbers = (row.repeats[seed].number for row in rows for seed in row.sample.values)
        return {self._attrs.get(number, {}).get(name) for number in numbers}

    def note_later_trials(self, search: RunSummary) -> None:
        """Adds to the verdict that it leaves out a better trial that the search has found."""
        direction, index = self._plan.direction, self._plan.request.objective or 0
        trials = best_first([*search.trials.values(), *search.best_elsewhere()], direction, index)
        compared = min(sign_of(direction) * (c.value or 0) for c in self._plan.candidates)
        if trials and sign_of(direction) * (trials[0].values or ())[index] < compared:
            best = self.better_trial = trials[0].number
            text = (
                f"The search has since found trial {best}, which is not compared here. To include "
                f"it: {self._command()}"
            )
            self.verdict = replace(self.verdict, text=f"{self.verdict.text} {text}")

    def _row(self, candidate: Candidate, ended: dict[tuple[int, int], TrialSummary]) -> Row:
        keys = ((candidate.trial, seed) for seed in self._plan.seeds)
        repeats = {key[1]: ended[key] for key in keys if key in ended}
        values = {seed: v for seed, t in repeats.items() if (v := self._value_of(t)) is not None}
        infeasible = sum(not repeats[seed].feasible for seed in values)
        sample = Sample(candidate.trial, values, len(repeats) - len(values), infeasible)
        return Row(candidate, sample, repeats)

    def _value_of(self, trial: TrialSummary) -> float | None:
        if trial.state != "COMPLETE" or not trial.values:
            return None
        value = trial.values[self._plan.request.objective or 0]
        return value if math.isfinite(value) else None

    @property
    def heading(self) -> str:
        plan = self._plan
        what = "" if plan.request.objective is None else f" objective {plan.request.objective}"
        sets, seeds = counted(len(self.rows), "parameter set"), counted(len(plan.seeds), "seed")
        return f"Confirmation of {sets} on {seeds}, to {plan.direction}{what}"

    def table(self) -> list[list[str]]:
        """Gives the ranking as text cells, below a row of the columns' names."""
        cells = [["Trial", "Mean", f"{LEVEL:.0%} interval", "Search saw", "Parameters"]]
        for row in self.rows:
            mean, interval = row.sample.mean, row.sample.interval
            cells.append(
                [
                    str(row.candidate.trial),
                    "none" if mean is None else show_value(mean),
                    " to ".join(map(show_value, interval)) if interval else "none",
                    show_value(row.candidate.value),
                    show_params(row.candidate.params),
                ]
            )
        return cells

    def notes(self) -> list[str]:
        """Lists what to know beside the verdict."""
        notes = [*self._plan.notes, *(note for row in self.rows for note in self._faults(row))]
        notes += [
            f"{self._run.name_of(path)} changed while the repeats ran, so they mix two versions."
            for path, versions in self._run.sources.items()
            if len(versions) > 1
        ]
        fixed = self._fixed_torch_seed()
        if fixed is not None:
            notes.append(
                f"The objective seeds torch itself, with {fixed} in every repeat, so this result "
                "leaves out the luck of torch's random numbers."
            )
        if self.is_cut_short:
            notes.append("The other repeats were not run, since they would tell no more.")
        if self.verdict.kind == "fixed seed" or fixed is not None:
            notes.append(
                "To vary it, seed from gpusched.current().seed, or from {seed} in a sweep."
            )
        if self.state == "stopped":
            notes.append(f"To go on: {self._command()}")
        elif self.has_failures:
            notes.append(f"To try the failed repeats again: {self._command()} --rerun-failed")
        if numbers := [str(trial.number) for trial in self.rows[0].repeats.values()]:
            listed = ",".join(numbers[:_MOST_FOLDERS]) + ",..." * (len(numbers) > _MOST_FOLDERS)
            place = show_path(self._folder.trial(0).parent)
            notes.append(
                f"Logs and checkpoints of trial {self.rows[0].candidate.trial}'s repeats: "
                f"{place}/{f'{{{listed}}}' if len(numbers) > 1 else listed}"
            )
        return notes

    def _fixed_torch_seed(self) -> object:
        seeds = {seed for row in self.rows for seed in row.sample.values}
        used = self._attr_values(TORCH_SEED, *self.rows)
        return used.pop() if len(used) == 1 < len(seeds) else None

    def _faults(self, row: Row) -> list[str]:
        sample, faults = row.sample, []
        of_all = f"of {counted(len(row.repeats), 'repeat')}"
        if lost := [t for seed, t in row.repeats.items() if seed not in sample.values]:
            first = lost[0]
            why = {"COMPLETE": "it was infinite", "PRUNED": "the objective raised TrialPruned"}
            log = (self._folder.error if first.cause else self._folder.output)(first.number)
            faults.append(
                f"{len(lost)} {of_all} gave no value, which the mean does not show. The first: "
                f"{why.get(first.state, first.message)} ({show_path(log)})"
            )
        if sample.infeasible:
            faults.append(f"{sample.infeasible} {of_all} broke a constraint.")
        asked = {name for seed in sample.values for name in row.repeats[seed].params}
        if sample.values and (unused := [n for n in row.candidate.params if n not in asked]):
            faults.append(f"no repeat asked for {', '.join(unused)}.")
        return [f"Trial {sample.trial}: {fault}" for fault in faults]

    def _command(self) -> str:
        request, search = self._plan.request, shlex.quote(show_path(self._folder.path.parent))
        objective = "" if request.objective is None else f" --objective {request.objective}"
        return f"gpusched confirm {search} --top {request.top} --seeds {request.seeds}{objective}"

    def lines(self) -> list[str]:
        table = self.table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        rows = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        return [f"{self.heading}:", *rows, self.verdict.text, *self.notes()]

    def as_json(self) -> Any:
        return json_safe(
            {
                "dir": str(self._folder.path),
                "state": self.state,
                "direction": self._plan.direction,
                "objective": self._plan.request.objective or 0,
                "seeds": self._plan.seeds,
                "ranking": list(map(self._row_json, self.rows)),
                "verdict": self.verdict.kind,
                "winner": self.verdict.winner,
                "explanation": self.verdict.text,
                "notes": self.notes(),
            }
        )

    def _row_json(self, row: Row) -> dict[str, Any]:
        return {
            "trial": row.candidate.trial,
            "params": row.candidate.params,
            "values": list(row.sample.values.values()),
            "mean": row.sample.mean,
            "interval": row.sample.interval,
            "search_value": row.candidate.value,
            "repeats": [
                {
                    "seed": seed,
                    "state": trial.state,
                    "values": trial.values,
                    "feasible": trial.feasible,
                    "dir": str(self._folder.trial(trial.number)),
                }
                for seed, trial in row.repeats.items()
            ],
        }
