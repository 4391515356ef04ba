"""What a running trial has put in its checkpoint folder, seen from outside."""

import itertools
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from gpusched._record.checkpoints import PARTIAL

MOST_FILES = 2000
QUIET_SECONDS = 0.06  # other ranks, or a thread, may be saving their part
_FREEZE_LIMIT = 120.0
_NOT_STATE = re.compile(r"\.(log|csv|jsonl|png|lock)$|tfevents|hparams\.yaml$")


class Stamp(NamedTuple):
    modified: float
    size: int
    inode: int


Files = Mapping[str, Stamp]


def saved_files(directory: Path) -> Files:
    """Lists a checkpoint's files, without logs, from which a trial cannot go on."""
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


def freeze_between_saves(directory: Path) -> None:
    """Returns with this process's descendants stopped, at a moment when none of them is saving."""
    give_up_at = time.monotonic() + _FREEZE_LIMIT
    while True:
        files = saved_files(directory)
        time.sleep(QUIET_SECONDS)
        processes = psutil.Process().children(recursive=True)
        for process in processes:
            with suppress(psutil.Error):
                process.suspend()
        is_whole = not being_written(directory, os.getpid()) and saved_files(directory) == files
        if is_whole or time.monotonic() > give_up_at:
            return
        for process in processes:
            with suppress(psutil.Error):
                process.resume()
