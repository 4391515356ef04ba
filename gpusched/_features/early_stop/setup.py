"""Joins early stopping to one `optimize` call."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import optuna
from optuna.study import StudyDirection
from optuna.trial import TrialState

from gpusched._engine.protocols import Hook
from gpusched._features.early_stop.direction import runs_against, worsens_with_training
from gpusched._features.early_stop.extension import Stopper
from gpusched._features.early_stop.run_pruner import EarlyStop
from gpusched._metrics.logged import LONGEST_NAME
from gpusched._metrics.reading import parse_metric
from gpusched._model.errors import SetupError
from gpusched._model.events import Notice

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._study.parts import Parts

_WITH_DIRECTION = re.compile(r"(.*?)\s*(?::\s*(min|max)(?:imi[sz]e|imum)?)?", re.I | re.S)
_QUIET_PRUNERS = ("NopPruner", "MedianBeforeTheEnd")
_MOST_CHECKS = 50  # a wrong direction shows in the first trials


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
    sign, own = given or _sign_of(study), study.pruner
    label, pruner = name or "report", EarlyStop(name, sign)
    why = (
        "as given"
        if given
        else f"the study's direction; write {_reversed(label, sign)} for the other"
    )
    opening = f"Early stopping goes by {name or 'trial.report'}, to {_goal(sign)} ({why})."
    if type(own).__name__ not in _QUIET_PRUNERS:
        opening += f" It takes the place of the study's {type(own).__name__}."
    search.notices.append(Notice(opening))
    search.work.extensions.append(Stopper(name, search.runs_commands))
    study.pruner = pruner
    try:
        yield partial(DirectionCheck, pruner, label, sign, bool(given))
    finally:
        study.pruner = own


class DirectionCheck(Hook):
    def __init__(
        self, pruner: EarlyStop, label: str, sign: int, is_given: bool, parts: "Parts"
    ) -> None:
        self._pruner, self._label, self._sign, self._parts = pruner, label, sign, parts
        self._is_given = is_given
        self._checks_left = _MOST_CHECKS

    def after_tell(self, number: int) -> None:
        is_complete = self._parts.recorder.summary.trials[number].state == "COMPLETE"
        if is_complete or self._checks_left > 0:
            self._checks_left -= 1
            self._parts.study_thread.post(self._check)

    async def after_run(self) -> None:
        if "storage" not in self._parts.recorder.summary.waiting:
            await self._parts.study_thread.call(self._check, True)

    def _check(self, is_final: bool = False) -> None:
        """In the study's thread."""
        study = self._parts.study
        try:
            trials = study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))
        except Exception:  # the run itself tells of a storage that is out of reach
            return
        curves = list(self._pruner.main_curves(trials))
        results = [
            (c.losses[-1], _sign_of(study) * t.values[0]) for t, c in curves if c.is_complete
        ]
        if runs_against(results[:_MOST_CHECKS]):
            evidence = "the complete trials that are better by it have the worse results"
        elif worsens_with_training([curve for _, curve in curves], is_final):
            evidence = "by that measure trials only get worse as they train"
        else:
            self._pruner.is_off = False  # further trials may have spoken for it
            return
        what = "The reported value" if self._label == "report" else self._label
        self._pruner.is_off = not self._is_given
        effect = "" if self._is_given or is_final else ", and no more will be while that holds"
        self._parts.recorder.say(
            f"{what} seems to run against the objective: early stopping is to {_goal(self._sign)} "
            f"it, but {evidence}. The best trials may have been stopped{effect}. Check the "
            "direction, and search again with "
            f"--early-stop {_reversed(self._label, self._sign)}.",
            warning=True,
            topic="early stop direction",
        )


def _sign_of(study: optuna.Study) -> int:
    return -1 if study.direction == StudyDirection.MAXIMIZE else 1


def _goal(sign: int) -> str:
    return "minimize" if sign > 0 else "maximize"


def _reversed(label: str, sign: int) -> str:
    return f"{label}:{_goal(-sign)[:3]}"
