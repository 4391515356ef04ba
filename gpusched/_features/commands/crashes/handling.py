"""What a shell script does about the failure of one of its commands."""

import posixpath
import re
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

from gpusched._features.commands.shell import Command, commands_run_by, operators_after, unquoted

_NO_WORK = ("", "break", "continue", "exit", "return", "echo", "export")
_EXPANDS = re.compile(r"[$`*?{~]")

_commands_of = lru_cache(maxsize=32)(commands_run_by)


class Handling(IntEnum):
    NONE = 0
    REPORTED = 1  # by `|| echo`
    TESTED = 2  # as by `||`, `if` or `$?`
    IGNORED = 3  # by `|| true`


def handling_in(script: str, program: str, arguments: Sequence[str]) -> Handling:
    """For the command that fits the arguments best. If several do, the least handling counts."""
    commands, given = _commands_of(script), set(map(_bare, arguments))
    fits = {at: _fit(command, _bare(program), given) for at, command in enumerate(commands)}
    best = max([1, *fits.values()])
    return min((_handling(commands, at) for at in fits if fits[at] == best), default=Handling.NONE)


def _fit(command: Command, program: str, given: set[str]) -> int:
    """The number of the given words that a command has, or 0 if it cannot be the one that ran."""
    words = list(map(_bare, command.words))
    variables = (at for at, word in enumerate(command.words[:3]) if "$" in word)
    place = words.index(program) if program in words else next(variables, None)
    if place is None:
        return 0
    typed = command.words[place + 1 :]
    has_others = any(_bare(word) not in given and not _EXPANDS.search(word) for word in typed)
    return 0 if has_others else len(given.intersection(words))


def _bare(word: str) -> str:
    return posixpath.basename(unquoted(word))


def _handling(commands: Sequence[Command], at: int) -> Handling:
    operators = list(operators_after(commands, at))
    alternatives = {following for operator, following in operators if operator == "||"}
    if alternatives & {"true", ":"}:
        return Handling.IGNORED
    if alternatives:
        return Handling.REPORTED if alternatives <= {"echo", "printf"} else Handling.TESTED
    decides = any(
        following in ("then", "do") or (operator == "&&" and following in _NO_WORK)
        for operator, following in operators
    )
    is_asked_for = any(
        other.name != "echo" and re.search(r"\$\?|PIPESTATUS", other.text)
        for other in commands[at + 1 : at + 5]
    )
    return Handling.TESTED if decides or is_asked_for else Handling.NONE
