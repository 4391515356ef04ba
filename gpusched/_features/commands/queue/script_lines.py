"""Sorts the commands of a job file into jobs and setup lines, by the first word of each part.

Every job gets a shell of its own. A command that cannot mean there what it means in a script
raises ValueError.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from gpusched._features.commands.shell import (
    ASSIGNMENT,
    KEYWORDS,
    PARENTHESES,
    Command,
    commands_in,
    split_off_functions,
    unquoted,
    with_calls_expanded,
)

Role = Literal["job", "setup", "wait", "job after wait"]

TESTS = {"[", "[[", "test", "type", "which", "(("}

_LOCALS = {"declare", "typeset", "local"}
_ASSIGNERS = {"", "export", "readonly", *_LOCALS}
_SETTERS = {
    *(*_ASSIGNERS, "unset", "cd", "pushd", "popd", "source", ".", "set", "shopt", "ulimit"),
    *("umask", "alias", "unalias", "let", "mapfile", "readarray", "deactivate", "workon", "ml"),
}
_ACTIVATORS = {"conda", "mamba", "micromamba", "pyenv", "spack", "module", "nvm"}
_SETS_BY_ARGUMENTS = re.compile(
    rf"({'|'.join(_ACTIVATORS)})( -\S+)* (env )?((de)?activate|shell|(un)?load|add|rm|purge"
    r"|(un)?use|swap|switch|restore|reset)( |$)"
    r"|eval ((\$\(|`).*(hook|init|env|activate|load)|(export [^;&|]*|\w+=\S*)$)"
    r"|: .*\$\{\w+:?=|printf -v|\(\(.*(\+\+|--|[^<>=!]=[^=])"
)
_HARMLESS = {*TESTS, "echo", "printf", "true", "false", ":", "exit", "return", "mkdir"}
# Their output is the same whenever a job asks.
_STEADY = {
    *(*_ACTIVATORS, *_HARMLESS, *KEYWORDS, ""),
    *("pwd", "cd", "dirname", "basename", "realpath", "readlink", "seq", "expr", "bc", "nproc"),
    *("whoami", "id", "uname", "hostname", "cat", "tr", "cut", "sed", "awk", "grep", "head"),
    *("tail", "git", "poetry", "pixi", "direnv", "xargs"),
}
_UNSTEADY = {"RANDOM", "SRANDOM", "SECONDS", "EPOCHSECONDS", "EPOCHREALTIME", "BASHPID", "$"}
_QUOTED = re.compile(r"""\\.|'[^']*'|("(?:\\.|(?!\$\()[^"\\])*")""", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:\{[#!](?=\w)|\{)?([A-Za-z_]\w*|\d(?!:?-[^{}]*\})|[?!$@*#])", re.ASCII)
_BINDS = re.compile(r"\$\{(\w+):?=|^(?:for|select|printf -v)[ (]+(\w+)")
_DIGITS = re.compile(r"(\$\{?\w+|\b\w+=|exit \d+|^\w+)|\d+")  # but for those that matter here
_TYPOGRAPHY = re.compile(r"(?:^|(?<==))[“”„\u2018\u2019]|^[\u2013—\u2212]\w|[\x1b\xa0\u202f\u200b]")

OF_NOTE = {*_SETTERS, *_ACTIVATORS, "eval", "exec", "exit", "wait", "trap", "read", "tmux"}
OF_NOTE |= {"screen", "command", "builtin", "printf"}


class ScriptLines:
    """Takes a file's commands in order."""

    def __init__(self, environment: Collection[str]) -> None:
        self._known = set(environment)
        self._set_in_a_job: dict[str, int] = {}
        self._jobs: set[str] = set()  # without their numbers, which is how long lists differ
        self.functions: dict[str, list[Command]] = {}
        self.no_job_may_follow: tuple[int, str] | None = None  # the line, and why

    def role(self, text: str, line: int) -> Role:
        if (key := _DIGITS.sub(lambda found: found[1] or "0", text)) in self._jobs:
            return "job"
        names = len(self._set_in_a_job)
        role = self._role(text, line)
        if role == "setup" or len(self._set_in_a_job) > names:
            self._jobs.clear()
        if role == "job":
            self._jobs.add(key)
        return role

    def _role(self, text: str, line: int) -> Role:
        typed = commands_in(text)
        _check_typing(typed)
        functions, typed = split_off_functions(typed)
        self.functions |= {name: _as_called(body) for name, body in functions.items()}
        run = with_calls_expanded(typed, self.functions)
        steps = [command for command in run if command.name not in KEYWORDS]
        waits = bool(steps) and steps[0].name == "wait"
        if waits and {step.name for step in steps} <= {"wait", "true", ":", "exit"}:
            return "wait"
        assigned = _assigned([*typed, *run])
        self._check_reads(typed, assigned)
        if not typed or _is_setup(text, run, steps):
            _check_steady(run)
            self._known |= assigned
            return "setup"
        if why := _effect_on_later_lines(steps):
            self.no_job_may_follow = self.no_job_may_follow or (line, why)
        self._set_in_a_job |= dict.fromkeys(_assigned(typed), line)
        return "job after wait" if waits else "job"

    def _check_reads(self, typed: Sequence[Command], assigned: set[str]) -> None:
        steps = [command for command in typed if command.name not in KEYWORDS]
        has_background = any(command.end == "&" for command in typed)
        has_arguments = any(command.name == "set" for command in typed)
        for command in typed:
            for name in _variables_read(command):
                is_last_status = name in ("?", "PIPESTATUS") and command in steps[:1]
                if is_last_status or (name == "!" and not has_background):
                    raise ValueError(
                        f"${name} would not tell of the line above, which is a job with a shell of "
                        "its own. Put both lines between { and }"
                    )
                if name in ("0", "BASH_SOURCE") or (name in "123456789@*#" and not has_arguments):
                    raise ValueError(
                        f"a job file has no ${name}, as it is not run as a script. Write the value "
                        "out, or use an environment variable"
                    )
                if name in self._set_in_a_job and name not in self._known | assigned:
                    raise ValueError(
                        f"${name} is set inside the job on line {self._set_in_a_job[name]}, which "
                        "has a shell of its own. Set it on a line by itself, or put both between "
                        "{ and }"
                    )


def _as_called(body: Sequence[Command]) -> list[Command]:
    """A function's body, in which only what is meant to outlast the call sets anything."""
    works = any(_may_be_work(c) and c.name not in (*KEYWORDS, *_HARMLESS) for c in body)

    def renamed(command: Command) -> Command:
        if command.name in _LOCALS or (works and not command.name):
            return command._replace(words=("true",))
        is_script = _sets_state(command) and _may_be_work(command)
        return command._replace(words=("bash",)) if is_script else command

    return list(map(renamed, body))


def _without_literals(command: Command) -> str:
    return _QUOTED.sub(lambda found: re.sub(r"\\.", "", found[1] or ""), command.text)


def _variables_read(command: Command) -> list[str]:
    text = _without_literals(command)
    sums = " ".join(re.findall(r"\$\(\((.*?)\)\)", text))
    return [*_VARIABLE.findall(text), *re.findall(r"\b[A-Za-z_]\w*", sums)]


def _check_typing(commands: Sequence[Command]) -> None:
    if commands and commands[0].words[0].startswith("-"):
        raise ValueError(
            "it begins with an option. To continue a command, end the line above in a backslash, "
            "with no space or comment after it"
        )
    for command in commands:
        for word in () if command.text.isascii() and command.text.isprintable() else command.words:
            if odd := _TYPOGRAPHY.search(_QUOTED.sub("x", word)):
                raise ValueError(
                    f"bash takes {odd[0][0]!r} (U+{ord(odd[0][0]):04X}) for a letter. Remove it, "
                    "type a plain quote, hyphen or space, or put it in quotes"
                )
        if re.match(r"tmux new|screen (-S \S+ |-[Lm] )*-[a-zA-Z]*d", _plainly(command)):
            raise ValueError(
                f"{command.name} would take the work out of the job, which would end at once. "
                f"Write the command itself, and start gpusched under {command.name}"
            )


def _plainly(command: Command) -> str:
    first = () if command.name == "((" else (command.name,)
    return unquoted(" ".join([*first, *command.arguments[len(first) :]]))


def _sets_state(command: Command) -> bool:
    sets = command.name in _SETTERS or _SETS_BY_ARGUMENTS.match(_plainly(command))
    return bool(sets) and "(" not in command.within


def _may_be_work(command: Command) -> bool:
    is_script = command.name in ("source", ".") and "activate" not in command.text
    return is_script or not _sets_state(command)


def _is_setup(text: str, run: Sequence[Command], steps: Sequence[Command]) -> bool:
    if any(command.end == "&" for command in run):
        return False
    if not all(_sets_state(step) or step.name in _HARMLESS for step in steps):
        return False
    is_block = text.startswith(("if", "case"))
    if not (setters := [step for step in steps if _sets_state(step)]):
        return is_block and "\n" in text and any(step.name == "exit" for step in steps)  # a check
    last = setters[-1]
    writes = any(re.search(r">(?!&| ?/dev/null)", step.text) for step in steps)
    is_lasting = bool(last.name) and not (_may_be_work(last) or writes)
    return is_block or last is steps[-1] or last.end == "||" or is_lasting


def _check_steady(commands: Sequence[Command]) -> None:
    for command in commands:
        read = (f"${name}" for name in _variables_read(command) if name in _UNSTEADY)
        run = (name for name in _substituted_programs(command) if name not in _STEADY)
        if changing := next(run, None) or next(read, None):
            raise ValueError(
                f"each job runs this line anew, and {changing} may give each another value. Export "
                "the variable before you start gpusched, or set it on the line of the job that "
                "uses it"
            )


def _substituted_programs(command: Command) -> Iterator[str]:
    for found in re.findall(rf"[$<](?!\(\(){PARENTHESES}|`[^`]*`", _without_literals(command)):
        for inner in commands_in(found.lstrip("$<")[1:-1]):
            yield inner.name
            yield from _substituted_programs(inner)


def _effect_on_later_lines(steps: Sequence[Command]) -> str | None:
    if not steps:
        return None
    names, last = [step.name for step in steps], steps[-1]
    if set(names) <= {*TESTS, "exit"} and last.words in (("exit",), ("exit", "0")):
        return "`exit` would end one job, and not the file. Remove it, or the lines below it"
    if set(names) <= {"trap", "read"} or (names == ["exec"] and len(last.words) == 1):
        return f"`{names[0]}` would not act on the lines below, as each job has a shell of its own"
    undoes = names.count(last.name) > 1 or last.name in ("popd", "deactivate", "unset")
    if _may_be_work(last) or undoes or set(last.within) - {"{"} or "$?" in last.text:
        return None
    return (
        f"`{last.text}` ends a job, and so would not act on the lines below. Put it on a line by "
        "itself"
    )


def _assigned(commands: Sequence[Command]) -> set[str]:
    names = {"".join(found) for command in commands for found in _BINDS.findall(command.text)}
    for command in commands:
        if command.name in _ASSIGNERS:
            names.update(found[1] for found in map(ASSIGNMENT.match, command.words) if found)
        elif command.name in ("read", "mapfile", "readarray"):
            names.update(command.arguments[1:])
    return names
