"""Tracebacks that show the user's code, not gpusched's."""

import traceback

from gpusched._model.installed import PACKAGE_FOLDER
from gpusched._model.text import shorten
from gpusched._worker.modules import is_library_file

_LIMIT = 64_000
_PLUMBING = (PACKAGE_FOLDER, "<frozen importlib", "<frozen runpy")


def users_traceback(error: BaseException) -> str:
    """Formats a traceback without gpusched's frames, unless the error is gpusched's own."""
    report = traceback.TracebackException.from_exception(error)
    users = [frame for frame in report.stack if not frame.filename.startswith(_PLUMBING)]
    if isinstance(error, SyntaxError) or not all(is_library_file(f.filename) for f in users):
        report.stack[:] = users
    return shorten("".join(report.format()), _LIMIT)


def users_stacks(dump: str) -> str:
    """faulthandler's dump without gpusched's frames, nor those from which the trial was forked."""
    ours = f'  File "{PACKAGE_FOLDER.encode("ascii", "backslashreplace").decode()}'
    kept, outside = [], False
    for line in dump.splitlines(keepends=True):
        outside = line.startswith("  ") and (outside or _is_entry(line, ours))
        if not (outside or line.startswith(ours)):
            kept.append(line)
    return "".join(kept) if any(line.startswith("  File ") for line in kept) else dump


def _is_entry(line: str, ours: str) -> bool:
    return line.startswith(ours) and line.rstrip().endswith((" in call_objective", " in run_trial"))


def users_line(error: BaseException) -> str:
    """The last line of the user's own code on the way to the error."""
    frames = traceback.extract_tb(error.__traceback__)
    last = ([frame for frame in frames if not is_library_file(frame.filename)] or frames)[-1]
    line = f"{last.filename}:{last.lineno}"
    library = "/".join(frames[-1].filename.split("/")[-2:])
    return line if last is frames[-1] else f"{line} (through {library})"
