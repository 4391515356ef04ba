"""What each command of a job file is for, given that every job gets a shell of its own.

A command that cannot mean there what it means in a script raises ValueError.
"""

import re
from collections.abc import Collection
from typing import Literal

from gpusched._features.commands.shell import (
    ASSIGNMENT,
    Command,
    Outline,
    outline_of,
    unquoted,
)

Role = Literal["job", "setup", "wait", "job after wait"]

DECLARATIONS = {"export", "declare", "typeset", "readonly", "local"}
TESTS = {"[", "[[", "test", "type", "which", "(("}

_SETTERS = {
    *DECLARATIONS,
    *("", "unset", "cd", "pushd", "popd", "source", ".", "set", "shopt", "ulimit", "umask"),
    *("alias", "unalias", "let", "mapfile", "readarray", "deactivate", "workon", "ml"),
}
_ACTIVATORS = {"conda", "mamba", "micromamba", "pyenv", "spack", "module", "nvm"}
_ACTIVATIONS = {
    *("activate", "deactivate", "shell", "env", "load", "unload", "add", "rm", "purge"),
    *("use", "unuse", "swap", "switch", "restore", "reset"),
}
_HARMLESS = {*TESTS, "echo", "printf", "true", "false", ":", "exit", "return", "mkdir"}
# Their output is the same whenever a job asks.
_STEADY = {
    *_ACTIVATORS,
    *_HARMLESS,
    *("pwd", "cd", "dirname", "basename", "realpath", "readlink", "seq", "expr", "bc", "nproc"),
    *("whoami", "id", "uname", "hostname", "cat", "tr", "cut", "sed", "awk", "grep", "head"),
    *("tail", "git", "poetry", "pixi", "direnv", "xargs"),
}
_UNSTEADY = {"RANDOM", "SRANDOM", "SECONDS", "EPOCHSECONDS", "EPOCHREALTIME", "BASHPID", "$"}
_DEFAULT = re.compile(r"\$\{(\w+):?=")  # as in `: ${EPOCHS:=9}`
_DIGITS = re.compile(r"(\$\{?\w+|\b\w+=|exit \d+)|\d+")  # but for those that matter here
_TYPOGRAPHY = re.compile(r"(?:^|(?<==))[“”„\u2018\u2019]|^[\u2013—\u2212]\w|[\x1b\xa0\u202f\u200b]")

OF_NOTE = {*_SETTERS, *_ACTIVATORS, "eval", "exec", "exit", "wait", "trap", "read", "tmux"}
OF_NOTE |= {"screen", "command", "builtin", "printf"}


class ScriptLines:
    """Takes a file's commands in order."""

    def __init__(self, environment: Collection[str]) -> None:
        self._known = set(environment)
        self._set_in_a_job: dict[str, int] = {}
        self._jobs: set[str] = set()  # without their numbers, which is how long lists differ
        self.setting_functions: set[str] = set()  # they do nothing but set up the shell
        self.mixed_functions: set[str] = set()  # they work, and then set something
        self.no_job_may_follow: tuple[int, str] | None = None  # the line, and why

    def role(self, text: str, line: int) -> Role:
        if (key := _DIGITS.sub(lambda found: found[1] or "0", text)) in self._jobs:
            return "job"
        names = len(self._set_in_a_job)
        role = self._role(text, outline_of(text), line)
        if len(self._set_in_a_job) > names:
            self._jobs.clear()
        if role == "job":
            self._jobs.add(key)
        return role

    def _role(self, text: str, outline: Outline, line: int) -> Role:
        own = [command for command in outline.commands if command.scope in ("shell", "subshell")]
        _check_typing(outline, own)
        self._note_functions(outline)
        if own and own[-1].name in self.mixed_functions and own[-1].scope == "shell":
            self._bar(
                line,
                f"`{own[-1].name}` is a job with a shell of its own, so what it sets last would "
                "not act on the lines below. Set that on a line by itself",
            )
        own = [
            c._replace(words=("export",)) if c.name in self.setting_functions else c for c in own
        ]
        waits = bool(own) and own[0].name == "wait"
        if waits and {command.name for command in own} <= {"wait", "true", ":", "exit"}:
            return "wait"
        self._check_reads(outline, own)
        if _is_setup(text, outline, own):
            _check_steady(outline)
            self._known |= _assigned(outline)
            return "setup"
        if why := _effect_on_later_lines(text, outline, own):
            self._bar(line, why)
        self._set_in_a_job |= dict.fromkeys(_assigned(outline), line)
        return "job after wait" if waits else "job"

    def _note_functions(self, outline: Outline) -> None:
        for name, (start, end) in outline.functions.items():
            body = [c._replace(scope="shell") for c in outline.within(start, end)]
            steps = [c for c in body if c.name not in _HARMLESS or _sets_state(c)]
            lasting = [c for c in steps if self._outlasts_function(c)]
            self.setting_functions.discard(name)
            self.mixed_functions.discard(name)
            if not lasting:
                continue
            last, prints = steps[-1], any(c.name in ("echo", "printf") for c in body)
            if not prints and all(c in lasting or c.name == "local" for c in steps):
                self.setting_functions.add(name)
            elif last in lasting and last.name and not _undoes(last, body):
                self.mixed_functions.add(name)

    def _outlasts_function(self, command: Command) -> bool:
        if command.name in ("source", "."):  # may be the work itself
            return "activate" in " ".join(command.words)
        is_local = command.name in ("local", "declare", "typeset")
        return command.name in self.setting_functions or (_sets_state(command) and not is_local)

    def _bar(self, line: int, why: str) -> None:
        self.no_job_may_follow = self.no_job_may_follow or (line, why)

    def _check_reads(self, outline: Outline, own: list[Command]) -> None:
        for name, at in outline.variables:
            is_first = not any(command.end <= at for command in own)
            if (name in ("?", "PIPESTATUS") and is_first and own) or (
                name == "!" and not outline.backgrounds
            ):
                raise ValueError(
                    f"${name} would not tell of the line above, which is a job with a shell of "
                    "its own. Put both lines between { and }"
                )
            if name in ("0", "BASH_SOURCE") or (
                (name.isdigit() or name in "@*#") and not _has_arguments(outline, own, at)
            ):
                raise ValueError(
                    f"a job file has no ${name}, as it is not run as a script. Write the value "
                    "out, or use an environment variable"
                )
            if name in self._set_in_a_job and name not in self._known | _assigned(outline):
                raise ValueError(
                    f"${name} is set inside the job on line {self._set_in_a_job[name]}, which has "
                    "a shell of its own. Set it on a line by itself, or put both between { and }"
                )


def _has_arguments(outline: Outline, own: list[Command], at: int) -> bool:
    has_default = any(re.search(r"\$\{\d:?-", word) for c in own for word in c.words)
    return has_default or any(c.name == "set" and c.end <= at for c in outline.commands)


def _check_typing(outline: Outline, own: list[Command]) -> None:
    for piece, _ in outline.unquoted:
        if odd := _TYPOGRAPHY.search(piece):
            raise ValueError(
                f"bash takes {odd[0][0]!r} (U+{ord(odd[0][0]):04X}) for a letter. Remove it, "
                "type a plain quote, hyphen or space, or put it in quotes"
            )
    if own and own[0].words[0].startswith("-"):
        raise ValueError(
            "it begins with an option. To continue a command, end the line above in a backslash, "
            "with no space or comment after it"
        )
    for command in own:
        options = " ".join(command.arguments[1:])
        if (command.name == "tmux" and options.startswith("new")) or (
            command.name == "screen" and re.match(r"(-S \S+ |-[Lm] )*-[a-zA-Z]*d", options)
        ):
            raise ValueError(
                f"{command.name} would take the work out of the job, which would end at once. "
                f"Write the command itself, and start gpusched under {command.name}"
            )


def _sets_state(command: Command) -> bool:
    rest = [unquoted(word) for word in command.arguments[1:] if not word.startswith("-")]
    if command.scope != "shell":
        return False
    if command.name in _ACTIVATORS:
        is_env_tool = rest[:1] == ["env"] and rest[1:2] != ["activate"]  # as in `conda env create`
        return bool(_ACTIVATIONS.intersection(rest[:1])) and not is_env_tool
    if command.name == "eval":
        inner = outline_of(" ".join(rest)).commands
        if inner and all(_sets_state(c) and c.name not in ("source", ".") for c in inner):
            return True
        return any(re.match(r"(\$\(|`).*(hook|init|env|activate|load)", word) for word in rest)
    if command.name == ":":
        return any(map(_DEFAULT.search, command.words))
    if command.name == "printf":
        return command.arguments[1:2] == ("-v",)
    if command.name == "((":
        return bool(re.search(r"\+\+|--|(?<![<>=!])=(?!=)", command.words[1]))
    return command.name in _SETTERS


def _is_setup(text: str, outline: Outline, own: list[Command]) -> bool:
    if outline.backgrounds and not outline.functions:
        return False
    if not all(_sets_state(command) or command.name in _HARMLESS for command in own):
        return False
    if not own:
        return bool(outline.functions)
    is_block = text.startswith(("if", "case"))
    if not any(map(_sets_state, own)):  # a check that the lines below rely on
        return is_block and "\n" in text and any(command.name == "exit" for command in own)
    last = max(command.end for command in own if _sets_state(command))
    return is_block or _sets_state(own[-1]) or text[last:].lstrip().startswith("||")


def _check_steady(outline: Outline) -> None:
    run = [c.name for c in outline.commands if c.scope == "substitution" and c.name not in _STEADY]
    read = [
        f"${name}"
        for name, at in outline.variables
        if name in _UNSTEADY
        and not any(start <= at < end for start, end in outline.functions.values())
    ]
    if changing := next(filter(None, [*run, *read]), None):
        raise ValueError(
            f"each job runs this line anew, and {changing} may give each another value. Export "
            "the variable before you start gpusched, or set it on the line of the job that uses it"
        )


def _effect_on_later_lines(text: str, outline: Outline, own: list[Command]) -> str | None:
    names = [command.name for command in own]
    if not own:
        return None
    if set(names) <= {*TESTS, "exit"} and own[-1].words in (("exit",), ("exit", "0")):
        return "`exit` would end one job, and not the file. Remove it, or the lines below it"
    if set(names) <= {"trap", "read"} or (names == ["exec"] and len(own[0].words) == 1):
        return f"`{names[0]}` would not act on the lines below, as each job has a shell of its own"
    last = own[-1]
    is_inner = text[last.end :].lstrip(" ;\n").startswith(("done", "fi", "esac", "|"))
    keeps_status = any(name == "?" and at >= last.start for name, at in outline.variables)
    may_be_work = last.name in ("source", ".") and "activate" not in text[last.start :]
    if _sets_state(last) and not (_undoes(last, own) or is_inner or keeps_status or may_be_work):
        return (
            f"`{text[last.start : last.end].strip()}` ends a job, and so would not act on the "
            "lines below. Put it on a line by itself"
        )
    return None


def _undoes(last: Command, commands: list[Command]) -> bool:
    is_repeated = sum(command.name == last.name for command in commands) > 1
    return is_repeated or last.name in ("popd", "deactivate", "unset")


def _assigned(outline: Outline) -> set[str]:
    names = set(outline.bound)
    for command in outline.commands:
        if command.name in ("", *DECLARATIONS):
            names.update(found[1] for found in map(ASSIGNMENT.match, command.words) if found)
        elif command.name in ("read", "mapfile", "readarray"):
            names.update(command.arguments[1:])
        elif command.name == ":":
            names.update(_DEFAULT.findall(" ".join(command.words)))
        elif command.arguments[:2] == ("printf", "-v"):
            names.update(command.arguments[2:3])
    return names
