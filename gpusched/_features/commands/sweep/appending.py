"""Adds arguments to a sweep's command, for `gpusched retrain`."""

import os
import re
import shlex
from collections.abc import Sequence

from gpusched._model.errors import SetupError

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_PASSES_THEM_ON = re.compile(r"\$\{?[@*]")
_ENDS_A_COMMAND = re.compile(r"[|;&#\n()`<]")
# What may stand beside the one command: lines that prepare for it, and `2>&1`.
_HARMLESS = re.compile(r"^(?:(?:cd|source|\.|export|conda) [^;&|]*(?:&&|;)\s*)*|\d>&\d")


def with_arguments(words: Sequence[str], arguments: Sequence[str]) -> tuple[str, ...]:
    """Puts the arguments last. A shell's `-c` line would drop them, so they go into that line."""
    at = _shell_line(words)
    if at is None:
        return (*words, *arguments)
    if _PASSES_THEM_ON.search(line := words[at]):
        own_name = ["sh"] * (at == len(words) - 1)  # the first word after the line is $0
        return (*words, *own_name, *arguments)
    if _ENDS_A_COMMAND.search(_HARMLESS.sub("", line.strip())):
        raise SetupError(
            f"The arguments after `--` have no clear place in the sweep's shell line: {line}\n"
            'Write "$@" where they belong in a new sweep, or run the training yourself with the '
            "parameters from `gpusched best --format args`."
        )
    return (*words[:at], f"{line.rstrip()} {shlex.join(arguments)}", *words[at + 1 :])


def _shell_line(words: Sequence[str]) -> int | None:
    """Finds the word that a shell runs by its option `-c`."""
    in_shell = False
    for index, word in enumerate(words[:-1]):
        if in_shell and re.fullmatch(r"-[a-z]*c[a-z]*", word):
            return index + 1
        is_option = word.startswith("-") or words[index - 1].endswith("o")  # as in -eo pipefail
        in_shell = os.path.basename(word) in _SHELLS or (in_shell and is_option)
    return None
