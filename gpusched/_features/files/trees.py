"""Copies and compares a file, or a folder with all in it, and puts a version in its place."""

import filecmp
import os
import shutil
import stat
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpusched._record.atomic import replacing

Stamp = tuple[int, int, int]  # the kind of file, its size, and when it was modified
FOLDER = (stat.S_IFDIR, 0, 0)


def stamp(path: str | Path) -> Stamp | None:
    """None if nothing can be found there."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    kind = stat.S_IFMT(status.st_mode)
    return FOLDER if kind == stat.S_IFDIR else (kind, status.st_size, status.st_mtime_ns)


def entries(root: Path, name: str = "") -> Iterator[tuple[str, Stamp]]:
    """By their names below the root, whose own is empty. A folder comes before its content."""
    if (found := stamp(root / name)) == FOLDER:
        yield name, FOLDER
        for child in os.listdir(root / name):
            yield from entries(root, os.path.join(name, child))
    elif found and found[0] in (stat.S_IFREG, stat.S_IFLNK):
        yield name, found


def differ(first: Path, second: Path) -> bool:
    return dict(entries(first)) != dict(entries(second))


def remove(root: Path) -> None:
    if root.is_dir() and not root.is_symlink():
        shutil.rmtree(root)
    else:
        root.unlink(missing_ok=True)


def copy(source: Path, target: Path, *, durably: bool = False, skip: Container[str] = ()) -> None:
    """The copy has the same stamps and modes. It may take the place of a file, in one step."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for name, found in entries(source):
        if found == FOLDER:
            _make_folder_like(source / name, target / name)
        elif str(source / name) not in skip:
            with replacing(target / name, durably) as partial:
                shutil.copy2(source / name, partial, follow_symlinks=False)


def _make_folder_like(source: Path, target: Path) -> None:
    """Its owner may always write to it, or it could be neither filled nor removed."""
    if stamp(target) != FOLDER:
        target.unlink(missing_ok=True)
        target.mkdir(parents=True)
        target.chmod(source.stat().st_mode | stat.S_IRWXU)


def link(source: Path, target: Path) -> bool:
    """Links to a file, or else copies it; of a folder makes an empty one. True if it linked."""
    if stamp(source) == FOLDER:
        _make_folder_like(source, target)
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        copy(source, target)
        return False
    return True


def unlink_from_others(path: Path, empty: bool) -> None:
    """Puts a copy in the place of a hard link, so that a change reaches no other name."""
    with replacing(path, durably=False) as partial:
        if empty:
            partial.touch()
            shutil.copymode(path, partial)
        else:
            shutil.copy2(path, partial, follow_symlinks=False)


def move(source: Path, target: Path) -> None:
    """Moves a file in the place of whatever is there. If it is missing, the target is removed."""
    if stamp(target) == FOLDER or not os.path.lexists(source):
        remove(target)
    if os.path.lexists(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            source.replace(target)
        except OSError:  # they lie on two file systems
            copy(source, target, durably=True)
        source.unlink(missing_ok=True)  # renaming leaves it, if the two are links to one file


def append(source: Path, start: int, target: Path) -> None:
    """Adds what the source holds from that offset on."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as rest, target.open("ab") as whole:
        rest.seek(start)
        shutil.copyfileobj(rest, whole)


def _same(first: Path, second: Path) -> bool:
    if first.is_symlink() or second.is_symlink():
        return first.is_symlink() == second.is_symlink() and first.readlink() == second.readlink()
    if first.is_dir() and second.is_dir():
        return True
    return first.is_file() and second.is_file() and filecmp.cmp(first, second)


def put_in_place(path: Path, version: Path, start: Path, kept: Sequence[Path], spare: Path) -> None:
    """Makes `path` like `version`, which a trial made from `start`.

    What neither `start` nor the `kept` versions have a copy of is someone else's work. It stays,
    unless the trial changed that same file: then it is copied to `spare` first.
    """
    wanted, at_start = dict(entries(version)), dict(entries(start))
    missing = wanted.keys() - (found := dict(entries(path))).keys()
    to_write = {
        name
        for name in missing
        if wanted[name] != at_start.get(name) or not all(stamp(other / name) for other in kept)
    }
    for name, present in reversed(found.items()):
        if _same(path / name, version / name):
            continue
        if not any(_same(path / name, other / name) for other in (start, *kept)):
            if wanted.get(name) == at_start.get(name):
                continue
            copy(path / name, spare / name, durably=True)
        if present == FOLDER:
            with suppress(OSError):  # it holds someone else's files
                (path / name).rmdir()
        elif wanted.get(name, FOLDER) == FOLDER:
            (path / name).unlink()
        to_write.add(name)
    for name in filter(to_write.__contains__, wanted):
        if wanted[name] == FOLDER:
            _make_folder_like(version / name, path / name)
        else:
            copy(version / name, path / name, durably=True)
