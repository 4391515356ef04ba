"""`hydra/sweeper=gpusched`: the Optuna sweeper's configuration as a study on the pool."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import hydra.utils
import optuna
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from hydra.types import TaskFunction
from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf

from gpusched._api.search import make_search
from gpusched._features.hydra.application import Application
from gpusched._features.hydra.config import LAUNCHER, STUDY_KEYS, checked_options, values_of
from gpusched._features.hydra.multirun import Multirun, exit_on_error
from gpusched._features.hydra.space import Space, overrides_in, space_of
from gpusched._model.errors import RunFailed, SetupError, one_line
from gpusched._model.events import Notice
from gpusched._model.settings import MOST_GRID_POINTS, STUDY_OPTIONS, parse_options
from gpusched._model.text import known_secrets
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import UNFINISHED_CAUSES
from gpusched._study import compat
from gpusched._study.factory import directions_of
from gpusched._study.quiet import quiet_optuna
from gpusched._study.sampling.exhaustive import grid_size
from gpusched._study.storage.opening import open_storage
from gpusched._study.system_attrs import REPLACES
from gpusched._views.console import say
from gpusched._worker.remote import stored_trial

RESULTS = "optimization_results.yaml"

_SPELLING = "hydra.sweeper.{name}={value!r}"


@dataclass(frozen=True)
class SweptApplication:
    """The objective."""

    application: Application
    space: Space
    extend_space: Callable[[DictConfig, optuna.Trial], object] | None
    last_overrides: tuple[str, ...]  # they win over the parameters

    def __call__(self, trial: optuna.Trial) -> Any:
        for parameter in self.space.parameters:
            compat.suggest(trial, parameter.name, parameter.distribution)
        if self.extend_space:
            self.extend_space(self.application.config, trial)

        def call(task: TaskFunction, config: DictConfig) -> Any:
            trial.set_user_attr("hydra_output_dir", HydraConfig.get().runtime.output_dir)
            return task(config)

        overrides = [*self.space.overrides(trial.params), *self.last_overrides]
        result = self.application.run(overrides, _job_number(trial), call)
        if result.error:
            raise result.error
        return result.value


def _job_number(trial: optuna.Trial) -> int:
    """A trial that takes another's place goes on in its folder, where the checkpoints are."""
    number, stored = trial.number, stored_trial(trial)
    while REPLACES in stored.system_attrs:
        number = stored.system_attrs[REPLACES]
        stored = trial.study.get_trials(deepcopy=False)[number]
    return number


class StudySweeper(Multirun):
    def sweep(self, arguments: list[str]) -> None:
        with exit_on_error():
            values = values_of(self.config.hydra.sweeper)
            own = {name: values.pop(name, None) for name in STUDY_KEYS}
            keywords = self._launcher_options() | checked_options(values, "hydra.sweeper")
            keywords["n_trials"] = own["n_trials"]
            objective = self._objective(own, arguments)
            most_failed = _most_failed(own)
            if own["max_failure_rate"] is not None:  # that rate decides, after the run
                self.session.tolerated_failures = 1
            notices = []
            if most_failed is not None and "max_failures" not in keywords:
                keywords["max_failures"] = most_failed + 1
                notices.append(Notice(f"max_failure_rate sets max_failures={most_failed + 1}."))
            study = self._study(own, objective.space)
            if (points := grid_size(study)) and isinstance(own["n_trials"], int | None):
                keywords["n_trials"] = min(n for n in (points, own["n_trials"]) if n is not None)
            search = make_search(study, objective, keywords, self.session)
            search.notices += notices + _notices(own, objective, study)
            self.run(search)
            run = self.session.state_of(study, search.settings).folder.summary()
            self._write_results(study, run)
            _check_failure_rate(run, own["max_failure_rate"])

    def _launcher_options(self) -> dict[str, Any]:
        launcher = self.config.hydra.launcher
        if (target := launcher.get("_target_", "")) == LAUNCHER:
            return checked_options(values_of(launcher), "hydra.launcher")
        if not target.endswith(".BasicLauncher"):
            self.session.warn(
                f"{target.rpartition('.')[2]} is not used: gpusched's sweeper runs its trials "
                "itself, on this machine."
            )
        return {}

    def _objective(self, own: dict[str, Any], arguments: list[str]) -> SweptApplication:
        parser = OverridesParser.create(self.application.context.config_loader)
        try:
            overrides = parser.parse_overrides([*overrides_in(own["params"] or {}), *arguments])
        except OverrideParseException as error:
            raise SetupError(f"hydra.sweeper.params has `{error.override}`: {error}") from None
        older = own["search_space"] if own["params"] is None else None
        space = space_of(overrides, older or {})
        added = self.session.added_arguments
        if path := own["custom_search_space"]:
            try:
                return SweptApplication(self.application, space, get_method(path), added)
            except (ImportError, ValueError) as error:
                reason = " ".join(str(error).splitlines())
                raise SetupError(f"hydra.sweeper.custom_search_space: {reason}") from None
        try:
            self.application.compose([*space.first_overrides(), *added])
        except HydraException as error:  # such as a misspelt key, which would fail every trial
            raise SetupError(known_secrets().hide(str(error).strip())) from None
        return SweptApplication(self.application, space, None, added)

    def _study(self, own: dict[str, Any], space: Space) -> optuna.Study:
        goals, storage = own["direction"], own["storage"]
        typed = {
            "direction": ",".join(map(str, goals if isinstance(goals, list) else [goals])),
            "study_name": own["study_name"],
            "storage": None if isinstance(storage, dict | None) else str(storage),
        }
        parsed = parse_options(STUDY_OPTIONS, typed, _SPELLING)
        sampler = make_sampler(self.config.hydra.sweeper.sampler, space)
        with quiet_optuna():
            study = optuna.create_study(
                storage=open_storage(parsed["storage"])
                if "storage" in parsed
                else _instantiate(storage),
                study_name=parsed.get("study_name"),
                sampler=sampler,
                pruner=optuna.pruners.NopPruner(),
                directions=list(parsed["direction"]),
                load_if_exists=True,
            )
        invocation = self.session.invocation()
        is_overridden = invocation is not None and "direction" in invocation.flags
        if directions_of(study) != parsed["direction"] and not is_overridden:
            stored = " and ".join(directions_of(study))
            raise SetupError(
                f"hydra.sweeper.direction differs from the stored study, which is to {stored}."
            )
        return study

    def _write_results(self, study: optuna.Study, run: RunSummary) -> None:
        """In the Optuna sweeper's form."""
        if not (best := sorted(study.best_trials, key=lambda trial: trial.number)):
            if run.calls and run.calls[-1].ended and run.calls[-1].ended.reason == "interrupted":
                return
            raise RunFailed(f"No trial is complete, so there is no {RESULTS}.")
        results: dict[str, Any] = {"name": "optuna"}
        if len(study.directions) == 1:
            results |= {"best_params": best[0].params, "best_value": best[0].value}
        else:
            results["solutions"] = [{"params": t.params, "values": t.values} for t in best]
        self.sweep_dir.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(OmegaConf.create(results), self.sweep_dir / RESULTS)
        say([f"The result is in {self.sweep_dir / RESULTS}."])


def make_sampler(node: Any, space: Space) -> optuna.samplers.BaseSampler | None:
    if node is None:
        return None
    if not isinstance(node, DictConfig):
        raise SetupError(f"Choose a sampler with hydra/sweeper/sampler={node}, with slashes.")
    target, arguments = node.get("_target_", ""), values_of(node)
    if "n_ehvi_candidates" in arguments:  # TPE has taken over the work of MOTPE
        arguments["n_ei_candidates"] = arguments.pop("n_ehvi_candidates")
    if target.endswith(".GridSampler"):
        grid = {parameter.name: parameter.grid() for parameter in space.parameters}
        if (points := math.prod(map(len, grid.values()))) > MOST_GRID_POINTS:
            raise SetupError(f"The grid has {points:,} points; the most is {MOST_GRID_POINTS:,}.")
        return optuna.samplers.GridSampler(grid, seed=arguments.get("seed"))
    target = target.replace("MOTPESampler", "TPESampler")
    try:
        sampler: optuna.samplers.BaseSampler = _instantiate({"_target_": target, **arguments})
    except HydraException as error:
        reason = one_line(error.__cause__ or error)
        raise SetupError(f"hydra.sweeper.sampler cannot be made: {reason}") from None
    return sampler


def _instantiate(node: dict[str, Any] | None) -> Any:
    """From 1.4 on, Hydra makes only what is allowed: Optuna's classes, and the application's."""
    allowing = getattr(hydra.utils, "execution_whitelist", nullcontext)
    with allowing("optuna.*"):
        return hydra.utils.instantiate(node, _convert_="all")


def _notices(own: dict[str, Any], objective: SweptApplication, study: optuna.Study) -> list[Notice]:
    notices = []
    if (n_jobs := own["n_jobs"]) is not None:
        text = f"n_jobs={n_jobs} gives way to the pool, which decides how many trials run at once."
        notices.append(Notice(text))
    if not (objective.space.parameters or objective.extend_space):
        text = (
            "Nothing is searched, so all trials are the same. Give 'lr=interval(0.001,0.1)', say."
        )
        notices.append(Notice(text, warning=True))
    if own["params"] is not None and own["search_space"]:
        notices.append(Notice("search_space is not used, since there are params.", warning=True))
    if isinstance(n_trials := own["n_trials"], int) and (grid_size(study) or 0) > n_trials:
        text = f"The grid has {grid_size(study)} points, but hydra.sweeper.n_trials is {n_trials}."
        notices.append(Notice(text, warning=True))
    return notices


def _most_failed(own: dict[str, Any]) -> int | None:
    """How many of the trials `max_failure_rate` allows to fail."""
    rate, n_trials = own["max_failure_rate"], own["n_trials"]
    if rate is not None and not (isinstance(rate, int | float) and 0 <= rate <= 1):
        raise SetupError(f"hydra.sweeper.max_failure_rate={rate!r} is not between 0 and 1.")
    if rate is None or (rate and not isinstance(n_trials, int)):
        return None
    return int(rate * n_trials) if rate else 0


def _check_failure_rate(run: RunSummary, rate: float | None) -> None:
    trials = [
        t for t in run.trials.values() if t.replaced_by is None and t.cause not in UNFINISHED_CAUSES
    ]
    failed = sum(trial.state == "FAIL" for trial in trials)
    if rate is not None and failed and failed / len(trials) > rate:
        raise RunFailed(
            f"{failed} of {len(trials)} trials failed, which is more than max_failure_rate={rate}."
        )
