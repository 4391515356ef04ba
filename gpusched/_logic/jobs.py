"""The commands in a job file."""

import re

from gpusched._values.errors import SetupError

MOST_JOBS = 100_000
LONGEST_JOB = 100_000  # Linux allows 128 KiB for one argument


def parse_jobs(text: str, name: str) -> tuple[str, ...]:
    jobs: list[str] = []
    begun = ""
    for number, typed in enumerate(text.split("\n"), 1):
        line = typed.lstrip("\ufeff")  # files that were joined each bring their own mark
        if not begun and line.strip()[:1] in ("", "#"):
            continue
        if "\ufffd" in line or "\0" in line:
            raise SetupError(f"Line {number} of {name} is not UTF-8 text. Save it as UTF-8.")
        begun += line
        if len(begun) > LONGEST_JOB or len(begun.encode()) > LONGEST_JOB:
            raise SetupError(f"Line {number} of {name} is longer than {LONGEST_JOB:,} bytes.")
        if _is_continued(line):
            begun += "\n"  # the shell joins the lines
            continue
        if len(jobs) == MOST_JOBS:
            raise SetupError(f"{name} holds more than {MOST_JOBS:,} jobs. Split it.")
        jobs.append(begun.lstrip() if begun.rstrip().endswith("\\") else begun.strip())
        begun = ""
    if begun:
        raise SetupError(f"The last line of {name} ends in a backslash, but nothing follows.")
    if not jobs:
        raise SetupError(f"There is no job in {name}. Write one shell command a line.")
    return tuple(jobs)


def _is_continued(line: str) -> bool:
    backslashes = len(line) - len(line.rstrip("\\"))
    return backslashes % 2 == 1 and not re.search(r"\s#", line)
