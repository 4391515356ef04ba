"""Tells from a command's scripts whether they take nested parameters as `--group.name=VALUE`.

W&B's agent passes a group as one dictionary, which such a script refuses or, worse, ignores.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from gpusched._record.sources import LARGEST_SOURCE, named_in, with_imported

_DOTTED_PARSERS = re.compile(
    r"^\s*(?:import|from) +(?:hydra|tyro|draccus|pyrallis|ml_collections|jsonargparse)\b"
    r"|\b(?:LightningCLI|from_cli|from_dotlist|merge_with_cli|merge_with_dotlist)\("
    r"|--\{[^{}\n]+\}\.",  # options that are made in a loop, as f"--{group}.{name}"
    re.MULTILINE,
)


def text_of_scripts(command: Sequence[str]) -> str:
    """Of the command, the scripts that it names, and the modules that they import from nearby."""
    texts = list(command)
    for path in with_imported(os.path.abspath(os.path.expanduser(n)) for n in named_in(command)):
        with suppress(OSError, ValueError):
            if os.path.isfile(path) and os.path.getsize(path) <= LARGEST_SOURCE:
                texts.append(Path(path).read_text("utf-8", "replace"))
    return "\n".join(texts)


def takes_dotted_names(text: str, nested_names: Iterable[str]) -> bool:
    return bool(_DOTTED_PARSERS.search(text)) or any(f"--{name}" in text for name in nested_names)
