"""SQLite databases, which are several files that must be copied as one, through SQLite."""

import errno
import os
import sqlite3
from contextlib import closing, suppress

_SUFFIXES = "-journal", "-wal", "-shm"
_WAIT_SECONDS = 2.0


class Locked(OSError):
    """A transaction is open in the database."""


def is_database(path: str) -> bool:
    if os.path.isfile(path) and not os.path.islink(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.read(16) == b"SQLite format 3\0"
    return False


def owner_of(path: str) -> str | None:
    """The database whose journal this would be, by its name."""
    return path.rpartition("-")[0] if path.endswith(_SUFFIXES) else None


def files_of(path: str) -> list[str]:
    return [each for each in (path, *(path + end for end in _SUFFIXES)) if os.path.exists(each)]


def copy(source: str, target: str) -> bool:
    """The target may be open meanwhile. False if SQLite cannot read or write one of them."""

    def give_up_if_locked(status: int, *_: int) -> None:
        if status in (5, 6):  # SQLITE_BUSY and SQLITE_LOCKED
            raise Locked(errno.EBUSY, "a transaction is open in it")

    try:
        with _open(source) as reading, _open(target) as writing:
            reading.backup(writing, progress=give_up_if_locked)
    except sqlite3.Error:
        return False
    return True


def shrunk_tables(path: str, saved: str) -> list[str]:
    before, now = _sizes(saved), _sizes(path)
    return [table for table, size in before.items() if now.get(table, 0) < size]


def _sizes(path: str) -> dict[str, int]:
    sizes = {}
    with suppress(sqlite3.Error), _open(path) as database:
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        for (name,) in database.execute(tables).fetchall():
            quoted = name.replace('"', '""')
            sizes[name] = database.execute(f'SELECT count(*) FROM "{quoted}"').fetchone()[0]
    return sizes


def _open(path: str) -> "closing[sqlite3.Connection]":
    return closing(sqlite3.connect(path, timeout=_WAIT_SECONDS))
