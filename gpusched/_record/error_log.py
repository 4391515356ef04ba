"""Reads what a failed attempt left: its traceback or stacks, and the user's line in them."""

import re
from pathlib import Path

from gpusched._model.installed import is_installed_file
from gpusched._model.outcome import Site
from gpusched._model.text import shorten

# A traceback has a comma before "in", and the source below. faulthandler has neither.
_FRAME = re.compile(r'^  File "(.+)", line (\d+)(?:,? in (.+))?$(?:\n    (.*))?', re.MULTILINE)
_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):$", re.MULTILINE)
_THREAD = "(most recent call first):\n"
_ATTEMPT = re.compile(r"^Trial \d+, attempt (\d+)\nCause: ", re.MULTILINE)
_DETAILS = re.compile(
    r"^Parameters:.*?\n\n(.*?)^(?:End of the output:|There was no output\.)$",
    re.MULTILINE | re.DOTALL,
)
_MOST_READ = 2**20
_LONGEST_SOURCE = 200


def site_of(details: str) -> Site | None:
    """The innermost frame of the user's, or the innermost of all if none is theirs."""
    if _THREAD in details:  # the main thread comes last
        found = _FRAME.findall(details.rpartition(_THREAD)[2])
    else:  # of a chain, the error that ended the trial
        found = _FRAME.findall(_TRACEBACK.split(details)[-1])[::-1]
    if not found:
        return None
    own = (frame for frame in found if not is_installed_file(frame[0]))
    file, line, function, source = next(own, found[0])
    return Site(file, int(line), function, shorten(source.strip(), _LONGEST_SOURCE))


def end_of(path: Path, most: int) -> tuple[str, bool]:
    """A log's last bytes, and whether more came before. Raises OSError."""
    with path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, 2) - most))
        return file.read(most).decode(errors="replace"), start > 0


def details_by_attempt(path: Path) -> dict[int, str]:
    """Each failed attempt's traceback or stacks, from its error.log. Raises OSError."""
    _, *parts = _ATTEMPT.split(end_of(path, _MOST_READ)[0])
    found = zip(parts[::2], map(_DETAILS.search, parts[1::2]), strict=True)
    return {int(attempt): details[1].strip() for attempt, details in found if details}
