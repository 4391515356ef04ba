"""The positions in files that the script has opened for reading."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from gpusched._features.state.changes import Change, Op
from gpusched._features.state.deltas import CannotCarry
from gpusched._features.state.log import Form
from gpusched._features.state.rules import Verdict
from gpusched._features.state.source.accesses import Accesses, Relation
from gpusched._worker.objects import kinds
from gpusched._worker.objects.snapshot import Snapshot


def files_being_read(snapshot: Snapshot) -> list[Any]:
    """Of a file and those beneath it, such as a compressed one's, only the outermost."""
    files = {}
    for key, each in snapshot.objects.items():
        if kinds.derives_from(type(each), r"_io\._IOBase$"):
            with suppress(OSError, ValueError):  # It may be closed.
                if each.seekable() and not each.writable() and hasattr(each, "__dict__"):
                    files[key] = each
    return [f for k, f in files.items() if all(id(h) not in files for h, _ in snapshot.holders(k))]


def is_used_directly(file: Any, accesses: Accesses) -> bool:
    """Otherwise it is part of an object, such as a parser, whose own state may go with it."""
    matches = accesses.concerning(file, None, 0)
    return bool(matches) and all(each.relation is not Relation.ABOVE for each in matches)


class PositionWatch:
    """Tells a trial that reads on from one that seeks first, as those of archives do."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._seeks_first: bool | None = False  # Some files seek to tell their position.
        vars(file).update({name: partial(self._call, name) for name in ("seek", "tell")})
        self._start, self._seeks_first = _position(file), None

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if self._seeks_first is None:
            self._seeks_first = False
            is_absolute = name == "seek" and 1 not in (*args[1:], kwargs.get("whence"))
            self._seeks_first = is_absolute and _position(self._file) == self._start
        return getattr(type(self._file), name)(self._file, *args, **kwargs)

    def verdicts(self, snapshot: Snapshot, accesses: Accesses) -> Iterator[Verdict]:
        """Ends the watch. Raises CannotCarry."""
        file, end = self._file, _position(self._file)
        del vars(file)["seek"], vars(file)["tell"]
        if end is None or (end == self._start and not self._seeks_first):
            return
        site = next((each.access.site for each in accesses.concerning(file, None, 0)), None)
        if isinstance(end, int) and is_used_directly(file, accesses):
            form = Form.MERGED if self._seeks_first else Form.EXCLUSIVE
            yield Verdict(Change(Op.SEEK, file, None, end), form, not self._seeks_first, site)
        elif not self._seeks_first:
            reason = "trials read on in its file (you could read that into a list first)"
            raise CannotCarry(snapshot.label_of(file, None), site, reason)


def _position(file: Any) -> int | bytes | None:
    """None once it is closed."""
    if file.closed:
        return None
    try:
        return int(type(file).tell(file))
    except OSError:  # After `next`, only a text file's own fields show that it has moved.
        head = object.__basicsize__
        return ctypes.string_at(id(file) + head, type(file).__basicsize__ - head)
