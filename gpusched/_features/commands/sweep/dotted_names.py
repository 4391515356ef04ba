"""Tells from a command's scripts whether they take nested parameters as `--group.name=VALUE`.

W&B's agent passes a group as one dictionary, which such a script refuses or, worse, ignores.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpusched._record.sources import LARGEST_SOURCE, run_by

_MOST_IMPORTED = 200
_IMPORT = re.compile(rb"\n[ \t]*(?:from +(\.*)([\w.]*) +)?import +(\([^)]*|[^\n#;]*)")
_DOTTED_PARSERS = re.compile(
    r"^\s*(?:import|from) +(?:hydra|tyro|draccus|pyrallis|ml_collections|jsonargparse)\b"
    r"|\b(?:LightningCLI|from_cli|from_dotlist|merge_with_cli|merge_with_dotlist)\("
    r"|--\{[^{}\n]+\}\.",  # options that are made in a loop, as f"--{group}.{name}"
    re.MULTILINE,
)


def text_of_scripts(command: Sequence[str]) -> str:
    """Of the command, the scripts that it names, and the modules that they import from nearby."""
    texts = list(command)
    for path in _with_imported(run_by(command, os.getcwd())):
        with suppress(OSError, ValueError):
            if os.path.isfile(path) and os.path.getsize(path) <= LARGEST_SOURCE:
                texts.append(Path(path).read_text("utf-8", "replace"))
    return "\n".join(texts)


def takes_dotted_names(text: str, nested_names: Iterable[str]) -> bool:
    return bool(_DOTTED_PARSERS.search(text)) or any(f"--{name}" in text for name in nested_names)


def _with_imported(paths: Iterable[str]) -> list[str]:
    """Those files, and the modules that Python scripts import from beside them."""
    roots = {path: os.path.dirname(path) for path in paths}
    unread = [path for path in roots if path.endswith(".py")]
    asked: set[tuple[str, bytes]] = set()
    while unread and len(roots) < _MOST_IMPORTED:
        path = unread.pop()
        new = set(_imported_by(path, roots[path])) - asked
        asked |= new
        for found in (file for module in sorted(new) for file in _files_of(*module)):
            if found not in roots:
                roots[found] = roots[path]
                unread.append(found)
    return list(roots)


def _imported_by(path: str, root: str) -> Iterator[tuple[str, bytes]]:
    """Folders and dotted names. By a pattern: parsing would cost each trial many milliseconds."""
    source = b""
    with suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= LARGEST_SOURCE:
            source = Path(path).read_bytes()
    for dots, package, names in _IMPORT.findall(b"\n" + source):
        above = os.path.normpath(os.path.join(path, *[".."] * len(dots)))
        for name in re.findall(rb"(?:^|[,(])\s*([\w.]+)", names) or [b""]:
            for folder in [above] if dots else [root, os.getcwd()]:
                yield folder, package + b"." + name


def _files_of(folder: str, module: bytes) -> Iterator[str]:
    for part in filter(None, module.decode().split(".")):
        folder += f"/{part}"
        yield from filter(os.path.isfile, (f"{folder}.py", f"{folder}/__init__.py"))
        if not os.path.isdir(folder):
            return
