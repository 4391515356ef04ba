"""Decides which of the failures that a command has passed over fail the trial.

A failure counts if the program is part of the work, and the script has not dealt with it. Whether a
program failed is observed. The script's text only tells whether its author allowed for that.
"""

import os
import posixpath
import re
import shlex
import shutil
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpusched._features.commands.crashes.handling import Handling, handling_in
from gpusched._features.commands.crashes.python_exit import SHELLS
from gpusched._features.commands.crashes.records import Caller, FailedPipeline, PythonRun, Records
from gpusched._features.commands.shell import Command, commands_in, unquoted

_CRASHES = ("SIGILL", "SIGABRT", "SIGBUS", "SIGFPE", "SIGKILL", "SIGSEGV")
# By the exit status that a shell gives for each.
CRASH_SIGNALS = {128 + signal.Signals[name]: signal.Signals[name] for name in _CRASHES}
# Success, and the ends by a lost reader and by `kill` or `timeout`.
_NO_FAILURES = {0, 124, *(128 + number for number in (1, 2, signal.SIGPIPE, signal.SIGTERM))}
_TRACEBACK = "Traceback (most recent call last):"
_BROKEN_PIPE = (1, 120)  # Python's statuses for it
_SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/sbin", "/usr/sbin")
_INTERPRETER = re.compile(rf"python[\d.]*|Rscript|julia|node|java|{'|'.join(SHELLS)}")
# Scripts often go on well after these have failed.
_SETUP_TOOL = re.compile(r"conda|(micro)?mamba|pip[\d.]*|wandb|hf|huggingface-cli|nvidia-smi|nvcc")


@dataclass(frozen=True)
class Failure:
    command: str
    status: int | None  # None for a signal that is not known
    traceback: str = ""
    counts: bool = True


def failures(records: Records, is_ranked: bool, ends_in_traceback: bool) -> Iterator[Failure]:
    """`is_ranked`: a value that was printed before a crash could win. So it is not enough that
    the script tests for the failure: another program must then succeed.

    `ends_in_traceback`: no value has followed the last traceback, so no Python has recovered.
    """
    yield from _of_pythons(records.pythons, is_ranked, is_ranked and ends_in_traceback)
    watched = {_program(run.arguments) for run in records.pythons if run.status is not None}
    for pipeline in records.pipelines:
        yield from _of_pipeline(pipeline, watched, is_ranked)


def shown_by_output(command: Sequence[str], last_lines: Sequence[str]) -> Iterator[Failure]:
    """For a script of plain sh that replaces PYTHONPATH, so that its Pythons report nothing."""
    is_named = posixpath.basename(command[0]) in ("sh", "dash")
    script = Caller("sh", command if is_named else ["sh", command[0]]).script()
    is_for_sh = is_named or re.match(r"#!.*[/ ](da)?sh\b", script)
    is_unwatched = is_for_sh and "PYTHONPATH=" in script
    if is_unwatched and _TRACEBACK in last_lines and not re.search(r"\|\||break|until", script):
        yield Failure("python", 1, "\n".join(last_lines[last_lines.index(_TRACEBACK) :]))


def _of_pythons(
    runs: Sequence[PythonRun], is_ranked: bool, is_unrecovered: bool
) -> Iterator[Failure]:
    for index, run in enumerate(runs):
        if not _has_failed(run) or _SETUP_TOOL.fullmatch(_program(run.arguments)):
            continue
        later = runs[index + 1 :]
        handling = _handling_by_callers(run, is_unrecovered)
        if handling is Handling.IGNORED or any(run.arguments == other.arguments for other in later):
            continue
        is_made_good = any(other.status == 0 for other in later) and handling is Handling.TESTED
        if handling is Handling.NONE or not (is_made_good or "-c" in run.arguments[1:2]):
            words = [posixpath.basename(run.arguments[0]), *run.arguments[1:]]
            counts = handling is Handling.NONE or is_ranked
            yield Failure(shlex.join(words), run.status, run.traceback, counts)


def _has_failed(run: PythonRun) -> bool:
    if run.status is not None:
        return run.status not in _NO_FAILURES
    # Bash tells which signal it was. What a launcher or a script ends on purpose has not failed.
    parent = run.callers[0]
    is_seen_by_bash = parent.program == "bash" and posixpath.basename(parent.arguments[0]) != "sh"
    return parent.program in SHELLS and not (run.is_in_background or is_seen_by_bash)


def _handling_by_callers(run: PythonRun, is_unrecovered: bool) -> Handling:
    found, called = Handling.NONE, run.arguments
    for caller in run.callers:
        if script := caller.script():
            found = max(found, handling_in(script, _program(called), called))
        elif caller.program.startswith("python") and not (is_unrecovered or _is_piped(run)):
            return Handling.IGNORED  # that Python gets the status, and does as it likes
        if caller.program in SHELLS and "-c" not in caller.arguments[1:2]:
            called = caller.arguments
    return found


def _is_piped(run: PythonRun) -> bool:
    return any(re.search(r"\|&?\s*tee\b", caller.script()) for caller in run.callers)


def _program(arguments: Sequence[str]) -> str:
    """An interpreter's script, module or code."""
    operands = [word for word in arguments[1:] if not word.startswith("-")]
    return posixpath.basename(next(iter(operands), arguments[0]))


def _of_pipeline(pipeline: FailedPipeline, watched: set[str], is_ranked: bool) -> Iterator[Failure]:
    """`watched`: the Python programs that have told their own status."""
    commands = [next(reversed(commands_in(text)), None) for text in pipeline.commands]
    names = [command.name if command else "" for command in commands]
    is_last = pipeline.is_own_line and pipeline.script.rstrip().endswith(pipeline.commands[-1])
    for index, (command, status) in enumerate(zip(commands, pipeline.statuses, strict=False)):
        readers = names[index + 1 :]
        is_cut_off = status in _BROKEN_PIPE and "head" in readers
        if status in _NO_FAILURES or is_cut_off or (names[index] == "grep" and status == 1):
            continue
        words = command.words if command else ("",)
        files = {posixpath.basename(unquoted(word)) for word in words}
        if status not in CRASH_SIGNALS and watched & files:
            continue
        handling = handling_in(pipeline.script, words[0], words)
        if handling > (Handling.REPORTED if is_ranked else Handling.NONE):
            continue
        is_hidden_result = "tee" in readers or is_last
        counts = status in CRASH_SIGNALS or is_hidden_result or bool(command and _is_work(command))
        is_setup = any(map(_SETUP_TOOL.fullmatch, command.arguments[:3] if command else ()))
        yield Failure(pipeline.commands[index], status, counts=counts and not is_setup)


def _is_work(command: Command) -> bool:
    """Whether it is more than the shell's own, or one of the system's tools."""
    program = next(iter(command.arguments), "")
    if _INTERPRETER.fullmatch(command.name) or command.name in ("timeout", "srun", "time"):
        return True
    path = program if "/" in program or "$" in program else shutil.which(program)
    return bool(path) and os.path.dirname(str(path)) not in _SYSTEM_FOLDERS
