"""Rewords gpusched's messages for a notebook, which has keywords and cells, not flags and files."""

import linecache
import re
from collections.abc import Iterator
from contextlib import contextmanager

from gpusched._model.errors import GpuschedError
from gpusched._model.interpreter import in_notebook
from gpusched._model.settings import RUN_OPTIONS
from gpusched._views.notebook.kernel import cell_name

_KEYWORDS = {option.flag: name for name, option in RUN_OPTIONS.items() if option.flag}
_NAMED_VALUE = r"(?:auto|all|report|fork|forkserver|spawn|oom|timeout|stalled)\b"
_OTHER_VALUE = r"[a-z-]*[\dA-Z/_][\w/-]*(?:[.:][\w/-]+)*|[a-z]+[.:]\w+"
_COMMAND_OR_FLAG = re.compile(
    r"`[^`]*`|gpusched (?:run|resume|replay|confirm|retrain|control|status|best|clean) .*"
    r"|(?<![\w-])(?P<flag>--[a-z]+(?:-[a-z]+)*)"
    rf"(?: (?P<value>{_NAMED_VALUE}|{_OTHER_VALUE}))?"
    r"(?P<keyword> \(\w+=[^()]*\))?"  # some messages give both spellings
)
# ipykernel names a cell's file by a hash of its code.
_CELL_FILE = re.compile(
    r"""(?:File ")?(?:[^\s"'`(]*/)?(?P<name>\b\d+\.py)(?:(?:"?, line |:)(?P<line>\d+))?"""
)


def reworded(message: str) -> str:
    """Puts one of gpusched's messages in the terms of the place where it is shown."""
    return with_cell_names(with_keywords(message) if in_notebook() else message)


def with_keywords(message: str) -> str:
    """`--retries 2` becomes `retries=2`, except within a command line."""

    def keyword(found: re.Match[str]) -> str:
        name, value = _KEYWORDS.get(found["flag"]), found["value"]
        if name is None:
            return found[0]
        if not RUN_OPTIONS[name].metavar:
            return f"{name}=True {value}" if value else f"{name}=True"
        if value is None:
            return f"{name}="
        return f"{name}={value}" if value.isdigit() or value.isupper() else f'{name}="{value}"'

    return _COMMAND_OR_FLAG.sub(keyword, message)


def with_cell_names(text: str) -> str:
    """Replaces the kernel's temporary file of a cell with a name such as "Cell In[3]"."""

    def cell(found: re.Match[str]) -> str:
        files = (file for file in list(linecache.cache) if file.endswith(f"/{found['name']}"))
        name = next(filter(None, map(cell_name, files)), None)
        if not (name or "/ipykernel_" in found[0]):
            return found[0]
        name = name or "a notebook's cell"  # only its own kernel knows its number
        return f"{name}, line {found['line']}" if found["line"] else name

    return _CELL_FILE.sub(cell, text)


@contextmanager
def rewording_errors() -> Iterator[None]:
    """Rewords gpusched's errors, and the trial's traceback that one may carry as its cause."""
    try:
        yield
    except GpuschedError as error:
        if in_notebook():
            error.args = (reworded(str(error)),)
            if (cause := error.__cause__) and type(cause).__module__.startswith("gpusched."):
                cause.args = (with_cell_names(str(cause)),)
        raise
