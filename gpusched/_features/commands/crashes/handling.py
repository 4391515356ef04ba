"""What a shell script does about the failure of one of its commands."""

import posixpath
import re
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import lru_cache

from gpusched._features.commands.shell import Command, Outline, outline_of

_DOES_NOTHING = ("true", ":")
_NO_WORK = ("", "break", "continue", "exit", "return", "echo", "export")

_outline = lru_cache(maxsize=32)(outline_of)


class Handling(IntEnum):
    NONE = 0
    TESTED = 1  # as by `||`, `if` or `$?`
    IGNORED = 2  # by `|| true`


def handling_in(script: str, is_it: Callable[[Command], bool]) -> Handling:
    """For the commands that `is_it` picks, and the calls of the functions that hold them."""
    outline = _outline(script)
    commands = [command for command in outline.commands if is_it(command)]
    commands += list(_calls_of_functions(commands, outline))
    return max((_handling(c, outline, script) for c in commands), default=Handling.NONE)


def is_typed_as(one: Command) -> Callable[[Command], bool]:
    return lambda command: command.words == one.words


def names_one_of(words: set[str]) -> Callable[[Command], bool]:
    """Picks the commands that have one of the words, in whichever folder and quotes."""
    wanted = set(map(_bare, words))
    return lambda command: not wanted.isdisjoint(map(_bare, command.words))


def _bare(word: str) -> str:
    return posixpath.basename(re.sub(r"""["'\\]""", "", word))


def _calls_of_functions(inner: list[Command], outline: Outline) -> Iterator[Command]:
    for name, (start, end) in outline.functions.items():
        if any(start <= command.start < end for command in inner):
            yield from filter(names_one_of({name}), outline.commands)


def _handling(command: Command, outline: Outline, script: str) -> Handling:
    def after(spans: list[tuple[int, int]]) -> list[Command]:
        """The command that follows each span that holds this one."""
        ends = [end for start, end in spans if start <= command.start < end]
        return [c for end in ends for c in _from(end, outline)[:1]]

    alternatives = after(outline.before_or)
    if any(other.name in _DOES_NOTHING for other in alternatives):
        return Handling.IGNORED
    is_condition = any(start <= command.start < end for start, end in outline.conditions)
    decides = any(other.name in _NO_WORK for other in after(outline.before_and))
    is_asked_for = any(
        other.name != "echo" and re.search(r"\$\?|PIPESTATUS", script[other.start : other.end])
        for other in _from(command.end, outline)[:3]
    )
    is_tested = alternatives or is_condition or decides or is_asked_for
    return Handling.TESTED if is_tested else Handling.NONE


def _from(position: int, outline: Outline) -> list[Command]:
    return sorted((c for c in outline.commands if c.start >= position), key=lambda c: c.start)
