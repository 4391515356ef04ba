"""Joins early stopping to one `optimize` call."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import optuna

from gpusched._engine.protocols import Hook
from gpusched._features.early_stop.extension import EarlyStopping
from gpusched._features.early_stop.notices import Notices, goal
from gpusched._features.early_stop.pruner import sign_of
from gpusched._features.early_stop.run_pruner import EarlyStop
from gpusched._metrics.reading import parse_metric
from gpusched._model.errors import SetupError
from gpusched._model.events import Notice
from gpusched._worker.logged import LONGEST_NAME

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._study.parts import Parts

_WITH_DIRECTION = re.compile(r"(.*?)\s*(?::\s*(min|max)(?:imi[sz]e|imum)?)?", re.I | re.S)
_QUIET_PRUNERS = ("NopPruner", "MedianBeforeTheEnd")


def parse_request(text: str) -> tuple[str | None, int | None]:
    """The metric's name, or None for `report`; and the sign that makes it a loss, if given."""
    match = _WITH_DIRECTION.fullmatch(text)
    assert match
    name, sign = match[1], {"min": 1, "max": -1}.get((match[2] or "").lower())
    if not 0 < len(name) <= LONGEST_NAME:
        raise SetupError(
            f"--early-stop takes `report` or a metric's name of 1 to {LONGEST_NAME} characters."
        )
    try:
        parse_metric(name)
    except SetupError as error:
        raise SetupError(str(error).replace("--metric", "--early-stop", 1)) from None
    return None if name == "report" else name, sign


@contextmanager
def early_stopping(search: "Search", text: str) -> Iterator[Callable[["Parts"], Hook]]:
    study, (name, given) = search.work.study, parse_request(text)
    if search.kind == "queue" and search.runs_commands:
        raise SetupError("A queue runs all its jobs in full: it has no --early-stop.")
    if len(study.directions) > 1:
        raise SetupError("--early-stop needs a study with one objective, as Optuna's pruning does.")
    if name is None and isinstance(study.pruner, optuna.pruners.WilcoxonPruner):
        raise SetupError(
            "--early-stop report needs a learning curve, but under the WilcoxonPruner each step is "
            "another problem. Leave the option out, or give it a metric's name."
        )
    own, pruner = study.pruner, EarlyStop(name, given, sign_of(study))
    opening = f"Early stopping goes by {name or 'trial.report'}"
    if given:
        opening += f", to {goal(given)} (as given)."
    else:
        choice = f"write {name or 'report'}:min or :max to start sooner"
        opening += f", once the trials show its direction ({choice})."
    if type(own).__name__ not in _QUIET_PRUNERS:
        opening += f" It takes the place of the study's {type(own).__name__}."
    search.notices.append(Notice(opening))
    search.work.extensions.append(EarlyStopping(name, search.runs_commands))

    def join(parts: "Parts") -> Hook:
        parts.source.sampler_view = pruner.for_sampler
        return Notices(pruner, study, parts.recorder, parts.study_thread)

    study.pruner = pruner
    try:
        yield join
    finally:
        study.pruner = own
