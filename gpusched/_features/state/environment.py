"""What trials assign in os.environ.

Native code and child processes read it unseen, so a trial depends on every variable except those
that it assigns before it reads them.
"""

import linecache
import os
import re
from collections import Counter
from collections.abc import Iterator
from types import FrameType, FunctionType

from gpusched._features.state.changes import Change, Op
from gpusched._features.state.log import Form
from gpusched._features.state.rules import Verdict
from gpusched._features.state.source import syntax
from gpusched._worker import environ
from gpusched._worker.objects.kinds import ITEM, MISSING
from gpusched._worker.objects.snapshot import words_in
from gpusched._worker.objects.sources import Sources, users_files

LABEL = "os.environ"
_SET_DEFAULT = type(os.environ).setdefault.__code__
_OF_ONE_ATTEMPT = re.compile(
    r"(GPUSCHED|TORCHELASTIC|SLURM)_\w+|MASTER_(ADDR|PORT)|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER)"
    r"|(LOCAL_|ROLE_|GROUP_|NODE_)?(RANK|WORLD_SIZE)"
)


class EnvironmentWatch:
    def __init__(self) -> None:
        self._read = Counter[str]()
        self._filled: set[str] = set()  # by `setdefault`, before any other use
        # For each variable: its first value, and whether it was read before it was assigned.
        self._before: dict[str, tuple[bytes | None, bool]] = {}
        self._sites: dict[str, tuple[str, int]] = {}  # of the user's own assignments
        environ.observers.append(self._observe)

    def _observe(self, name: str, writer: FrameType | None) -> None:
        if writer is None:
            self._read[name] += 1
            return
        caller = environ.caller_of_environ(writer)
        is_ours = str(caller.f_globals.get("__name__")).startswith("gpusched.")
        if isinstance(name, str) and not (is_ours or _OF_ONE_ATTEMPT.fullmatch(name)):
            if writer.f_code is _SET_DEFAULT and name not in self._before and self._read[name] == 1:
                self._filled.add(name)
            else:
                self._filled.discard(name)
            self._before.setdefault(name, (os.environb.get(os.fsencode(name)), name in self._read))
            if environ.is_set_by_user(writer):
                self._sites.setdefault(name, (caller.f_code.co_filename, caller.f_lineno))

    def close(self) -> None:
        environ.observers.remove(self._observe)

    def verdicts(self) -> Iterator[Verdict]:
        """A library's variable belongs to its state in this process, unless the script names it."""
        for name, (old, was_read) in [*self._before.items()]:
            site, is_changed = self._sites.get(name), old != os.environb.get(os.fsencode(name))
            if site and is_changed and was_read:
                yield _verdict(name, Form.FILLED if name in self._filled else Form.EXCLUSIVE, site)
            elif (site and not was_read) or (is_changed and _is_named(name)):
                yield _verdict(name, Form.ASSIGNED, site)


def changes_since(before: dict[str, str]) -> Iterator[Verdict]:
    """What has been set or removed in the script's own process."""
    for name in sorted({name for name, _ in before.items() ^ os.environ.items()}):
        if not _OF_ONE_ATTEMPT.fullmatch(name):
            yield _verdict(name, Form.EXCLUSIVE, None)


def _verdict(name: str, form: Form, site: tuple[str, int] | None) -> Verdict:
    change = Change(Op.SET, os.environ, (ITEM, name), os.environ.get(name, MISSING), None)
    return Verdict(change, form, True, site, label=f"{LABEL}[{name!r}]")


def _is_named(name: str) -> bool:
    lines = (line for file in users_files() for line in linecache.getlines(file))
    return any(f'"{name}"' in line or f"'{name}'" in line for line in lines)


def may_be_assigned_by(function: FunctionType, sources: Sources) -> bool:
    """This is a guess, and decides only whether trials are accepted in order."""
    words = set(words_in(function.__code__))
    if "environ" in words and (node := sources.function_of(function.__code__)):
        return any("environ" in syntax.text(each) for each in syntax.written_in([node]))
    return not words.isdisjoint(("environ", "load_dotenv"))
