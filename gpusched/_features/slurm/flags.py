"""The flags that send a study to Slurm."""

import itertools
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpusched._model.errors import SetupError
from gpusched._model.settings import option, options_of, parse_options
from gpusched._model.units import parse_count

_RESERVED = {
    "--slurm-nodes sets the number of jobs, and each is one task on one node": (
        "-a --array -N --nodes -n --ntasks --ntasks-per-node --ntasks-per-gpu"
    ),
    "gpusched writes the script and follows the jobs": "--wrap -W --wait --test-only -Q --quiet",
    "gpusched asks for its own signal; --grace sets how early it comes": "--signal",
    "set SLURM_CLUSTERS instead, so that every command finds the jobs": "-M --clusters",
}


def _option(word: str) -> str:
    return word.partition("=")[0] if word.startswith("--") else word[:2]


def _sbatch_words(text: str) -> tuple[str, ...]:
    try:
        words = tuple(shlex.split(text))
    except ValueError as reason:
        raise ValueError(str(reason).replace("No closing", "has no closing")) from None
    if not words or not words[0].startswith("-"):
        raise ValueError("is no sbatch option; write it as in --sbatch '--partition=gpu'")
    for before, word in itertools.pairwise(words):  # sbatch would take it for the script's name
        if not word.startswith("-") and not re.fullmatch(r"-\w|--[\w-]+", before):
            raise ValueError(f"has {word!r}, which is neither an option nor an option's value")
    if any(re.search(r"[\x00-\x1f]", word) for word in words):
        raise ValueError("holds a line break or another control character")
    for why, names in _RESERVED.items():
        if taken := {*map(_option, words)} & {*names.split()}:
            raise ValueError(f"cannot have {min(taken)}: {why}")
    return words


# fmt: off
@dataclass(frozen=True)
class SlurmFlags:
    slurm_nodes: int = option(
        0, partial(parse_count, most=500), "--slurm-nodes", "N",
        "Run the study as N Slurm jobs, each with --gpus GPUs.")
    sbatch: tuple[tuple[str, ...], ...] = option(
        (), _sbatch_words, "--sbatch", "OPTIONS",
        "Further sbatch options, as '-p gpu -t 4:00:00'.", repeatable=True)
    slurm_setup: tuple[str, ...] = option(
        (), str, "--slurm-setup", "COMMAND",
        "A shell command for each job to run first, as 'module load x'.", repeatable=True)
    slurm_python: str | None = option(
        None, str, "--slurm-python", "PATH", "The nodes' interpreter (default: this one).")
    slurm_print: bool = option(
        False, bool, "--slurm-print", "", "Print the job script, and submit nothing.")
    slurm_detach: bool = option(
        False, bool, "--slurm-detach", "", "Return once the jobs are submitted.")

    def has_option(self, names: str) -> bool:
        return any(_option(word) in names.split() for words in self.sbatch for word in words)
# fmt: on


SLURM_OPTIONS = options_of(SlurmFlags)


def parse_slurm_flags(flags: Mapping[str, Any]) -> SlurmFlags:
    if "slurm_nodes" not in flags:
        given = next(row.flag for name, row in SLURM_OPTIONS.items() if name in flags)
        raise SetupError(f"{given} needs --slurm-nodes N.")
    return SlurmFlags(**parse_options(SLURM_OPTIONS, flags))
