"""An outline of shell text: the commands that it runs, tests and puts in the background.

It serves to sort and refuse a job file's lines, and to see whether a script allows for a failure.
What runs is always the text as it was typed. Text that bash would refuse gives an outline too.
"""

import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Scope = Literal["shell", "subshell", "substitution", "function"]

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[[^]]*\])?\+?=(.*)", re.DOTALL | re.ASCII)

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_TOKEN = re.compile(r";;&|;;|;&|&&|\|\||\|&|\(\(|&(?!>)|[;|()\n]|[^ \t\n;&|()]+|&|")
_REDIRECTION = re.compile(r"(?:\d+|\{\w+\})?(<<<|<<-|<<|>>|>\||[<>]&|<>|&>>?|[<>](?!\())")
_ORDINARY = re.compile(r"""[^ \t\n;&|()<>'"`$\\]+""")
_VARIABLE = re.compile(r"\$(?:\{[#!](?=\w)|\{)?([A-Za-z_]\w*|[\d?!$@*#])", re.ASCII)
_QUOTED = re.compile(r"""'[^']*'?|\$'(?:\\.|[^'\\])*'?""", re.DOTALL)
_BACKTICKS = re.compile(r"`((?:\\.|[^`\\])*)`?", re.DOTALL)
_FUNCTION = re.compile(r"function[ \t]+([^\s(]+)(?:[ \t]*\([ \t]*\))?|([\w.:-]+)[ \t]*\([ \t]*\)")
_SEPARATORS = {"\n", ";", "&", "&&", "||", "|", "|&", ")", ";;", ";&", ";;&"}
_ENDS = {"if": "fi", "while": "done", "until": "done", "for": "done", "select": "done", "{": "}"}
_CLOSERS = {"fi", "done", "esac", "}", "then", "do", "else", "elif"}
_LAUNCHERS = {"nohup", "setsid", "env", "command", "builtin", "nice", "stdbuf"}


class Command(NamedTuple):
    """A simple command. `[[` and `((` count as such."""

    words: tuple[str, ...]  # as typed, with the assignments in front
    scope: Scope
    start: int
    end: int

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
        return next((posixpath.basename(unquoted(word)) or word for word in self.arguments), "")


@dataclass
class Outline:
    commands: list[Command] = field(default_factory=list)  # each after those that it holds
    before_or: list[tuple[int, int]] = field(default_factory=list)
    before_and: list[tuple[int, int]] = field(default_factory=list)
    conditions: list[tuple[int, int]] = field(default_factory=list)  # of `if`, `while` and `until`
    loops: list[tuple[int, int]] = field(default_factory=list)
    backgrounds: list[tuple[int, int]] = field(default_factory=list)  # each ends with its `&`
    variables: list[tuple[str, int]] = field(default_factory=list)  # that are read, and where
    bound: set[str] = field(default_factory=set)  # by a loop
    functions: dict[str, tuple[int, int]] = field(default_factory=dict)
    unquoted: list[tuple[str, int]] = field(default_factory=list)  # pieces of words

    def within(self, start: int, end: int) -> list[Command]:
        return [command for command in self.commands if start <= command.start < end]


def unquoted(word: str) -> str:
    return re.sub(r"""["'\\]""", "", word)


def outline_of(text: str) -> Outline:
    reader = _Reader(text)
    with suppress(RecursionError):
        reader.sequence("shell")
    return reader.found


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._documents: list[tuple[str, bool]] = []  # here-documents that begin on the next line
        self.found = Outline()

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _is_at(self, *texts: str) -> bool:
        return self._text.startswith(texts, self._at)

    def _peek(self) -> str:
        self._take(_BLANKS)
        match = _TOKEN.match(self._text, self._at)
        return match[0] if match else ""

    def _skip(self) -> str:
        token = self._peek()
        self._at += len(token)
        while token == "\n" and self._documents:
            delimiter, strips_tabs = self._documents.pop(0)
            line = ("\t*" if strips_tabs else "") + re.escape(unquoted(delimiter))
            last = re.compile(f"^{line}$\n?|\\Z", re.MULTILINE).search(self._text, self._at)
            assert last
            if delimiter == unquoted(delimiter):
                read = _VARIABLE.finditer(self._text, self._at, last.start())
                self.found.variables += [(m[1], m.start()) for m in read if m[1].isidentifier()]
            self._at = last.end()
        return token

    def sequence(self, scope: Scope, *ends: str) -> str:
        """Reads up to and with one of `ends`, and returns that."""
        begun, before, condition = self._at, "", self._at
        found = self.found
        spans = {"&": found.backgrounds, "||": found.before_or, "&&": found.before_and}
        while (token := self._peek()) and token not in ends:
            if token in _SEPARATORS or token in ("then", "else", "elif", "do", "!", "time"):
                self._skip()
                if token in spans:
                    spans[token].append((begun, self._at))
                elif token in ("then", "do"):
                    found.conditions.append((condition, self._at))
                elif token == "elif":
                    condition = self._at
                if token == "time" and self._peek() == "-p":
                    self._skip()
                before = before if token == "\n" else token
                continue
            if before not in ("&&", "||", "|", "|&"):
                begun = self._at
            self._command(scope)
            before = ""
        self._at += len(token)
        return token

    def _command(self, scope: Scope) -> None:
        token, start = self._peek(), self._at
        if token == "((":
            self._balanced("()", scope)
            self._add(["((", self._text[start + 2 : self._at - 2]], scope, start)
        elif token == "(":
            self._skip()
            self.sequence("subshell" if scope == "shell" else scope, ")")
        elif token == "[[":
            self._words_until("]]", scope)
            self._add(["[["], scope, start)
        elif token == "case":
            self._case(scope)
        elif token in _ENDS:
            self._skip()
            if token in ("for", "select"):
                self.found.bound.update(re.findall(r"\w+", self._text[self._at : start + 80])[:1])
                if self._peek() == "((":
                    self._balanced("()", scope)
                self._words_until("do", scope)
            self.sequence(scope, _ENDS[token])
            if _ENDS[token] == "done":
                self.found.loops.append((start, self._at))
        elif head := self._take(_FUNCTION):
            while self._peek() == "\n":
                self._skip()
            self._command("function")
            self.found.functions[head[1] or head[2]] = start, self._at
        else:
            self._add(self._words(scope), scope, start)
            self._at = max(self._at, start + 1)
            return
        self._words(scope)  # redirections

    def _add(self, words: list[str], scope: Scope, start: int) -> None:
        self.found.commands.append(Command(tuple(words or [":"]), scope, start, self._at))

    def _case(self, scope: Scope) -> None:
        self._words_until("in", scope)
        while token := self._peek():
            if token == "\n":
                self._skip()
            elif token == "esac":
                self._skip()
                return
            else:
                self._words_until(")", scope)
                if self.sequence(scope, ";;", ";&", ";;&", "esac") == "esac":
                    return

    def _words_until(self, end: str, scope: Scope) -> None:
        while (token := self._peek()) and token != end:
            if not self._word(scope):
                self._skip()
        self._skip()

    def _words(self, scope: Scope) -> list[str]:
        words: list[str] = []
        while self._peek() not in _CLOSERS or words:
            if redirection := self._take(_REDIRECTION):
                self._peek()
                target = self._word(scope)
                if redirection[1] in ("<<", "<<-"):
                    self._documents.append((target, redirection[1] == "<<-"))
            elif word := self._word(scope):
                words.append(word)
            else:
                break
        return words

    def _word(self, scope: Scope) -> str:
        start = self._at
        while True:
            if piece := self._take(_ORDINARY):
                self.found.unquoted.append((piece[0], piece.start()))
                if piece[0][-1] in "=?*+@!" and self._is_at("("):  # an array, or a pattern
                    self._balanced("()", scope)
            elif self._is_at("<(", ">("):
                self._substitution(scope)
            elif not self._quoted_or_expanded(scope):
                return self._text[start : self._at]

    def _substitution(self, scope: Scope) -> None:
        self._at += 2
        self.sequence("function" if scope == "function" else "substitution", ")")

    def _quoted_or_expanded(self, scope: Scope) -> bool:
        if not self._is_at('"'):
            return bool(self._take(_QUOTED)) or self._expanded(scope)
        self._at += 1
        while self._at < len(self._text) and not self._is_at('"'):
            if not self._expanded(scope):
                self._at += 1
        self._at += 1
        return True

    def _expanded(self, scope: Scope) -> bool:
        start = self._at
        if not self._is_at("$", "`", "\\"):
            return False
        variable = _VARIABLE.match(self._text, start)
        if variable and (scope != "function" or variable[1].isidentifier()):
            self.found.variables.append((variable[1], start))
        if self._is_at("$((", "${"):
            self._at += 1
            self._balanced("()" if self._is_at("(") else "{}", scope)
            if self._text[start + 1] == "(":
                names = re.findall(r"\b[A-Za-z_]\w*", self._text[start : self._at])
                self.found.variables += [(name, start) for name in names]
        elif self._is_at("$("):
            self._substitution(scope)
        elif inner := self._take(_BACKTICKS):
            self._add(
                inner[1].split(), "function" if scope == "function" else "substitution", start
            )
        else:
            self._at = variable.end() if variable else start + (2 if self._is_at("\\") else 1)
        return True

    def _balanced(self, pair: str, scope: Scope) -> None:
        opening, closing, depth = pair[0], pair[1], 0
        while self._at < len(self._text):
            if opening == "(" and self._is_at(" #", "\n#"):  # a comment in an array
                self._at += 1
                self._take(_BLANKS)
            elif not self._quoted_or_expanded(scope):
                depth += self._is_at(opening) - self._is_at(closing)
                self._at += 1
                if depth == 0:
                    return
