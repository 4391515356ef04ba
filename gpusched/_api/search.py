"""The arguments of one `optimize` call, checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import optuna

from gpusched._api.session import Session
from gpusched._model.assignment import assignment
from gpusched._model.errors import SetupError
from gpusched._model.events import Notice, RunKind
from gpusched._model.settings import RUN_OPTIONS, Settings, parse_settings
from gpusched._study.source import Callbacks
from gpusched._worker.objective import Work
from gpusched._worker.ranks.reentry import share_or_refuse


@dataclass
class Search:
    work: Work
    settings: Settings
    hooks: Callbacks
    notices: list[Notice] = field(default_factory=list)
    runs_commands: bool = False  # the objective is gpusched's own, and starts the user's program
    kind: RunKind = "search"  # this and the next two as in RunStarted
    jobs: dict[int, str] = field(default_factory=dict)
    program_state: dict[str, Any] = field(default_factory=dict)


def make_search(study: Any, objective: Any, given: Mapping[str, Any], session: Session) -> Search:
    with session.noting_refusal():
        return _checked(study, objective, given, session)


def _checked(study: Any, objective: Any, given: Mapping[str, Any], session: Session) -> Search:
    if assignment() is not None:
        share_or_refuse(study, objective)
    if not isinstance(study, optuna.Study):
        raise SetupError(f"The study must be an optuna.Study, not {type(study).__name__}.")
    if not callable(objective):
        raise SetupError(f"The objective must be a function, not {type(objective).__name__}.")
    keywords = dict(given)
    n_jobs, catch = keywords.pop("n_jobs", 1), keywords.pop("catch", ())
    keywords.pop("gc_after_trial", None)  # a trial's memory always goes with its process
    hooks = Callbacks(
        list(keywords.pop("callbacks", None) or ()), keywords.pop("show_progress_bar", False)
    )
    catch = tuple(catch) if isinstance(catch, Iterable) else (catch,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in catch):
        raise SetupError(f"catch={catch!r} must hold exception classes only.")
    if not all(map(callable, hooks.callbacks)):
        raise SetupError("Each of the callbacks must be a function of (study, trial).")
    search = Search(Work(study, objective, catch), parse_settings(keywords, session.flags), hooks)
    if n_jobs != 1:
        text = f"n_jobs={n_jobs} gives way to the pool, which decides how many trials run at once."
        search.notices.append(Notice(text))
    for name in keywords.keys() & session.flags.keys():
        flag = RUN_OPTIONS[name].flag
        if flag and keywords[name] is not None and not search.settings.resume:
            text = f"{flag} overrides the script's {name}={keywords[name]!r}."
            search.notices.append(Notice(text))
    return search
