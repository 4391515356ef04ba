"""`gpusched retrain`: the winner again, to its end, keeping the files that it writes."""

import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpusched._api.folders import only_winner
from gpusched._features.confirm.repeating import (
    Place,
    RepeatCommand,
    changed_file,
    check_repeatable,
    digest_of,
    own_best,
)
from gpusched._features.confirm.trial_layer import written_by
from gpusched._model.errors import SetupError
from gpusched._model.text import known_secrets
from gpusched._record.folder import RunFolder
from gpusched._record.repeat_plan import Plan, Request, next_folder, plans_in
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._tracing import layer
from gpusched._views.confirmation import confirmation_of
from gpusched._views.console import say
from gpusched._views.lines import bracketed, show_path, show_values

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial

    from gpusched._api.search import Search

_MOST_NAMED = 5
_FAILED_FILES = "failed-files"
_UNLISTED = ("output.log", "error.log", "wandb-config.yaml", _FAILED_FILES)


def choose_trial(folder: RunFolder, run: RunSummary, number: int | None) -> tuple[int, str]:
    """Picks the trial to train, and says why it is that one."""
    if number is not None:
        return number, "as asked"
    confirmed = confirmation_of(folder)
    if confirmed and confirmed.first:
        return confirmed.first.trial, f"which confirm ranked first. {confirmed.verdict.text}"
    best = only_winner(run, folder, "Give --trial with one of")
    unranked = f". confirm has ranked none first. {confirmed.verdict.text}" if confirmed else ""
    return best.number, f"the best of the search{unranked}"


class Retrain(RepeatCommand):
    command, kind = "retrain", "retraining"

    def __init__(
        self,
        folder: RunFolder,
        number: int | None,
        seeds: int,
        arguments: tuple[str, ...],
        flags: dict[str, Any],
    ) -> None:
        check_repeatable(folder, run := folder.summary(), "retrain")
        self._number, why = choose_trial(folder, run, number)
        trial = run.trials.get(self._number)
        if trial is None and not run.calls[-1].started.storage and self._number not in run.added:
            raise SetupError(f"{show_path(folder.path)} has no trial {self._number}.")
        flags = flags | {"rerun_failed": True}  # the same command tries a failed training again
        super().__init__(folder, trial or own_best(run, 0), Request(1, seeds, None), flags)
        self.session.added_arguments = arguments
        # A sweep's command and a Hydra job get the arguments later, after their parameters.
        if self._typed.command != "sweep" and "hydra" not in run.calls[0].started.program_state:
            self._typed = replace(self._typed, args=(*self._typed.args, *arguments))
        say([f"Retraining trial {self._number}, {why.removesuffix('.')}."])

    def _choose(self, study: Any) -> list["FrozenTrial"]:
        from gpusched._features.confirm.study import logged_trial, stored_trial

        if own := self._run.trials.get(self._number):
            # The arguments may have changed the name or the storage of the script's study.
            return [stored_trial(study, own) or logged_trial(own)]
        for trial in study.get_trials(deepcopy=False):
            if trial.number == self._number and trial.state.is_finished():
                return [trial]
        raise SetupError(f"The study has no finished trial {self._number}.")

    def _place(self) -> Place:
        asked = self._number, self._request, digest_of(self.session.added_arguments)
        for folder, plan in plans_in(self._search_folder, "retrain"):
            if (plan.candidates[0].trial, plan.request, plan.arguments) != asked:
                continue
            ended = plan.ended(run := folder.summary()).values()
            if sum(trial.state != "FAIL" for trial in ended) == len(plan.wanted):
                break
            if changed := changed_file(run):
                say([f"{changed} has changed, so {show_path(folder.path)} is not continued."])
                break
            return Place(folder, plan, 0 if run.calls else min(plan.repeats, default=0))
        return Place(next_folder(self._search_folder, "retrain"))

    def _start(self, search: "Search", folder: RunFolder, plan: Plan) -> None:
        from gpusched._api.library import run_search

        if "trial_timeout" not in self._own_flags:  # the search's limit was for shorter ones
            search.settings = dataclasses.replace(search.settings, trial_timeout=None)
        if self._typed.command == "sweep" and (added := self.session.added_arguments):
            command: Any = search.work.objective
            search.work.objective = command.with_arguments(added)
        for training in plan.ended(folder.summary()).values():
            if training.state == "FAIL":
                _set_files_aside(folder, training.number)
        say(plan.notes)
        run_search(search)

    def _result(self, folder: RunFolder, plan: Plan) -> tuple[list[str], bool]:
        ended, (candidate,) = plan.ended(folder.summary()), plan.candidates
        trainings = {seed: ended.get((candidate.trial, seed)) for seed in plan.seeds}
        lines = [f"Trial {candidate.trial}{bracketed(candidate.params)}, trained again:"]
        for seed, training in trainings.items():
            lines += _described(folder, seed, training)
        states = {training.state if training else None for training in trainings.values()}
        if states & {None, "FAIL"}:
            lines.append(f"To go on: {self._command_line()}")
        return lines, bool(states - {"COMPLETE", None})

    def _command_line(self) -> str:
        words = ["gpusched", "retrain", show_path(self._search_folder.path)]
        words += ["--trial", str(self._number), "--seeds", str(self._request.seeds)]
        arguments = known_secrets().hide_in_data(self.session.added_arguments)
        return shlex.join([*words, "--", *arguments] if arguments else words)


def _set_files_aside(folder: RunFolder, number: int) -> None:
    """Lets a failed training without a checkpoint start afresh: its files may be the cause."""
    written = written_by(folder, number)
    if written.exists() and not any(folder.checkpoint(number).glob("*")):
        written.rename(folder.trial(number) / _FAILED_FILES)


def _described(folder: RunFolder, seed: int, training: TrialSummary | None) -> list[str]:
    if training is None:
        return [f"  Seed {seed} has not finished."]
    written = written_by(folder, training.number)
    if training.state == "COMPLETE":
        lines = [_files_line(written), f"  Value: {show_values(training.values)} (seed {seed})"]
    else:
        why = training.message if training.cause else "the objective raised TrialPruned itself"
        lines = [f"  Seed {seed} gave no value: {why}"]
    return [*lines, f"  Folder: {show_path(written.parent)}"]


def _files_line(written: Path) -> str:
    """Names a few of a training's files. Those from outside its working folder come last."""
    place, elsewhere = written.parent, written / "elsewhere"
    own = (path for path in place.iterdir() if path != written and path.name not in _UNLISTED)
    files = [
        str(path.relative_to(place))
        for top in [written / "files", *sorted(own), elsewhere]
        for path in [top, *sorted(top.rglob("*"))]
        if path.is_file() and "__pycache__" not in path.parts
    ]
    if rest := files[_MOST_NAMED:]:
        return f"  Files: {', '.join(files[:_MOST_NAMED])} and {len(rest)} more"
    if files:
        return f"  Files: {', '.join(files)}"
    if not layer.is_active():
        return "  Its files are where it wrote them."
    return "  It wrote no file. Save the model in the objective: no callback or later line runs."
