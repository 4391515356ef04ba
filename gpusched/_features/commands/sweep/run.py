"""`gpusched sweep`: from what was typed to a study and its objective."""

import dataclasses
import re
import warnings
from collections.abc import Sequence
from typing import Any

import optuna

from gpusched._api.session import use_session
from gpusched._features.commands.gpu_choice import check_own_gpus
from gpusched._features.commands.gpu_masks import masks_in
from gpusched._features.commands.objective import SweptCommand, Tracker
from gpusched._features.commands.search import run_commands
from gpusched._features.commands.sweep import stored
from gpusched._features.commands.sweep.arguments import plan_delivery
from gpusched._features.commands.sweep.continuing import continue_in_folder, current_request
from gpusched._features.commands.sweep.pruners import EarlyTerminateBrackets
from gpusched._features.commands.sweep.request import SweepRequest as SweepRequest
from gpusched._features.commands.sweep.samplers import GridSampler, with_priors
from gpusched._features.commands.sweep.space import Choice, Parameter, grid_of
from gpusched._features.commands.sweep.space_file import warnings_on_space
from gpusched._features.commands.sweep.widening import optuna_space, study_for_space
from gpusched._metrics.reading import Metric, NamedMetric, parse_metric
from gpusched._model import features
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation, RunKind
from gpusched._model.settings import StudyFlags
from gpusched._model.text import is_credential
from gpusched._model.units import counted
from gpusched._script.command_session import CommandSession
from gpusched._script.run import DEFAULT_TRIALS
from gpusched._study import compat
from gpusched._study.factory import directions_of, study_arguments
from gpusched._views.console import say

_NAMES_A_LOSS = re.compile(r"loss|err|(?<![a-z])(r?mse|mae|nll|[wc]er|ppl|perplexity)(?![a-z])")


def check_sweep(typed: Invocation, session: CommandSession) -> "_Sweep":
    request = SweepRequest.from_args(typed.args)
    if session.root and session.settings.resume:
        request = current_request(session.root, typed)
    return _Sweep(request, str(typed.script), session)


def run_sweep(typed: Invocation, session: CommandSession) -> None:
    sweep = check_sweep(typed, session)
    if not session.settings.resume and (request := continue_in_folder(typed, session)):
        sweep = _Sweep(request, str(typed.script), session)
        sweep.trials_before = session.root.summary().calls[-1].new_trials if session.root else 0
    session.check_early()
    use_session(session)
    sweep.run()


def _refuse_credentials(parameters: Sequence[Parameter]) -> None:
    for parameter in parameters:
        space = parameter.distribution
        values = space.options.values() if isinstance(space, Choice) else ()
        if any(is_credential(parameter.name, value.text) for value in values):
            raise SetupError(
                f"The parameter {parameter.name} holds a secret, and the study and its report show "
                "every parameter. Give it as an argument of the command, or in a variable."
            )


class _Sweep:
    """Making one checks all that can be checked. A flag overrides the space file."""

    def __init__(self, request: SweepRequest, name: str, session: CommandSession) -> None:
        self._session, self._has_file = session, request.space is not None
        self._format = request.format
        self._space = space = request.space_file(name)
        self.trials_before = 0  # those that the default budget comes on top of
        self._notes: list[str] = []
        if space.unused:
            self._notes.append(f"Not used from the space file: {', '.join(space.unused)}.")
        self._parameters = parameters = request.searched(space)
        if not session.settings.resume:
            _refuse_credentials(parameters)
        self._warnings = warnings_on_space(request.parameters, space, session.settings.resume)
        self._metrics: tuple[Metric, ...] = tuple(map(parse_metric, request.metrics))
        self._metrics = self._metrics or tuple(map(NamedMetric, space.metrics))
        self._by_exit_status = self._has_file and not (
            self._metrics or any(space.goals) or session.study_flags.direction
        )
        self._flags = self._study_flags(request.metrics)
        scripts = stored.text_of_scripts(session.root, request.format)
        self._delivery = plan_delivery(request, space, parameters, scripts)
        self._notes += self._delivery.notes
        self._warnings += self._delivery.warnings
        self._grid = grid_of(parameters) if self._flags.sampler in ("grid", "bruteforce") else None
        self._priors = {p.name: p.prior for p in parameters if p.prior}
        if self._grid and self._priors:
            self._warnings.append("A grid runs every value once, whatever its probability.")

    def _study_flags(self, own_metrics: Sequence[str]) -> StudyFlags:
        flags, space = self._session.study_flags, self._space
        sampler, directions = flags.sampler or space.sampler, flags.direction
        if self._by_exit_status:
            self._check_without_metric(sampler)
            directions = ("minimize",)
        elif not directions and (not own_metrics or self._goals_hold_for(own_metrics)):
            directions = tuple(goal or "minimize" for goal in space.goals)
            for name, goal in zip(space.metrics, space.goals, strict=False):
                if goal is None:
                    self._check_without_goal(name)
        if not directions:
            raise SetupError(
                "A sweep has no default direction. Give --direction minimize or --direction "
                "maximize, or a goal for this metric in the space file."
            )
        if len(directions) != max(len(self._metrics), 1):
            raise SetupError(
                "Give one direction for each metric, as in "
                "--metric loss --metric speed --direction minimize,maximize."
            )
        return dataclasses.replace(flags, direction=directions, sampler=sampler)

    def _goals_hold_for(self, own_metrics: Sequence[str]) -> bool:
        """A goal belongs to its metric: one for a loss is wrong for `--metric accuracy`."""
        space = self._space
        are_the_same = space.metrics in ([], list(own_metrics)) or self._format < stored.FORMAT
        return all(space.goals) and are_the_same

    def _check_without_goal(self, name: str) -> None:
        if self._format == stored.FORMAT and not _NAMES_A_LOSS.search(name.lower()):
            raise SetupError(
                f"The metric {name} has no goal, so W&B would minimize it. Write goal: maximize "
                "or goal: minimize in the space file, or give --direction."
            )
        self._warnings.append(
            f"The metric {name} has no goal, so it is minimized, as W&B does. If higher is "
            "better, write goal: maximize."
        )

    def _check_without_metric(self, sampler: str | None) -> None:
        is_blind = sampler in ("grid", "bruteforce", "random", "qmc")
        if not is_blind or self._space.brackets:
            what = "early_terminate" if is_blind else "any method but grid and random"
            raise SetupError(
                f"The space file has no metric, which {what} needs. Give it one with a name and "
                "a goal, or give --direction if the command reports its value."
            )
        self._notes.append(
            "The space file has no metric, so trials succeed by their exit status. None is best."
        )

    def run(self) -> None:
        line, session = self._delivery.command_line, self._session
        command = " ".join(line.words)
        check_own_gpus(((mask, command) for mask in masks_in(command)), session)
        for warning in self._warnings:
            session.warn(warning)
        study, budget = self._study(), self._budget()
        if not session.settings.resume:
            say(self._notes)
        tracker = features.call_first("plugin", "tracker_class") or Tracker
        objective = SweptCommand(
            self._delivery, self._metrics, session.settings.grace, tracker, self._by_exit_status
        )
        kind: RunKind = "unranked" if self._by_exit_status else "search"
        run_commands(study, objective, kind, session, callbacks=[self._stop_at_target], **budget)

    def _study(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        session, space = self._session, self._space
        keywords = study_arguments(self._flags)
        if self._grid:  # unlike the brute-force sampler, it knows its size before the first trial
            keywords["sampler"] = GridSampler(self._grid)
        if space.brackets:
            keywords.setdefault("pruner", EarlyTerminateBrackets(space.brackets))
        default = stored.default_pruner(self._format, self._has_file, bool(self._grid))
        keywords.setdefault("pruner", default)
        if session.settings.resume and session.root and (calls := session.root.summary().calls):
            keywords["study_name"] = calls[0].started.study_name
        study = optuna.create_study(**session.redirected(keywords))
        if directions_of(study) != self._flags.direction:
            kept = " and ".join(directions_of(study))
            raise SetupError(f"The direction differs from the stored study, which is to {kept}.")
        if self._by_exit_status:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                study.set_metric_names(["exit status"])
        if self._priors and not self._grid:
            study.sampler = with_priors(study.sampler, self._priors)
        if session.settings.resume:
            return study
        if not self._flags.study_name and len(compat.storage_of(study).get_all_studies()) > 1:
            self._notes.append(
                "This is a new study. To go on with a stored one, give --study-name."
            )
        wider = study_for_space(study, optuna_space(self._parameters))
        if wider is not study:
            self._notes.append(
                f"Optuna does not let the study {study.study_name} take this space, so the sweep "
                f"goes on in {wider.study_name}, a copy with all its trials."
            )
        if isinstance(wider.sampler, GridSampler) and (
            tried := wider.sampler.tried_earlier(wider.get_trials(deepcopy=False))
        ):
            self._notes.append(f"The study has tried {counted(len(tried), 'point')} of this grid.")
        return wider

    def _budget(self) -> dict[str, Any]:
        settings = self._session.settings
        if settings.n_trials is not None or settings.total_trials is not None:
            return {}
        if self._space.run_cap:
            return {"total_trials": self._space.run_cap}
        if self._grid or "timeout" in self._session.flags:
            return {}
        self._notes.append(
            f"No budget was given, so {DEFAULT_TRIALS} trials will run. --trials N sets it."
        )
        return {"n_trials": self.trials_before + DEFAULT_TRIALS}

    def _stop_at_target(self, study: optuna.Study, trial: optuna.trial.FrozenTrial) -> None:
        target, sign = self._space.target, 1 if self._flags.direction[0] == "minimize" else -1
        is_complete = trial.state == optuna.trial.TrialState.COMPLETE
        if target is not None and is_complete and sign * trial.values[0] <= sign * target:
            study.stop()
