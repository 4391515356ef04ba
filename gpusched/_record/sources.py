"""The user's code: which files a command runs, their digests, and the state of their git tree."""

import hashlib
import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

LARGEST_SOURCE = 16 * 2**20

_SCRIPTS = (".py", ".sh", ".bash", ".R", ".jl", ".lua", ".pl", ".js")
_CONFIGS = (".yaml", ".yml", ".toml", ".gin", ".ini", ".cfg")
_GIT_SECONDS = 5.0
_LARGEST_SHELL_SCRIPT = 2**16  # beyond it, splitting it into words would delay each trial
_OUTPUT_OPTION = re.compile(r"-o|tee|[\w.-]*(save|(?<!drop)out|dump|write|result)(?!.*\.py)[\w.-]*")
_CONFIG_OPTION = re.compile(r"-c$|conf|cfg|param|setting")  # JSON is as often data or a result.
_PLAIN_PATH = re.compile(r"[\w ./-]+")
_SHELL_WORD = re.compile(r"""(?:^|\s)#.*|([^\s;&|<>()'"=]+|>)""")  # or a comment


def digest(*paths: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def digests(names: Iterable[str]) -> dict[str, str]:
    """By the names given. Whatever is no readable file, or too large for source, is left out."""
    found = {}
    for name in names:
        with suppress(OSError, ValueError):
            path = Path(os.path.expanduser(name))
            if path.is_file() and path.stat().st_size <= LARGEST_SOURCE:
                found[name] = digest(path)
    return found


def module_files(module: str) -> list[str]:
    stem = module.replace(".", "/")
    return [f"{stem}.py", f"{stem}/__main__.py"]


def named_in(command: Sequence[str], cwd: str = "") -> Iterator[str]:
    """The scripts and configuration files that a command may run. They need not exist.

    An argument counts as a whole, and by its words, since it may be a line for a shell.
    """
    whole = (word for word in command if " " in word and _PLAIN_PATH.fullmatch(word))
    words = [word for text in command for word in _SHELL_WORD.findall(text) if word]
    written = {word for before, word in pairwise(words) if before == ">"}
    before = ""
    for word in [*whole, *words]:
        if before == "cd":
            cwd = os.path.join(cwd, os.path.expanduser(word))
        elif before == "-m":
            yield from (os.path.join(cwd, name) for name in module_files(word))
        elif word not in written:
            path = os.path.join(cwd, os.path.expanduser(word))
            is_json = word.endswith(".json") and _CONFIG_OPTION.search(before)
            is_output = _OUTPUT_OPTION.fullmatch(before)
            is_config = (word.endswith(_CONFIGS) or is_json) and not is_output
            if is_config or word.endswith(_SCRIPTS) or ("/" in word and _shebang(path)):
                yield path
        before = word


def _shebang(path: str) -> bytes:
    """Empty unless the file is an executable script."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            with open(path, "rb") as file:
                return file.readline(256).strip() if file.read(2) == b"#!" else b""
    return b""


def run_by(command: Sequence[str], cwd: str) -> list[str]:
    """The files that a command names, and those that its shell scripts name in turn."""
    found = [*dict.fromkeys(map(os.path.normpath, named_in(command, cwd)))]
    for path in found:  # which grows
        with suppress(OSError, ValueError):
            is_shell = path.endswith((".sh", ".bash")) or _shebang(path).endswith(b"sh")
            if is_shell and os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SHELL_SCRIPT:
                names = named_in([os.fsdecode(Path(path).read_bytes())], cwd)
                called = dict.fromkeys(map(os.path.normpath, names))
                found += [name for name in called if name not in found and os.path.isfile(name)]
    return found


def git_state(folder: str) -> tuple[str | None, bool | None]:
    """The commit, and whether a tracked file differs from it. None outside a repository."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None, None
    heads = [line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid ")]
    if heads in ([], ["(initial)"]):
        return None, None
    return heads[0], any(not line.startswith(b"#") for line in lines)
