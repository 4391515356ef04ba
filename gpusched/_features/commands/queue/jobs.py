"""The jobs in a job file, and the lines that set up the shell for them."""

import re
import shutil
import subprocess
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from gpusched._features.commands.queue.script_lines import OF_NOTE, ScriptLines
from gpusched._features.commands.shell import commands_in, split_off_functions
from gpusched._model.errors import SetupError

_MOST_JOBS = 100_000
LONGEST_JOB = 100_000

_SETUP = re.compile(r"#setup (\d+)\n(.*)", re.DOTALL)
_RESERVED = {
    *("if", "then", "else", "elif", "fi", "case", "esac", "for", "select", "while", "until"),
    *("do", "done", "in", "function", "time", "coproc"),
}
_PLAIN = re.compile(
    r"""([\w./][\w./-]*)(?:[ \t](?:[\w \t./,:=+@%~-]|'[^']*'|"[^"$`\\]*")*)?""", re.ASCII
)
_MAKES_FOLDERS = re.compile(r"mkdir -p [^;&|<>#`(]{1,300}")
_MOST_FOLDERS = 20
_PREPARES = re.compile(
    r"(cp|mv|rm|ln|tar|unzip|wget|sed -i|cat *(<<.*)?>|git (checkout|switch|pull|clone)"
    r"|(pip3?|conda) install)(?![\w.-])[^;&|\n]*(\n|\Z)"
)
_WORDS = re.compile(r"(?<![\w\\$])[\w./,:+@%-]+")


@dataclass(frozen=True)
class JobFile:
    jobs: tuple[str, ...]
    setup: tuple[tuple[int, str], ...] = ()  # each with the number of jobs above it
    waits: tuple[int, ...] = ()  # the number of jobs above each `wait`

    def setup_for(self, number: int) -> list[str]:
        """Jobs count from 1."""
        return [text for above, text in self.setup if above < number]

    def stops_at_failure(self) -> bool:
        """Whether `set -e` holds for every job."""
        switches = [
            (above, found[1])
            for above, text in self.setup
            for command in split_off_functions(commands_in(text))[1]
            if command.name == "set"
            for found in re.finditer(r" ([+-])(?:[a-z]*e|o errexit)", " ".join(command.words))
        ]
        return (0, "-") in switches and all(sign == "-" for _, sign in switches)

    def to_args(self) -> tuple[str, ...]:
        """As an invocation's arguments. The jobs come first, and none begins with `#`."""
        entries = (*self.setup, *((above, "wait") for above in self.waits))
        return (*self.jobs, *(f"#setup {above}\n{text}" for above, text in entries))

    @classmethod
    def from_args(cls, args: Sequence[str]) -> "JobFile":
        entries = [(int(found[1]), found[2]) for found in map(_SETUP.match, args) if found]
        return cls(
            tuple(args[: len(args) - len(entries)]),
            tuple((above, text) for above, text in entries if text != "wait"),
            tuple(above for above, text in entries if text == "wait"),
        )


def jobs_that_change_files(jobs: Sequence[str]) -> list[int]:
    """The numbers of those that do nothing else, if there are others that may depend on them."""
    numbers = [number for number, job in enumerate(jobs, 1) if _PREPARES.match(job)]
    return numbers if len(numbers) < len(jobs) else []


def parse_jobs(text: str, name: str, environment: Collection[str] = ()) -> JobFile:
    # Files that were joined each bring their own byte-order mark.
    lines = [line.lstrip("\ufeff") for line in text.removesuffix("\n").split("\n")]
    jobs: list[str] = []
    waits: set[int] = set()
    setup = [(0, options) for options in _options_of_shebang(lines[0], name)]
    script, size = ScriptLines(environment), 0
    for line, command in _commands(lines, name):
        try:
            is_call = command.split(None, 1)[0] in script.functions
            role = "job" if _is_plain(command) and not is_call else script.role(command, line)
        except ValueError as reason:
            raise _refusal(line, name, reason) from None
        if role in ("wait", "job after wait"):
            waits.add(len(jobs))
        if role == "setup":
            setup.append((len(jobs), command))
            if (size := size + len(command.encode())) > LONGEST_JOB:
                why = f"the lines that apply to later jobs come to over {LONGEST_JOB:,} bytes"
                raise _refusal(line, name, f"{why}. Set each value on its own job's line")
        elif role != "wait":
            if (barred := script.no_job_may_follow) and barred[0] < line:
                raise _refusal(barred[0], name, barred[1])
            if len(jobs) == _MOST_JOBS:
                raise SetupError(f"{name} holds more than {_MOST_JOBS:,} jobs. Split it.")
            jobs.append(command)
            if len(setup) < _MOST_FOLDERS and _MAKES_FOLDERS.fullmatch(command):
                setup.append((len(jobs), f"{command} || true"))  # the next job may start first
    last = [command for above, command in setup if above == len(jobs)]
    del setup[len(setup) - len(last) :]
    for command in last:  # with no job below it, a line that runs something is there for that
        if _runs_something(command):
            jobs.append(command)
        else:
            setup.append((len(jobs), command))
    if not jobs:
        raise SetupError(f"There is no job in {name}. Write one shell command a line.")
    waits.update(above for job in jobs_that_change_files(jobs) for above in (job - 1, job))
    return JobFile(
        tuple(jobs),
        tuple(entry for entry in setup if entry[0] < len(jobs)),
        tuple(sorted(above for above in waits if 0 < above < len(jobs))),
    )


def _refusal(line: int, name: str, reason: object) -> SetupError:
    return SetupError(f"Line {line} of {name}: {reason}.")


def _runs_something(command: str) -> bool:
    return any(
        part.name in ("source", ".", "echo", "exit") and "activate" not in part.text
        for part in split_off_functions(commands_in(command))[1]
    )


def _options_of_shebang(line: str, name: str) -> list[str]:
    if not (found := re.match(r"#! ?(?:/\S*/env +(?:-S +)?|/\S*/)(\S+)(.*)", line)):
        return []
    if not found[1].endswith("sh"):
        raise _refusal(1, name, f"it is a script for {found[1]}. A job file holds shell commands")
    return [f"set -{flag}" for flag in "eux" if re.search(rf" -[a-z]*{flag}", found[2])]


def _is_plain(command: str) -> bool:
    """Only a program and its arguments: there is nothing to ask or to find out."""
    found = _PLAIN.fullmatch(command)
    return bool(found and found[1] not in _RESERVED and found[1] not in OF_NOTE)


def _shape(line: str) -> str:
    """Lines that differ only in their words are alike to the grammar."""
    if "<<" in line or "[[" in line:
        return line
    return _WORDS.sub(lambda word: word[0] if word[0] in _RESERVED else "x", line)


def _commands(lines: list[str], name: str) -> Iterator[tuple[int, str]]:
    """Each complete command, with the number of its first line."""
    counter, at = _LineCounter(lines), 0
    while at < len(lines):
        line, count = lines[at], 1
        if line.strip()[:1] not in ("", "#"):
            if len(line) <= LONGEST_JOB and not _is_plain(line):
                try:
                    count = counter.lines_from(at)
                except ValueError as reason:
                    raise _refusal(at + 1, name, reason) from None
            command = "\n".join(lines[at : at + count])
            if "\ufffd" in command or "\0" in command:
                raise SetupError(f"Line {at + 1} of {name} is not UTF-8 text. Save it as UTF-8.")
            if len(command.encode()) > LONGEST_JOB:
                raise SetupError(f"Line {at + 1} of {name} is longer than {LONGEST_JOB:,} bytes.")
            yield at + 1, command.lstrip() if command.rstrip().endswith("\\") else command.strip()
        at += count


class _LineCounter:
    """One question to bash answers for all commands of the same shape."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._complete: set[str] = set()
        self._counts: dict[str, set[int]] = {}  # by the shape of the first line

    def lines_from(self, at: int) -> int:
        first = _shape(self._lines[at])
        for count in (counts := self._counts.setdefault(first, set())):
            shape = first if count == 1 else self._shape(at, count)
            if shape in self._complete and at + count <= len(self._lines):
                return count
        count = _count_lines(self._lines, at)
        counts.add(count)
        self._complete.add(self._shape(at, count))
        return count

    def _shape(self, at: int, count: int) -> str:
        return _shape("\n".join(self._lines[at : at + count]))


def _count_lines(lines: list[str], at: int) -> int:
    end, size = at, 0
    while end < len(lines) and size <= LONGEST_JOB:
        size, end = size + len(lines[end]) + 1, end + 1
    try:
        count = _lines_of_first_command("\n".join([*lines[at:end], "", "", ""]).replace("\0", " "))
    except ValueError as reason:
        limit = f" (a job may have {LONGEST_JOB:,} bytes)" if end < len(lines) else ""
        raise ValueError(
            f"bash cannot read the command that begins here: {reason}{limit}"
        ) from None
    if at + count > len(lines):
        raise ValueError("the command ends in a backslash, but nothing follows")
    return count


def shell() -> str:
    return shutil.which("bash") or "/bin/sh"


def _lines_of_first_command(text: str) -> int:
    """Asks bash. Raises ValueError if the syntax is wrong."""
    if not (bash := shutil.which("bash")):
        return _without_bash(text)
    # -n runs nothing, and -t stops after one command. Bash never reads ahead in a pipe, so what is
    # left in it follows the command.
    script = (
        '"$0" -O extglob -n -t; while read -r -N 65536 s; do printf %s "$s"; done; printf %s "$s"'
    )
    asked = subprocess.run(
        [bash, "--norc", "-c", script, bash], input=text.encode(), capture_output=True, env={}
    )
    if complaint := asked.stderr.decode(errors="replace").partition("\n")[0]:
        raise ValueError(re.sub(r"^.*?line \d+: (warning: )?| at line \d+", "", complaint))
    return max(text.count("\n") - asked.stdout.count(b"\n"), 1)


def _without_bash(text: str) -> int:
    lines = text.split("\n")
    count = next(n for n, line in enumerate(lines, 1) if not line.endswith("\\"))
    command = "\n".join(lines[:count])
    asked = subprocess.run([shell(), "-n"], input=command.encode(), capture_output=True, env={})
    if asked.returncode or re.search(r"<<|(?<![&<>])&(?![&>])|(?<!\|)\|(?!\|)", command):
        raise ValueError("it is not installed, and this is more than a plain line for sh")
    return count
