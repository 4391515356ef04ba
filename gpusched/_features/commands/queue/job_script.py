"""The script that bash runs for a job: its setup lines and the job, each just as it was typed."""

import re
import shlex
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from gpusched._features.commands.companions import accompanies
from gpusched._features.commands.queue.script_lines import TESTS
from gpusched._features.commands.shell import KEYWORDS, Command, commands_in

_PROLOGUE = Path(__file__).with_name("job.bash")
_BOOKKEEPING = {*KEYWORDS, "", "echo", "printf", "disown", "wait", "exit", "true", ":"}
# With pipefail, a pipeline would fail if `grep` finds nothing, or if `head` has read enough.
_UNFIT_FOR_PIPEFAIL = re.compile(r"\bgrep\b|(?<!\|)\|(?![|&]?\s*(tee|cat)\b|\|)")


def job_script(job: str, setup: Sequence[str]) -> str:
    typed = "\n".join([*setup, job])
    given = {
        "python": sys.executable,
        "stopped": "129 130 137 143" if re.search(r"\b(p?kill|killall)\b", typed) else "",
        "waits_for_all": "yes" if _ends_in_background(job) else "",
    }
    prologue = [
        *(f"_gpusched_{name}={shlex.quote(value)}" for name, value in given.items()),
        f". {shlex.quote(str(_PROLOGUE))}",
        "BASH_ARGV0=bash",
        "shopt -s expand_aliases",
        *([] if _UNFIT_FOR_PIPEFAIL.search(typed) else ["set -o pipefail"]),
    ]
    lines = ["; ".join(prologue), *map(_checked, setup), "trap '_gpusched_end $?' EXIT", job]
    return "\n".join([*lines, ""])


def _checked(line: str) -> str:
    """A setup line that fails or exits fails the job, which must not run in the wrong place."""
    said = shlex.quote(f"The job did not start, because of the line: {line[:200]}")
    may_be_false = any(command.name in (*TESTS, "let") for command in commands_in(line))
    trap = f"trap {shlex.quote(f'echo {said} >&2; exit 1')} EXIT"
    return f"{trap}\n{line}" if may_be_false else f"{trap}\n{{ {line}\n}} || exit"


def _ends_in_background(job: str) -> bool:
    """Whether no work follows the job's last `&`, so that all its background is the work."""
    commands = commands_in(job)
    later = list(takewhile(lambda command: command.end != "&", reversed(commands)))
    return len(later) < len(commands) and not any(map(is_work, later))


def is_work(command: Command) -> bool:
    return command.name not in _BOOKKEEPING and not accompanies(" ".join(command.arguments))
