"""Runs the search's program up to its `optimize` call, runs the repeats there, and ends it."""

import atexit
import dataclasses
import json
import multiprocessing
import os
import random
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from gpusched._api.features import current_allocation, lost_on_resume
from gpusched._api.folders import whole
from gpusched._api.provenance import changes_since
from gpusched._devices.discovery import discover
from gpusched._devices.probe import Probe
from gpusched._features.confirm.flags import SEARCH_ONLY
from gpusched._features.confirm.plan import (
    Candidate,
    Plan,
    Request,
    latest_plan,
    next_folder,
    read_plan,
    write_plan,
)
from gpusched._features.confirm.ranking import sign_of
from gpusched._features.confirm.result import Confirmation, ended_repeats
from gpusched._features.confirm.seeding import CommandSeeds, TorchSeedNote
from gpusched._model.assignment import SEED_LIMIT
from gpusched._model.errors import RunFailed, SetupError
from gpusched._model.events import Invocation
from gpusched._model.settings import BUDGET, RUN_OPTIONS, STUDY_OPTIONS, Settings, parse_settings
from gpusched._model.text import Secrets, as_json
from gpusched._model.units import counted
from gpusched._record.folder import RunFolder
from gpusched._record.sources import digests
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._script.command_session import RunProgram, run_and_exit
from gpusched._script.rerun import RerunSession
from gpusched._script.resume import recorded_invocation, root_of
from gpusched._views.console import say
from gpusched._views.lines import show_path

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial

    from gpusched._api.search import Search
    from gpusched._features.confirm.study import RepeatStudy

_NOTHING = "There is nothing to confirm: no trial is complete and within the constraints."
_NOT_REACHED = (
    "The script ended before it came to the optimize call of its search, so nothing was "
    "repeated. If it skips the search once that has left a file, let it search anyway."
)


def run_confirmation(
    folder: RunFolder,
    request: Request,
    flags: dict[str, Any],
    run_program: RunProgram,
    prints_json: bool = False,
) -> NoReturn:
    if read_plan(folder):
        folder = whole(RunFolder(folder.path.parent))
    run = folder.summary()
    _check(folder, run, request)
    if "private" in flags:  # they add to the search's, and are relative to this folder
        flags["private"] = list(map(str, parse_settings({}, flags).private))
    overrides = {name: value for name, value in flags.items() if name != "private"}
    here, typed = os.getcwd(), recorded_invocation(root := root_of(folder), overrides)
    known = (RUN_OPTIONS | STUDY_OPTIONS).keys()  # not Slurm's: the repeats run here
    for name in typed.flags.keys() - known:
        del typed.flags[name]
    session = ConfirmSession(typed, root, folder, run, request, flags, prints_json, here)

    def program() -> None:
        try:
            run_program(typed, session)
        except SystemExit as ending:
            if ending.code:
                raise
        except RunFailed:  # it speaks of resuming
            pass
        raise SetupError(_NOT_REACHED)

    run_and_exit(program, session)


def resume_confirmation(folder: RunFolder, flags: dict[str, Any], run: RunProgram) -> NoReturn:
    """For `gpusched resume` on a confirmation's own folder."""
    if (plan := read_plan(folder)) is None:
        raise SetupError(f"{folder.path} has lost its plan. Run gpusched confirm to begin anew.")
    if given := [RUN_OPTIONS[name].flag for name in SEARCH_ONLY if name in flags]:
        raise SetupError(f"{given[0]} is for a search, and {folder.path} holds a confirmation.")
    run_confirmation(folder, plan.request, flags, run)


def _check(folder: RunFolder, run: RunSummary, request: Request) -> None:
    objectives, path = len(run.directions), show_path(folder.path)
    if run.is_queue:
        raise SetupError(
            f"{path} holds a list of jobs, not a search, so it has no best to confirm."
        )
    if (
        len(run.directions) == 1
        and not run.best
        and any(t.is_candidate for t in run.trials.values())
    ):
        raise SetupError(f"{path} holds a sweep without a metric, so it has no best to confirm.")
    if run.header and not run.invocation:
        raise SetupError(
            f"{path} was started from a notebook or a prompt, so there is no script to run again. "
            "Put the objective in a file, and search with `gpusched run`."
        )
    if folder.is_live():
        raise SetupError(
            f"The search in {path} is still going. Wait for it, or end it with "
            "`gpusched control finish`."
        )
    if not (run.trials and (run.elsewhere or any(t.is_candidate for t in run.every_trial()))):
        raise SetupError(_NOTHING)
    if request.objective not in range(objectives) and (request.objective, objectives) != (None, 1):
        choices = " or ".join(f"--objective {n} (to {d})" for n, d in enumerate(run.directions))
        raise SetupError(
            f"The study has {counted(objectives, 'objective')}, and a ranking is by one. "
            f"Give {choices}."
        )


def _own_best(run: RunSummary, objective: int) -> TrialSummary:
    """Or any trial of the run's, if the complete ones are all from outside it."""
    sign, trials = sign_of(run.directions[objective]), list(run.trials.values())
    losses = {t.number: sign * t.values[objective] for t in trials if t.is_candidate and t.values}
    return run.trials[min(losses, key=losses.__getitem__)] if losses else trials[-1]


class ConfirmSession(RerunSession):
    def __init__(
        self,
        typed: Invocation,
        root: RunFolder,
        folder: RunFolder,
        run: RunSummary,
        request: Request,
        own_flags: dict[str, Any],
        prints_json: bool,
        typed_in: str,
    ) -> None:
        super().__init__(typed, root, folder, run, _own_best(run, request.objective or 0))
        self._search_folder, self._request, self._prints_json = folder, request, prints_json
        self._own_flags = {k: v for k, v in own_flags.items() if k != "rerun_failed"}
        self._direction = run.directions[request.objective or 0]
        self._repeats_folder: RunFolder | None = None  # set once the program has come to the call
        self._planned: Plan | None = None
        self._typed_in, self._lacks_state = typed_in, False
        self._stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
        if prints_json:
            os.dup2(2, 1)  # what the script prints must not get into it

    # ---- up to the call ----

    def check_early(self) -> None:
        if (latest := latest_plan(self._search_folder)) and latest[0].is_live():
            raise SetupError(f"A confirmation is under way in {show_path(latest[0].path)}.")
        if self.settings.gpus is not None:
            with closing(Probe()) as probe:
                discover(self.settings, probe, current_allocation())

    def shares_budget(self) -> bool:
        return False

    def takes_over(self, search: Any) -> bool:
        if self._repeats_folder:
            return False
        state = self.state_of(search.work.study, search.settings)
        lost = [*lost_on_resume(state.folder, state.next_call or 0)]
        super().takes_over(search)  # it returns only from a call that is skipped
        self._lacks_state |= bool(lost)
        return True

    def _at_call(self, search: "Search") -> NoReturn:
        from gpusched._features.confirm.reused_numbers import advice

        try:
            run_and_exit(lambda: self._repeat(search), self)
        except SystemExit as ending:
            status = ending.code if isinstance(ending.code, int) else 0
        if status != 2 and self._repeats_folder and self._planned:
            result = Confirmation(self._repeats_folder, self._planned, live=False)
            if result.state == "finished" and not any(row.sample.values for row in result.rows):
                status = status or 1
            with suppress(BrokenPipeError), _working_folder(self._typed_in):  # for the paths in it
                say(advice(self._repeats_folder))
                text = [json.dumps(result.as_json())] if self._prints_json else result.lines()
                say(text, self._stdout)
        _end_program(status)

    # ---- from the call on, it is the session of the repeats' own run ----

    def invocation(self) -> Invocation:
        typed = super().invocation()
        if self._repeats_folder is None:
            return typed
        flags = Secrets(os.environ).hide_in_data(self._own_flags)
        return Invocation("confirm", typed.cwd, typed.script, typed.module, (), flags)

    def _folder_for(self, study: Any, settings: Settings) -> RunFolder:
        return self._repeats_folder or super()._folder_for(study, settings)

    def _repeat(self, search: "Search") -> None:
        from gpusched._api.library import run_search
        from gpusched._features.confirm.files import spare_files
        from gpusched._features.confirm.study import RepeatStudy

        study, chosen = search.work.study, self._choose(search.work.study)
        folder, earlier, first_free = self._place()
        if not folder.claim_for_process(b"", only_if_new=False):
            raise folder.in_use()
        with closing(RepeatStudy(study, folder.journal, first_free)) as repeat_study:
            run = folder.summary()
            numbers = [trial.number for trial in chosen]
            asked = map(Path, self._own_flags.get("private", ()))
            notes = [
                *self._notes(numbers),
                *spare_files(search, self._search_folder, numbers, asked),
            ]
            plan = self._planned = self._plan(chosen, repeat_study, earlier, run, notes)
            # `status` keeps the verdict of a finished confirmation that this is a part of.
            ended = ended_repeats(plan, run).keys()
            if not (earlier and plan.is_part_of(earlier) and earlier.wanted <= ended):
                write_plan(folder, plan)
            self._repeats_folder = folder
            if not self._announce(plan, run):
                return
            repeat_study.allow_only_repeats(chosen)
            spent = run.calls[0].new_trials if run.calls else 0
            self._set_up(search, folder, spent + len(plan.repeats.keys() - run.trials.keys()))
            run_search(search)

    def _choose(self, study: Any) -> list["FrozenTrial"]:
        from gpusched._features.confirm.study import best_sets
        from gpusched._study.factory import directions_of

        start, trials = self._run.calls[-1].started, study.get_trials(deepcopy=False)
        if directions_of(study) != start.directions:
            now, then = (" and ".join(goals) for goals in (directions_of(study), start.directions))
            raise SetupError(f"The script's study is now to {now}, but the search was to {then}.")
        best = self._trial
        if best.is_candidate and [tuple(t.values or ()) for t in trials[best.number :][:1]] != [
            best.values
        ]:
            place = start.storage or show_path(self._search_folder.journal)
            raise SetupError(f"The search's trial {best.number} is no longer in {place}.")
        if not (sets := best_sets(trials, self._request.objective or 0, self._direction)):
            raise SetupError(_NOTHING)
        return sets[: self._request.top]

    def _place(self) -> tuple[RunFolder, Plan | None, int]:
        """The folder, the plan that is in it, and the first number that no repeat has had."""
        if not (latest := latest_plan(self._search_folder)):
            return next_folder(self._search_folder, None), None, 0
        folder, plan = latest
        run = folder.summary()
        now = digests(run.sources.keys() - run.inputs)
        changed = [p for p in now if any(v.digest != now[p] for v in run.sources[p])]
        if not changed and plan.call == self._trial.call:
            return folder, plan, 0 if run.calls else min(plan.repeats, default=0)
        what = run.name_of(changed[0]) if changed else "The best trial's optimize call"
        say([f"{what} has changed, so the repeats in {show_path(folder.path)} are not used."])
        return next_folder(self._search_folder, folder), None, max([*run.trials, *plan.repeats]) + 1

    def _plan(
        self,
        chosen: list["FrozenTrial"],
        study: "RepeatStudy",
        earlier: Plan | None,
        run: RunSummary,
        notes: list[str],
    ) -> Plan:
        request = self._request
        # The same on each call, and the first ones of a longer list.
        generator = random.Random(self._run.calls[0].started.seeds["random"])
        seeds = generator.sample(range(SEED_LIMIT), request.seeds)
        begun = study.begun() | run.trials.keys()
        repeats = {n: key for n, key in earlier.repeats.items() if n in begun} if earlier else {}
        have = set(repeats.values())
        # Seed by seed, so that what is done at any moment can be compared.
        due = [(t, seed) for seed in seeds for t in chosen if (t.number, seed) not in have]
        for number, (trial, seed) in zip(study.queue(due, begun), due, strict=True):
            repeats[number] = trial.number, seed
        candidates = [
            Candidate(t.number, as_json(t.params), t.values[request.objective or 0]) for t in chosen
        ]
        return Plan(request, self._direction, self._trial.call, candidates, seeds, repeats, notes)

    def _notes(self, numbers: list[int]) -> Iterator[str]:
        run, call = self._run, self._trial.call
        if len(numbers) < self._request.top:
            yield f"The study's complete trials have only {counted(len(numbers), 'parameter set')}."
        yield from changes_since(run, min(numbers))
        if self._lacks_state:
            yield (
                "The trials of earlier optimize calls changed the script's variables. The repeats "
                "ran without those changes."
            )
        if others := [n for n in numbers if n not in run.trials or run.trials[n].call != call]:
            yield (
                f"All ran with the objective of trial {self._trial.number}'s optimize call. The "
                f"search ran {_listed(others)} in another call or run."
            )

    def _announce(self, plan: Plan, run: RunSummary) -> bool:
        """Whether anything is left to run."""
        reruns, ended = self.settings.rerun_failed, ended_repeats(plan, run)
        done = {key for key, trial in ended.items() if not (reruns and trial.state == "FAIL")}
        keys, left = plan.wanted, len(plan.wanted - done)
        trials = _listed([each.trial for each in plan.candidates])
        so_far = f"; {len(keys) - left} of {counted(len(keys), 'repeat')} done before"
        doing = f"Repeating {trials} on {counted(len(plan.seeds), 'seed')}"
        say([f"{doing}{so_far * (left < len(keys))}."])
        return left > 0

    def _set_up(self, search: "Search", folder: RunFolder, n_trials: int) -> None:
        from gpusched._study.source import Callbacks

        own = {name: getattr(Settings(), name) for name in SEARCH_ONLY}
        own |= {"n_trials": n_trials, "run_dir": folder.path, "discard_state": True}
        search.settings = dataclasses.replace(search.settings, **own)
        search.hooks, search.notices = Callbacks(), []
        self.changed_budget, self._studies = set(BUDGET), 0
        self.state_of(search.work.study, search.settings).restored = True
        search.kind = "confirmation"
        search.work.extensions.append(CommandSeeds() if search.runs_commands else TorchSeedNote())


def _listed(numbers: list[int]) -> str:
    return f"trial{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


@contextmanager
def _working_folder(path: str) -> Iterator[None]:
    before = os.getcwd()
    os.chdir(path)
    try:
        yield
    finally:
        os.chdir(before)


def _end_program(status: int) -> NoReturn:
    """With its exit hooks, but without unwinding: a `finally` or `except` would go on with it."""
    for child in multiprocessing.active_children():  # an exit hook would wait for them
        child.terminate()
    atexit._run_exitfuncs()
    for left in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            left.terminate()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)
