"""Runs the search's program up to its `optimize` call, runs repeats there, and ends it.

`confirm` and `retrain` differ in which trials they repeat, in which folder, and what they print.
"""

import atexit
import dataclasses
import hashlib
import multiprocessing
import os
import random
import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from gpusched._api.provenance import changes_since
from gpusched._features.confirm.flags import SEARCH_ONLY
from gpusched._features.confirm.seeding import Repeat
from gpusched._features.confirm.trial_layer import TrialLayer
from gpusched._model.assignment import SEED_LIMIT
from gpusched._model.errors import RunFailed, SetupError
from gpusched._model.events import Invocation, RunKind
from gpusched._model.settings import BUDGET, RUN_OPTIONS, STUDY_OPTIONS, Settings
from gpusched._model.text import as_json
from gpusched._model.units import counted
from gpusched._record.folder import RunFolder
from gpusched._record.ranking import best_first
from gpusched._record.repeat_plan import (
    Candidate,
    Command,
    Plan,
    Request,
    first_unused_number,
    write_plan,
)
from gpusched._record.sources import digests
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._script.command_session import run_and_exit
from gpusched._script.rerun import Rerun
from gpusched._script.resume import recorded_invocation, root_of
from gpusched._script.run import run_program
from gpusched._tracing import layer
from gpusched._views.confirmation import DRAWS, TORCH_SEED
from gpusched._views.console import say
from gpusched._views.lines import show_path

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial

    from gpusched._api.search import Search
    from gpusched._features.confirm.study import RepeatStudy

_NOT_REACHED = (
    "The script ended before it came to the optimize call of its search, so nothing was "
    "trained. If it skips the search once that has left a file, let it search anyway."
)


def check_repeatable(folder: RunFolder, run: RunSummary, command: Command) -> None:
    """Refuses a run that has no trials to repeat, or no program to repeat them with."""
    path = show_path(folder.path)
    if run.is_queue:
        raise SetupError(
            f"{path} holds a list of jobs, not a search, so it has no best to {command}."
        )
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
    if not run.trials:
        raise SetupError(f"There is nothing to {command}: {path} has run no trial.")


def own_best(run: RunSummary, objective: int) -> TrialSummary:
    """Finds the best of the run's own trials, or its last one if none is complete."""
    trials = list(run.trials.values())
    return (best_first(trials, run.directions[objective], objective) or trials[-1:])[0]


def changed_file(run: RunSummary) -> str | None:
    """Names a file of the user's that differs from one with which the run's trials ran."""
    now = digests(run.sources.keys() - run.inputs)
    changed = (path for path in now if any(v.digest != now[path] for v in run.sources[path]))
    return next(map(run.name_of, changed), None)


@dataclass(frozen=True)
class Place:
    """Where the repeats run."""

    folder: RunFolder
    earlier: Plan | None = None  # the plan that is in the folder already
    first_free: int = 0  # no repeat's folder gets a lower number


class RepeatCommand(Rerun):
    command: Command
    kind: RunKind

    def __init__(
        self, folder: RunFolder, trial: TrialSummary, request: Request, flags: dict[str, Any]
    ) -> None:
        """The repeats run with the objective of the `optimize` call that ran `trial`."""
        self._typed_in = os.getcwd()
        typed = recorded_invocation(root := root_of(folder), flags)
        known = (RUN_OPTIONS | STUDY_OPTIONS).keys()  # without Slurm's: the repeats run here
        for name in typed.flags.keys() - known:
            del typed.flags[name]
        super().__init__(typed, root, folder, folder.summary(), trial)
        self._typed, self._search_folder, self._request = typed, folder, request
        self._own_flags = {k: v for k, v in flags.items() if k != "rerun_failed"}
        self._direction = self._run.directions[request.objective or 0]
        self._planned: tuple[RunFolder, Plan] | None = None  # once the program is at the call
        self._stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)

    @abstractmethod
    def _choose(self, study: Any) -> list["FrozenTrial"]:
        """Picks the trials to repeat."""

    @abstractmethod
    def _place(self) -> Place:
        """Decides whether earlier repeats go on, or a new folder is begun."""

    @abstractmethod
    def _start(self, search: "Search", folder: RunFolder, plan: Plan) -> None:
        """Runs the repeats that are queued in the search's study, if any are needed."""

    @abstractmethod
    def _result(self, folder: RunFolder, plan: Plan) -> tuple[list[str], bool]:
        """Gives the lines to print at the end, and whether the command has failed."""

    def run(self) -> NoReturn:
        def program() -> None:
            try:
                run_program(self._typed, self.session)
            except SystemExit as ending:
                if ending.code:
                    raise
            except RunFailed:  # its message would advise a resume
                pass
            raise SetupError(_NOT_REACHED)

        run_and_exit(program, self.session)

    def _on_call(self, search: Any) -> bool:
        return not self._planned and super()._on_call(search)

    def _at_call(self, search: "Search") -> NoReturn:
        try:
            run_and_exit(lambda: self._repeat(search), self.session)
        except SystemExit as ending:
            status = ending.code if isinstance(ending.code, int) else 0
        if status != 2 and self._planned:
            with suppress(BrokenPipeError), _working_folder(self._typed_in):  # for relative paths
                lines, has_failed = self._result(*self._planned)
                status = status or int(has_failed)
                say(lines, self._stdout)
        _end_program(status)

    def _repeat(self, search: "Search") -> None:
        from gpusched._features.confirm.study import RepeatStudy

        study = search.work.study
        self._check_directions(study)
        chosen, place = self._choose(study), self._place()
        folder, earlier = place.folder, place.earlier
        if not folder.claim_for_process({}, only_if_new=False):
            raise folder.in_use()
        with closing(RepeatStudy(study, folder.journal, place.first_free)) as repeat_study:
            run = folder.summary()
            if layer.is_active():
                search.work.extensions.insert(0, TrialLayer(keep=self.command == "retrain"))
            plan = self._plan(chosen, repeat_study, earlier, run)
            # Asking for less than a finished confirmation has must not replace its verdict.
            ended = plan.ended(run).keys()
            if not (earlier and plan.is_part_of(earlier) and earlier.wanted <= ended):
                write_plan(folder, plan)
            self._planned = folder, plan
            repeat_study.allow_only_repeats(chosen, hides_values=self.command == "retrain")
            spent = run.calls[0].new_trials if run.calls else 0
            self._set_up(search, folder, spent + len(plan.repeats.keys() - run.trials.keys()))
            self._start(search, folder, plan)

    def _check_directions(self, study: Any) -> None:
        from gpusched._study.factory import directions_of

        if directions_of(study) != self._run.directions:
            now, then = (" and ".join(d) for d in (directions_of(study), self._run.directions))
            raise SetupError(f"The script's study is now to {now}, but the search was to {then}.")

    def _plan(
        self,
        chosen: list["FrozenTrial"],
        study: "RepeatStudy",
        earlier: Plan | None,
        run: RunSummary,
    ) -> Plan:
        request = self._request
        # The seeds are the same on each call, and the first ones of a longer list.
        generator = random.Random(self._run.calls[0].started.seeds["random"])
        seeds = generator.sample(range(SEED_LIMIT), request.seeds)
        begun = study.begun() | run.trials.keys()
        repeats = {n: key for n, key in earlier.repeats.items() if n in begun} if earlier else {}
        have = set(repeats.values())
        # They run seed by seed, so that what is done at any moment can be compared.
        due = [(t, seed) for seed in seeds for t in chosen if (t.number, seed) not in have]
        first = first_unused_number(self._search_folder, study.search_size)
        for number, (trial, seed) in zip(study.queue(due, begun, first), due, strict=True):
            repeats[number] = trial.number, seed
        index = request.objective or 0
        return Plan(
            request,
            self._direction,
            self._trial.call,
            [Candidate(t.number, as_json(t.params), t.values and t.values[index]) for t in chosen],
            seeds,
            repeats,
            list(self._notes([trial.number for trial in chosen])),
            first + len(due),
            digest_of(self.session.added_arguments),
        )

    def _notes(self, numbers: list[int]) -> Iterator[str]:
        run, call = self._run, self._trial.call
        if len(numbers) < self._request.top:
            yield f"The study's complete trials have only {counted(len(numbers), 'parameter set')}."
        yield from changes_since(run, min(numbers))
        if others := [n for n in numbers if n not in run.trials or run.trials[n].call != call]:
            yield (
                f"All ran with the objective of trial {self._trial.number}'s optimize call. The "
                f"search ran {listed(others)} in another call or run."
            )

    def _set_up(self, search: "Search", folder: RunFolder, n_trials: int) -> None:
        """Turns the search's call into a run of the repeats, in their own folder."""
        from gpusched._study.source import Callbacks

        own = {name: getattr(Settings(), name) for name in SEARCH_ONLY}
        own |= {"n_trials": n_trials, "run_dir": folder.path, "discard_state": True}
        search.settings = dataclasses.replace(search.settings, **own)
        search.hooks, search.notices, search.kind = Callbacks(), [], self.kind
        session, typed, added = self.session, self._typed, self.session.added_arguments
        session.program = Invocation(
            self.command, typed.cwd, typed.script, typed.module, added, self._own_flags
        )
        session.root, session.studies, session.changed_budget = folder, 0, set(BUDGET)
        session.state_of(search.work.study, search.settings).restored = True
        search.work.extensions.append(Repeat(search.runs_commands, DRAWS, TORCH_SEED))


def digest_of(arguments: tuple[str, ...]) -> str:
    return hashlib.sha256(repr(arguments).encode()).hexdigest()[:8]


def listed(numbers: list[int]) -> str:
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
    """Runs the exit hooks and exits without unwinding, since a `finally` could go on with it."""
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
