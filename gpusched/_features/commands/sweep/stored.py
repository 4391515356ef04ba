"""How a sweep that an earlier release has stored differs from a new one.

It resumes as it was started, so that all its trials can be compared. The formats are:

0. A space file was not yet read as W&B's agent reads it.
1. A sweep without a space file was pruned unasked. The text of the scripts decided whether
   parameters were appended to a command that had no place for them, and whether nested ones
   had dotted names.
2. Today's.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState

from gpusched._features.commands.sweep.document import load_document
from gpusched._features.commands.sweep.space import Problems
from gpusched._features.commands.sweep.space_file import SpaceFile
from gpusched._record.folder import RunFolder

FORMAT = 2
MARKS: dict[int, tuple[str, ...]] = {0: (), 1: ("as=agent",), FORMAT: (f"format={FORMAT}",)}
_DOTTED_PARSERS = re.compile(
    r"^\s*(?:import|from) +(?:hydra|tyro|draccus|pyrallis|ml_collections|jsonargparse)\b"
    r"|\b(?:LightningCLI|from_cli|from_dotlist|merge_with_cli|merge_with_dotlist)\("
    r"|--\{[^{}\n]+\}\.",
    re.MULTILINE,
)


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


def text_of_scripts(root: RunFolder | None, stored_format: int) -> str:
    """Of the files that the first trial of a sweep in format 1 ran."""
    texts = []
    if root and stored_format == 1:
        run = root.summary()
        for path in run.sources_of(0).keys() - run.inputs:
            with suppress(OSError):
                texts.append(Path(path).read_text("utf-8", "replace"))
    return "\n".join(texts)


def appended_parameters(scripts: str, stored_format: int) -> bool:
    """Whether a space file's command that has no place for the parameters got them at its end."""
    reads_config = "wandb" in scripts.lower() and re.search(r"\.config\b(?!\.update\b)", scripts)
    return stored_format == 0 or (stored_format == 1 and not reads_config)


def had_dotted_names(scripts: str, nested_names: Iterable[str], stored_format: int) -> bool:
    is_named = any(f"--{name}" in scripts for name in nested_names)
    return stored_format == 1 and (is_named or bool(_DOTTED_PARSERS.search(scripts)))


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
