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


def replaced_columns(old: Any, new: Any) -> dict[Any, Any] | None:
    """The columns that are new or of another type, if the others are as they were."""
    if new.ndim == 1 or not (new.index.equals(old.index) and _extends(old.columns, new.columns)):
        return None
    kept = [name for name in old.columns if old[name].dtype == new[name].dtype]
    is_whole = new[kept].equals(old[kept])
    return {name: new[name] for name in new.columns if name not in kept} if is_whole else None


def changed_cells(old: Any, new: Any) -> list[tuple[Any, Any]] | None:
    """Each row's label with its changed cells by column. None if rows or columns have gone."""
    if not all(map(_extends, old.axes, new.axes)):
        return None
    after = new.astype(object)
    before = old.astype(object).reindex(**dict(zip(("index", "columns"), new.axes, strict=False)))
    try:
        differs = ~((before == after) | (before.isna() & after.isna())).to_numpy(dtype=bool)
    except (ValueError, TypeError):  # The cells hold arrays.
        return None
    in_row = differs.reshape(len(new), -1).any(axis=1) | (numpy.arange(len(new)) >= len(old))
    rows = ((place, after.iloc[place]) for place in numpy.flatnonzero(in_row))
    return [
        (new.index[place], row[differs[place]].to_dict() if new.ndim == 2 else row)
        for place, row in rows
    ]


def _extends(old: Any, new: Any) -> bool:
    return bool(new.is_unique and (not len(old) or new[: len(old)].equals(old)))


def set_cells(frame: Any, label: object, cells: Any) -> None:
    if frame.ndim == 1:
        frame.loc[label] = cells
    elif label not in frame.index and len(frame.columns) and cells.keys() <= set(frame.columns):
        frame.loc[label] = [cells.get(name, numpy.nan) for name in frame.columns]
    else:
        for name, value in cells.items():
            frame.loc[label, name] = value


def row_hashes(frame: Any) -> Any:
    return sys.modules["pandas"].util.hash_pandas_object(frame, index=False).to_numpy()
