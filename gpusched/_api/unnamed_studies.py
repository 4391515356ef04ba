"""Finds the run that a notebook's unnamed study is to resume.

A script's studies are known by their order. A notebook's cells run in any order, so each call
records what else tells its study from the others.
"""

import functools
import hashlib
import inspect
import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any

from gpusched._model.errors import SetupError
from gpusched._model.text import is_plain
from gpusched._model.units import counted
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._views.lines import show_path

TRAITS = "study traits"  # their key in `RunStarted.program_state`
_MOST_LISTED = 10

Traits = dict[str, str]


def traits_of(study: Any, objective: Any) -> Traits:
    """The study's variable and sampler, and the objective's name and code."""
    variables = vars(sys.modules["__main__"]).items()
    names = (name for name, value in variables if value is study and not name.startswith("_"))
    arguments: list[object] = []
    while isinstance(objective := inspect.unwrap(objective), functools.partial):
        arguments += filter(is_plain, [*objective.args, *objective.keywords.values()])
        objective = objective.func
    function = objective if inspect.isroutine(objective) else type(objective).__call__
    content = repr([_content(getattr(function, "__code__", None)), arguments])
    return {
        "variable": next(names, ""),
        "sampler": type(study.sampler).__name__,
        "objective": getattr(function, "__qualname__", ""),
        "code": hashlib.sha256(content.encode(errors="replace")).hexdigest()[:16],
    }


def _content(value: object) -> object:
    """What a function does, without its file and line numbers, which a new kernel changes."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [*map(_content, value.co_consts)]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def own_run(
    traits: Traits, candidates: Sequence[tuple[RunFolder, RunSummary]], accepts_changes: bool
) -> RunFolder | None:
    """None if no run can be this study's. Raises SetupError if that is in doubt."""
    exact = [folder for folder, run in candidates if traits in _recorded(run)]
    possible = [(folder, run) for folder, run in candidates if _may_be_its(traits, run)]
    if len(exact) == 1:
        return exact[0]
    if not possible:
        return None
    if len(possible) == 1 and (accepts_changes or not _recorded(possible[0][1])):
        return possible[0][0]
    reason = "several runs match it" if exact else "its objective, sampler or variable is new"
    listed = "".join(f"\n  {_described(*candidate)}" for candidate in possible[:_MOST_LISTED])
    raise SetupError(
        f"This study has no name, and {reason}, so it is unclear which run to resume. Add one of "
        f"these, or leave resume=True out for a new run:{listed}"
    )


def _recorded(run: RunSummary) -> list[Traits]:
    """Empty for a run of an earlier release."""
    states = (call.started.program_state for call in run.calls)
    return [state[TRAITS] for state in states if TRAITS in state]


def _may_be_its(traits: Traits, run: RunSummary) -> bool:
    names, recorded = ("variable", "objective"), _recorded(run)
    return not recorded or any(then[name] == traits[name] for then in recorded for name in names)


def _described(folder: RunFolder, run: RunSummary) -> str:
    names = [f"{then['variable']}, {then['objective']}" for then in _recorded(run)[-1:]]
    facts = ", ".join([*names, counted(len(run.trials), "trial")]).removeprefix(", ")
    return f"run_dir={show_path(folder.path)!r}  ({facts})"
