"""Splits shell text into its commands and their words.

It serves to sort and refuse a job file's lines, and to see whether a script allows for a failure.
What runs is always the text as it was typed, and bash is asked where a job ends.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[[^]]*\])?\+?=(.*)", re.DOTALL | re.ASCII)
PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
LOOPS = {"for", "select", "while", "until"}

_OPENERS = {*LOOPS, "if", "case", "(", "{"}
_CLOSERS = {"done", "fi", "esac", ")", "}"}
KEYWORDS = {*_OPENERS, *_CLOSERS, "then", "elif", "else", "do", "!", "time", "function"}
_TAKE_NO_WORDS = KEYWORDS - {"for", "select"}
_LAUNCHERS = {"nohup", "setsid", "env", "command", "builtin", "nice", "stdbuf"}

_HERE_DOCUMENT = re.compile(
    r"""(?<!<)<<-?[ \t]*(['"\\]?)([\w-]+)['"]?([^\n]*)(\n.*?)??\n\t*\2$""", re.DOTALL | re.MULTILINE
)
_WORD = (
    rf"""(?:[$<>=?*+@!]{PARENTHESES}|\$\{{[^}}]*\}}|\\.|\$'(?:\\.|[^'\\])*'?|'[^']*'?|`[^`]*`?"""
    rf"""|"(?:\\.|\${PARENTHESES}|[^"\\])*"?|[^ \t\n;&|()<>])+"""
)
_TOKEN = re.compile(
    r"\\\n|#[^\n]*"
    rf"|(?P<redirection>\d*(?:[<>]+[&|]?|&>>?)(?!\()[ \t]*(?:{_WORD})?)"
    r"|(?P<end>&&|\|\||\|&|[;&|\n])(?:;&?(?:\s*\(?[^\s()]+\))?)?"  # with the next pattern of a case
    r"|(?P<function>function[ \t]+[\w.:-]+(?:[ \t]*\([ \t]*\))?|[\w.:-]+[ \t]*\([ \t]*\))"
    r"|(?P<case>case)\s+\S+\s+in\s+\(?[^()]*\)"
    rf"|(?P<word>\[\[\s.*?\s\]\]|(?=\(\(){PARENTHESES}|[()]|{_WORD})",
    re.DOTALL,
)


class Command(NamedTuple):
    """A simple command, or a keyword such as `if` or `}`."""

    words: tuple[str, ...]  # as typed, with the assignments in front
    text: str  # with its redirections
    end: str  # the operator that follows it, such as `&&`
    within: tuple[str, ...]  # the keywords that opened the blocks around it

    @property
    def arguments(self) -> tuple[str, ...]:
        """From the program on."""
        for index, word in enumerate(self.words):
            if not (ASSIGNMENT.match(word) or word in _LAUNCHERS or word.startswith("-")):
                return ("type",) if self.words[:2] == ("command", "-v") else self.words[index:]
        return () if all(map(ASSIGNMENT.match, self.words)) else self.words

    @property
    def name(self) -> str:
        """Empty if it only assigns."""
        first = next(iter(self.arguments), "")
        is_test = first.startswith(("[[", "(("))
        return first[:2] if is_test else posixpath.basename(unquoted(first)) or first


def unquoted(word: str) -> str:
    return re.sub(r"""["'\\]""", "", word)


def commands_in(script: str) -> list[Command]:
    found: list[Command] = []
    blocks: list[str] = []
    for words, text, end in _split(_without_here_documents(script)):
        if words[0] in _CLOSERS:
            del blocks[-1:]
        found.append(Command(words, text, end, tuple(blocks)))
        if words[0] in _OPENERS:
            blocks.append(words[0])
    return found


def _without_here_documents(script: str) -> str:
    """Of a document, only the variables that it reads are kept."""

    def shortened(found: re.Match[str]) -> str:
        names = [] if found[1] else re.findall(r"(?<!\\)\$\{?([A-Za-z_]\w*)", found[4] or "")
        return "<-" + "".join(f"${name}" for name in names) + found[3]

    count = 1
    while count:  # A line may begin several documents.
        script, count = _HERE_DOCUMENT.subn(shortened, script)
    return script


def _split(script: str) -> Iterator[tuple[tuple[str, ...], str, str]]:
    words: list[str] = []
    typed: list[str] = []
    for token in _TOKEN.finditer(f"{script}\n"):
        kind = token.lastgroup
        follows_keyword = words and words[0] in _TAKE_NO_WORDS and kind not in (None, "redirection")
        if typed and (kind == "end" or follows_keyword or token[0] == ")"):
            yield tuple(words or [":"]), " ".join(typed), token["end"] or ""
            words, typed = [], []
        if kind == "function":
            words += ["function", token[0].strip("() \t").split()[-1]]
        elif kind in ("word", "case"):
            words.append(token[kind])
        if kind not in (None, "end"):
            typed.append(token[0])


def operators_after(commands: Sequence[Command], index: int) -> Iterator[tuple[str, str]]:
    """The operators that apply to a command or a block around it, and what follows each."""
    depth, is_joined = len(commands[index].within), True
    for at in range(index, len(commands)):
        command = commands[at]
        if len(command.within) < depth:
            depth, is_joined = len(command.within), True
        if is_joined and len(command.within) == depth and command.name not in _OPENERS:
            yield command.end, next((c.name for c in commands[at + 1 : at + 2]), "")
            is_joined = command.end in ("", "|", "|&", "&&", "||")
        if not (is_joined or depth):
            return


def in_background(commands: Sequence[Command]) -> list[Command]:
    return [
        command
        for index, command in enumerate(commands)
        if any(operator == "&" for operator, _ in operators_after(commands, index))
    ]


def split_off_functions(
    commands: Sequence[Command],
) -> tuple[dict[str, list[Command]], list[Command]]:
    """The body of each function that the commands define, and the other commands."""
    bodies: dict[str, list[Command]] = {}
    others: list[Command] = []
    into, depth = others, 0
    for command in commands:
        if command.name == "function" and into is others:
            into = bodies[command.words[-1]] = []
            depth = len(command.within)
            continue
        into.append(command)
        if command.name in _CLOSERS and len(command.within) == depth:
            into = others
    return bodies, others


def with_calls_expanded(
    commands: Sequence[Command], functions: Mapping[str, Sequence[Command]]
) -> list[Command]:
    """Puts a function's body in the place of each call."""
    expanded = []
    for call in commands:
        if body := functions.get(call.name):
            others = {name: each for name, each in functions.items() if name != call.name}
            inner = with_calls_expanded([*body[:-1], body[-1]._replace(end=call.end)], others)
            expanded += [c._replace(within=(*call.within, *c.within)) for c in inner]
        else:
            expanded.append(call)
    return expanded


def commands_run_by(script: str) -> list[Command]:
    functions, others = split_off_functions(commands_in(script))
    return with_calls_expanded(others, functions)
