"""Writes a file so that a reader, or a crash, sees all of it or none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PARTIAL = ".gpusched-partial-"


@contextmanager
def replacing(path: Path, durably: bool = True) -> Iterator[Path]:
    """Gives a scratch path, whose file takes the place of `path` if the block ends well.

    `durably` syncs the file first, so that a power cut cannot leave an empty one.
    """
    partial = path.with_name(_PARTIAL + os.urandom(6).hex())
    try:
        yield partial
        if durably and not partial.is_symlink():
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replaces the file, or makes it and its folders. The umask applies to `mode`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.touch(mode)
        partial.write_bytes(content)


def remove_partial_files(folder: Path) -> None:
    """Deletes the scratch files of writers that were killed. No other may be at work there."""
    for partial in folder.glob(f"{_PARTIAL}*"):
        partial.unlink(missing_ok=True)
