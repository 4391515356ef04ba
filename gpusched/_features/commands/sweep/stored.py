"""How a sweep that an earlier release has stored differs from a new one.

It resumes as it was started, so that all its trials can be compared. The formats are:

0. A space file was not yet read as W&B's agent reads it.
1. A sweep without a space file was pruned unasked. The text of a script decided whether
   parameters were appended to a command that had no place for them.
2. Today's.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import optuna
from optuna.trial import FrozenTrial, TrialState

from gpusched._features.commands.sweep.document import load_document
from gpusched._features.commands.sweep.dotted_names import text_of_scripts
from gpusched._features.commands.sweep.space import Problems
from gpusched._features.commands.sweep.space_file import SpaceFile

FORMAT = 2
MARKS: dict[int, tuple[str, ...]] = {0: (), 1: ("as=agent",), FORMAT: (f"format={FORMAT}",)}


def format_of(args: Sequence[str]) -> int:
    """From the stored arguments that stand before the command."""
    return max(number for number, marks in MARKS.items() if set(marks) <= set(args))


def space_as_started(space: SpaceFile, text: str, stored_format: int) -> SpaceFile:
    """In format 0, `early_terminate` was strict only if it said so."""
    if stored_format > 0 or not space.brackets:
        return space
    strict = load_document(text, Problems())["early_terminate"].get("strict", False)
    return replace(space, brackets=replace(space.brackets, strict=strict))


def had_config(stored_format: int) -> bool:
    """Whether the command found its parameters in `wandb.config`."""
    return stored_format > 0


def appended_parameters(words: Sequence[str], stored_format: int) -> bool:
    """Whether a space file's command that has no place for the parameters got them at its end."""
    if stored_format != 1:
        return stored_format == 0
    text = text_of_scripts(words)
    return not ("wandb" in text.lower() and re.search(r"\.config\b(?!\.update\b)", text))


def default_pruner(stored_format: int, has_file: bool, is_grid: bool) -> optuna.pruners.BasePruner:
    was_pruned = not has_file and (stored_format == 0 or (stored_format == 1 and not is_grid))
    return MedianBeforeTheEnd() if was_pruned else optuna.pruners.NopPruner()


class MedianBeforeTheEnd(optuna.pruners.MedianPruner):
    """The median pruner, except at the last step that finished trials have reached."""

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        step = trial.last_step or 0
        complete = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))
        has_more = any(step < (other.last_step or 0) for other in complete)
        return has_more and super().prune(study, trial)
