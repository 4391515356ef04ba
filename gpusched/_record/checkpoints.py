"""Checkpoint folders: made, inherited, written atomically, thinned out and packed as tar files."""

import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:  # a trial's process loads this module
    from gpusched._record.folder import RunFolder

PARTIAL = ".partial-"
_LINK_TO_ORIGIN = re.compile(r"\.\./\d+/checkpoint")
Fingerprint = tuple[tuple[str, int, int, int], ...]


def prepare(folder: "RunFolder", number: int, origin: int) -> None:
    """Makes a trial's checkpoint folder. A replacement gets a link to that of its first trial."""
    folder.checkpoint(origin).mkdir(parents=True, exist_ok=True)
    if origin != number and not folder.checkpoint(number).exists():
        folder.trial(number).mkdir(exist_ok=True)
        target = os.path.relpath(folder.checkpoint(origin), folder.trial(number))
        folder.checkpoint(number).symlink_to(target)


@contextmanager
def filling(directory: Path) -> Iterator[Path]:
    """A scratch folder, which takes the place of an empty or missing one if the block ends well."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=directory.parent) as scratch:
        (content := Path(scratch, directory.name)).mkdir()
        yield content
        discard(directory)  # of folders that hold no file
        content.replace(directory)


def copy(source: Path, target: Path) -> None:
    with filling(target) as scratch:
        partials = shutil.ignore_patterns(f"{PARTIAL}*")
        shutil.copytree(source, scratch, symlinks=True, ignore=partials, dirs_exist_ok=True)


def _own_folder(directory: Path) -> Path | None:
    """Returns the real checkpoint folder, or None if the trial has linked it somewhere else."""
    if directory.is_symlink() and _LINK_TO_ORIGIN.fullmatch(target := os.readlink(directory)):
        directory = directory.parent / target
    return None if directory.is_symlink() else directory


def drop_partial(directory: Path) -> None:
    """Remove what an attempt was writing when it ended."""
    if own := _own_folder(directory):
        for partial in own.glob(f"{PARTIAL}*"):
            shutil.rmtree(partial, ignore_errors=True)


def discard(directory: Path) -> None:
    if own := _own_folder(directory):
        shutil.rmtree(own, ignore_errors=True)
        own.mkdir(parents=True, exist_ok=True)


@contextmanager
def write_atomically(directory: Path, name: str) -> Iterator[Path]:
    target = directory / name
    # The same file name in a scratch folder: Keras and NumPy go by the suffix.
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=directory) as scratch:
        partial = Path(scratch) / target.name
        yield partial
        if not partial.is_file():
            found = ", ".join(sorted(os.listdir(scratch))) or "nothing"
            raise FileNotFoundError(f"the block must write the file {name}, but it wrote {found}")
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(target)


def _entries(directory: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(directory):
        folders[:] = sorted(name for name in folders if not name.startswith(PARTIAL))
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
