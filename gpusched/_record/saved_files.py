"""What a running trial has put in its checkpoint folder, seen from outside."""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

from gpusched._logic.saves import Files, Stamp
from gpusched._record.checkpoints import PARTIAL

MOST_FILES = 2000
_NOT_STATE = re.compile(r"\.(log|csv|jsonl|png|lock)$|tfevents|hparams\.yaml$")


def saved_files(directory: Path) -> Files:
    """Logs do not count: a trial cannot go on from them."""
    paths = (
        os.path.join(folder, name)
        for folder, _, names in os.walk(directory)
        if PARTIAL not in folder
        for name in names
        if not _NOT_STATE.search(name)
    )
    found = {}
    for path in itertools.islice(paths, MOST_FILES):
        with suppress(OSError):
            status = os.stat(path)
            found[path] = Stamp(status.st_mtime, status.st_size, status.st_ino)
    return found


def being_written(directory: Path, pid: int) -> str | None:
    """The name of a file that the process or one of its descendants is still writing there."""
    if partial := next(directory.glob(f"{PARTIAL}*"), None):
        return partial.name
    inside, processes = os.path.join(directory.resolve(), ""), []
    with suppress(psutil.Error):
        processes = [root := psutil.Process(pid), *root.children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):
            for file in process.open_files():
                is_state = file.path.startswith(inside) and not _NOT_STATE.search(file.path)
                if is_state and file.mode != "r":
                    return file.path.removeprefix(inside)
    return None
