"""A checkpoint folder as one tar file."""

import os
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from gpusched._record.checkpoints import is_partial

Fingerprint = tuple[tuple[str, int, int, int], ...]


def _entries(directory: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(directory):
        folders[:] = sorted(name for name in folders if not is_partial(name))
        yield from (Path(parent, name) for name in [*folders, *sorted(files)])


def fingerprint(path: Path) -> Fingerprint:
    """Changes with the content of a file, or of the files in a folder. Empty if there is none."""
    found = []
    for entry in _entries(path) if path.is_dir() else [path]:
        with suppress(FileNotFoundError):
            if entry.is_symlink() or not entry.is_dir():
                stat = entry.lstat()
                found.append((str(entry), stat.st_ino, stat.st_size, stat.st_mtime_ns))
    return tuple(found)


def pack(directory: Path, file: IO[bytes]) -> None:
    root = directory.resolve()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for entry in _entries(root):
            if entry.is_symlink():
                link = archive.gettarinfo(entry, str(entry.relative_to(root)))
                if (target := Path(os.path.realpath(entry))).is_relative_to(root):
                    link.linkname = os.path.relpath(target, entry.parent)
                archive.addfile(link)
            elif entry.is_dir():
                archive.add(entry, str(entry.relative_to(root)), recursive=False)
            elif entry.is_file():
                with entry.open("rb") as content:  # its size is that of the file that is read
                    name = str(entry.relative_to(root))
                    archive.addfile(archive.gettarinfo(arcname=name, fileobj=content), content)


def unpack(file: IO[bytes], directory: Path) -> list[str]:
    """Returns the names that were left out: devices, and whatever leads out of the folder."""
    if not hasattr(tarfile, "data_filter"):
        raise OSError("this Python cannot unpack safely; it needs 3.10.12, 3.11.4 or later")
    left_out = []

    def if_safe(member: tarfile.TarInfo, path: str) -> tarfile.TarInfo | None:
        with suppress(tarfile.FilterError):
            if ".." not in Path(member.name).parts:
                return tarfile.data_filter(member, path)
        left_out.append(member.name)
        return None

    with tarfile.open(fileobj=file, mode="r|") as archive:
        archive.extractall(directory, filter=if_safe)
    return left_out
