"""`hydra/launcher=gpusched`: a study whose trials are enqueued, one for each of Hydra's jobs."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import optuna
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn
from hydra.types import TaskFunction
from omegaconf import DictConfig
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from gpusched._api.search import make_search
from gpusched._features.hydra import returns
from gpusched._features.hydra.application import Application
from gpusched._features.hydra.config import checked_options, values_of
from gpusched._features.hydra.multirun import Multirun, exit_on_error
from gpusched._model.assignment import FOLLOWER
from gpusched._model.errors import SetupError
from gpusched._model.text import known_secrets
from gpusched._model.units import counted
from gpusched._record.folder import RunFolder
from gpusched._study import compat
from gpusched._study.job_list import JOB, enqueue_next, given_job, job_of, new_job_list
from gpusched._views.console import say
from gpusched._worker.context import as_float, current

_MOST_CHOICES = 200  # each trial stores them all
_FOR_SEARCHES = ("n_trials", "total_trials", "prune_on", "early_stop")


@dataclass(frozen=True)
class Batch:
    """The objective. Its trials' parameters are a label: the overrides say what is run."""

    application: Application
    jobs: dict[int, list[str]]
    space: dict[str, BaseDistribution]

    def __call__(self, trial: optuna.Trial) -> float:
        job = given_job(trial)
        for name, distribution in self.space.items():
            compat.suggest(trial, name, distribution)
        folder = current().dir
        (folder / returns.FILE).unlink(missing_ok=True)  # an earlier attempt's
        result = self.application.run(self.jobs[job], job, _allowing_exit)
        if not os.environ.get(FOLLOWER):
            returns.save(folder, result)
        if result.error:
            raise result.error
        with suppress(Exception):
            if not math.isnan(value := as_float(result.value)):
                return value
        return 0.0


def _allowing_exit(task: TaskFunction, config: DictConfig) -> Any:
    try:
        return task(config)
    except SystemExit as ending:
        if ending.code:
            raise
        return None


def swept_values(jobs: Sequence[Sequence[str]]) -> dict[str, list[Any]]:
    """For each key whose value differs between the jobs, its value in each of them."""
    texts = [dict(each.partition("=")[::2] for each in job) for job in jobs]
    swept, parser = {}, OverridesParser.create()
    for key in texts[0]:
        column = [job.get(key, "") for job in texts]
        if key != JOB and len(distinct := set(column)) > 1:
            values = {text: parser.parse_override(f"key={text}").value() for text in distinct}
            are_numbers = all(type(v) in (int, float) and math.isfinite(v) for v in values.values())  # type: ignore[arg-type]
            if are_numbers or len(distinct) <= _MOST_CHOICES:
                swept[key] = [values[text] for text in column] if are_numbers else column
    return swept


def _spanning(values: list[Any]) -> BaseDistribution:
    if isinstance(values[0], str):
        return CategoricalDistribution(list(dict.fromkeys(values)))
    kind = IntDistribution if all(isinstance(v, int) for v in values) else FloatDistribution
    return kind(min(values), max(values))


class JobLauncher(Multirun):
    """All batches of a sweep are calls on one study, and so share a run folder."""

    @cached_property
    def _study(self) -> optuna.Study:
        return new_job_list("jobs")

    def launch(self, job_overrides: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        jobs = {number: list(job) for number, job in enumerate(job_overrides, first)}
        with exit_on_error():
            return self._collect(jobs, self._run_batch(jobs)) if jobs else []

    def _run_batch(self, jobs: dict[int, list[str]]) -> RunFolder:
        options = checked_options(values_of(self.config.hydra.launcher), "hydra.launcher")
        for name in filter((options | self.session.flags).get, _FOR_SEARCHES):
            raise SetupError(
                f"The launcher runs every job to its end, so it has no {name}. For a grid that "
                "has, use hydra/sweeper=gpusched hydra/sweeper/sampler=grid."
            )
        hide = known_secrets().hide_in_data
        texts = {number: hide(" ".join(job)) or "(no overrides)" for number, job in jobs.items()}
        self._check_same_jobs(texts)
        # Optuna lets no later batch bring other choices, so only a whole sweep gets its values.
        is_whole = self.config.hydra.sweeper.get("max_batch_size", 0) in (None, -1)
        columns = {JOB: list(jobs)} | (swept_values(list(jobs.values())) if is_whole else {})
        space = {name: _spanning(values) for name, values in columns.items()}
        keywords = {"max_failures": None if "max_failures" in self.session.flags else 0} | options
        keywords |= {"n_trials": len(jobs), "callbacks": [lambda *_: self._top_up(columns)]}
        search = make_search(
            self._study, Batch(self.application, jobs, space), keywords, self.session
        )
        search.kind, search.jobs = "queue", texts
        self._top_up(columns)
        self.sweep_dir.mkdir(parents=True, exist_ok=True)
        raises, self.session.raises_if_all_fail = self.session.raises_if_all_fail, False
        try:  # the sweeper decides what failed jobs mean
            self.run(search)
        finally:
            self.session.raises_if_all_fail = raises
        return self.session.state_of(self._study, search.settings).folder

    def _check_same_jobs(self, texts: dict[int, str]) -> None:
        """Or a resumed sweep would be given the results of other jobs."""
        for call in self.recorded.calls:
            if (then := call.started.jobs).keys() & texts.keys() and then != texts:
                number = min(n for n in then | texts if then.get(n) != texts.get(n))
                was, now = (f"`{j[number]}`" if number in j else "absent" for j in (then, texts))
                raise SetupError(
                    f"The run cannot go on with other jobs: job {number} was {was}, "
                    f"and is now {now}."
                )

    def _top_up(self, columns: dict[str, list[Any]]) -> None:
        first, last = columns[JOB][0], columns[JOB][-1]
        enqueue_next(
            self._study,
            range(first, last + 1),
            lambda job: {name: values[job - first] for name, values in columns.items()},
        )

    def _collect(self, jobs: dict[int, list[str]], folder: RunFolder) -> list[JobReturn]:
        run, stored = folder.summary(), self._study.get_trials(deepcopy=False)
        cut_short = {
            t.number for call in run.calls for t in run.to_run_again(call.started.call, False)
        }
        ended = {
            job_of(stored[origin]): trial
            for trial in run.trials.values()
            if trial.replaced_by is None and trial.number not in cut_short
            if (origin := run.origin_of(trial.number)) < len(stored)
        }
        if left := len(jobs.keys() - ended.keys()):
            say([f"{counted(left, 'job')} did not finish. `gpusched resume` runs what is left."])
            raise SystemExit(int(any(trial.state == "FAIL" for trial in ended.values())))
        return [returns.load(folder.trial(ended[n].number), ended[n], jobs[n]) for n in jobs]
