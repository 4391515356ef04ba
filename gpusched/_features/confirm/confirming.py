"""`gpusched confirm`: the best parameter sets again, each on the same seeds."""

import json
import os
from typing import TYPE_CHECKING, Any

from gpusched._features.confirm.repeating import (
    Place,
    RepeatCommand,
    changed_file,
    check_repeatable,
    listed,
    own_best,
)
from gpusched._model.errors import SetupError
from gpusched._model.units import counted
from gpusched._record.folder import RunFolder
from gpusched._record.repeat_plan import Plan, Request, next_folder, plans_in
from gpusched._record.summary import RunSummary
from gpusched._views.confirmation import Confirmation
from gpusched._views.console import say
from gpusched._views.lines import show_path

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial

    from gpusched._api.search import Search

_NOTHING = "There is nothing to confirm: no trial is complete and within the constraints."


def _check(folder: RunFolder, run: RunSummary, request: Request) -> None:
    check_repeatable(folder, run, "confirm")
    objectives, path = len(run.directions), show_path(folder.path)
    if not run.is_ranked:
        raise SetupError(f"{path} holds a sweep without a metric, so it has no best to confirm.")
    if not (run.elsewhere or any(trial.is_candidate for trial in run.every_trial())):
        raise SetupError(_NOTHING)
    if request.objective not in range(objectives) and (request.objective, objectives) != (None, 1):
        choices = " or ".join(f"--objective {n} (to {d})" for n, d in enumerate(run.directions))
        raise SetupError(
            f"The study has {counted(objectives, 'objective')}, and a ranking is by one. "
            f"Give {choices}."
        )
    for latest, _ in plans_in(folder, "confirm")[:1]:
        if latest.is_live():
            raise SetupError(f"A confirmation is under way in {show_path(latest.path)}.")


class Confirm(RepeatCommand):
    command, kind = "confirm", "confirmation"

    def __init__(
        self, folder: RunFolder, request: Request, flags: dict[str, Any], prints_json: bool = False
    ) -> None:
        _check(folder, run := folder.summary(), request)
        super().__init__(folder, own_best(run, request.objective or 0), request, flags)
        self._prints_json = prints_json
        if prints_json:
            os.dup2(2, 1)  # what the script prints must not get into the JSON

    def _choose(self, study: Any) -> list["FrozenTrial"]:
        from gpusched._features.confirm.study import best_sets, stored_trial

        if self._trial.is_candidate and not stored_trial(study, self._trial):
            place = self._run.calls[-1].started.storage or show_path(self._search_folder.journal)
            raise SetupError(f"The search's trial {self._trial.number} is no longer in {place}.")
        trials = study.get_trials(deepcopy=False)
        if not (sets := best_sets(trials, self._request.objective or 0, self._direction)):
            raise SetupError(_NOTHING)
        return sets[: self._request.top]

    def _place(self) -> Place:
        new = next_folder(self._search_folder, "confirm")
        if not (plans := plans_in(self._search_folder, "confirm")):
            return Place(new)
        folder, plan = plans[0]
        changed = changed_file(run := folder.summary())
        if not changed and plan.call == self._trial.call:
            return Place(folder, plan, 0 if run.calls else min(plan.repeats, default=0))
        what = changed or "The best trial's optimize call"
        say([f"{what} has changed, so the repeats in {show_path(folder.path)} are not used."])
        return Place(new, None, max([*run.trials, *plan.repeats]) + 1)

    def _start(self, search: "Search", folder: RunFolder, plan: Plan) -> None:
        from gpusched._api.library import run_search

        before, reruns = Confirmation(folder, plan, live=False), self.session.settings.rerun_failed
        ended = (trial for row in before.rows for trial in row.repeats.values())
        done, due = sum(not (reruns and t.state == "FAIL") for t in ended), len(plan.wanted)
        trials = listed([candidate.trial for candidate in plan.candidates])
        so_far = f"; {done} of {counted(due, 'repeat')} done before" * bool(done)
        say([f"Repeating {trials} on {counted(len(plan.seeds), 'seed')}{so_far}."])
        seeds_matter = False

        def has_fixed_seed() -> bool:
            nonlocal seeds_matter
            if seeds_matter:  # then the log need not be read again after each repeat
                return False
            result = Confirmation(folder, plan, live=True)
            seeds_matter = result.seeds_matter
            return result.is_cut_short

        if done < due and not (before.is_cut_short and not (reruns and before.has_failures)):
            run_search(search, is_enough=has_fixed_seed)

    def _result(self, folder: RunFolder, plan: Plan) -> tuple[list[str], bool]:
        result = Confirmation(folder, plan, live=False)
        has_failed = result.state == "finished" and not any(r.sample.values for r in result.rows)
        return [json.dumps(result.as_json())] if self._prints_json else result.lines(), has_failed
