"""Changes to pandas' data frames and series."""

import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy

from gpusched._worker.objects.kinds import ATOMS

_MOST_COPIED = 10**6  # cells


class FrameCopy:
    """A frame as it was. From pandas 3 on, a shallow copy keeps that, since a write copies."""

    def __init__(self, frame: Any) -> None:
        copies_on_write = int(sys.modules["pandas"].__version__.split(".")[0]) >= 3
        self.frame = frame.copy(deep=not copies_on_write and frame.size <= _MOST_COPIED)
        self.is_exact = copies_on_write or frame.size <= _MOST_COPIED
        self._parts = _parts(frame)
        self._checksum = None if copies_on_write else _checksum(frame)

    def differs(self, frame: Any) -> bool:
        if self._checksum is not None and self._checksum != _checksum(frame):
            return True
        if [*map(id, self._parts)] == [*map(id, _parts(frame))]:
            return False
        return not self.frame.equals(frame)


def _parts(frame: Any) -> list[Any]:
    return [*frame.axes, *(block.values for block in frame._mgr.blocks)]


def _checksum(frame: Any) -> int:
    checksum = 0
    for block in frame._mgr.blocks:
        values = block.values
        if not isinstance(values, numpy.ndarray):
            values = sys.modules["pandas"].util.hash_array(values.ravel())
        checksum = zlib.crc32(values.tobytes("A"), checksum)
    return checksum


def objects_in(frame: Any) -> Iterator[tuple[str, object]]:
    """The cells that hold lists or other objects, which can change by themselves."""
    for place in range(frame.shape[1] if frame.ndim == 2 else 1):
        if (frame.dtypes.iloc[place] if frame.ndim == 2 else frame.dtype) == numpy.dtype(object):
            cells = (frame.iloc[:, place] if frame.ndim == 2 else frame).to_numpy()
            if not ATOMS.issuperset(map(type, cells)):
                yield from ((f"iloc[{row}, {place}]", cell) for row, cell in enumerate(cells))


def new_columns(old: Any, new: Any) -> dict[Any, Any] | None:
    """By name, if adding those is all that has been done."""
    width = old.shape[-1]
    if new.ndim == 2 and new.shape[1] > width and new.iloc[:, :width].equals(old):
        return {name: new[name] for name in new.columns[width:]}
    return None


def changed_rows(old: Any, new: Any) -> list[tuple[Any, Any]] | None:
    """The label and values of each row that is new or differs, if nothing else does."""
    same_columns = new.ndim == 1 or new.columns.equals(old.columns)
    if not (same_columns and new.index.is_unique and new.index[: len(old)].equals(old.index)):
        return None
    before, after = old.astype(object), new.astype(object)
    try:
        same = (before == after.iloc[: len(old)]) | (before.isna() & after.iloc[: len(old)].isna())
    except ValueError:  # the cells hold arrays
        return None
    same = same.all(axis=1) if new.ndim == 2 else same
    places = [*numpy.flatnonzero(~same.to_numpy(dtype=bool)), *range(len(old), len(new))]
    rows = [(new.index[place], after.iloc[place]) for place in places]
    return [(label, row.tolist() if new.ndim == 2 else row) for label, row in rows] or None


def row_hashes(frame: Any) -> Any:
    return sys.modules["pandas"].util.hash_pandas_object(frame, index=False).to_numpy()
