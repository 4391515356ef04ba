"""Finds the cells of arrays and tensors that have changed, without a copy of large ones.

A fork of this process keeps their memory as it was. A page that this process writes stops being
shared with that fork, which /proc/self/pagemap shows, so only such pages are compared.
"""

import ctypes
import mmap
import os
import signal
import socket
import struct
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from gpusched._features.state import gpu_values
from gpusched._worker.start.forking import fork

_MOST_COPIED = 2**23  # bytes in all
_SMALL = 2**16
_CHUNK = 2**24
_SPAN = struct.Struct("QQ")
_EXCLUSIVE, _FILE, _SWAPPED = 1 << 56, 1 << 61, 1 << 62


class ArrayChange(NamedTuple):
    array: Any
    cells: Any = None  # a mask over the flat array; None if only the whole can be told
    old_values: Any = None


def raw(array: Any) -> Any:
    """The same memory as unsigned integers, so that NaN equals NaN. None if it is not ours."""
    if isinstance(array, numpy.ndarray):
        return numpy.asarray(array).view(_cell_type(array.itemsize)) if array.itemsize else None
    if not gpu_values.is_dense_tensor(array) or array.device.type != "cpu" or not array.numel():
        return None
    size = array.element_size()
    span = size * (1 + sum((n - 1) * s for n, s in zip(array.shape, array.stride(), strict=True)))
    memory: Any = (ctypes.c_char * span).from_address(array.data_ptr())
    memory.tensor = array.detach()  # `numpy()` would forbid resizing it
    strides = [stride * size for stride in array.stride()]
    return numpy.ndarray(tuple(array.shape), _cell_type(size), memory, strides=strides)


def _cell_type(size: int) -> str:
    return f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"


def _bounds(view: Any) -> tuple[int, int]:
    start = view.__array_interface__["data"][0]
    reaches = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
    low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
    return start + low, start + high + view.itemsize


def _layout(array: Any, view: Any) -> object:
    return str(array.dtype), tuple(array.shape), view is not None and (_bounds(view), view.strides)


def _checksum(array: Any, view: Any) -> object:
    if view is None:
        return gpu_values.checksum(array)
    return zlib.crc32(numpy.ascontiguousarray(view).data)


class ArrayWatch:
    """Make it before the user's code runs. A process with threads must not fork."""

    def __init__(self, arrays: Sequence[Any], may_fork: bool) -> None:
        self._keeper: tuple[int, socket.socket] | None = None
        self._watched: list[tuple[Any, Any, object, Any]] = []
        shared = SharedMemory()
        views = [(a, view) for a in arrays if (view := raw(a)) is None or view not in shared]
        size = sum(view.nbytes for _, view in views if view is not None)
        for array, view in views:
            if view is not None and (view.nbytes < _SMALL or size < _MOST_COPIED):
                before = view.copy()
            else:
                before = None if may_fork and view is not None else _checksum(array, view)
            self._watched.append((array, view, _layout(array, view), before))
        if any(before is None for *_, before in self._watched):
            ours, theirs = socket.socketpair()
            if (pid := fork()) == 0:
                _keep_memory(theirs)
            theirs.close()
            self._keeper = pid, ours

    def changes(self) -> Iterator[ArrayChange]:
        pagemap = _open_pagemap(self._keeper[0]) if self._keeper else None
        for array, view, layout, before in self._watched:
            if layout != _layout(array, raw(array)):
                yield ArrayChange(array)
            elif isinstance(before, numpy.ndarray):
                if view.tobytes() != before.tobytes():
                    cells = (view != before).ravel()
                    yield ArrayChange(array, cells, before.ravel()[cells])
            elif before is None:
                yield from self._compare(array, view, pagemap)
            elif before != _checksum(array, view):
                yield ArrayChange(array)
        if pagemap is not None:
            os.close(pagemap)

    def _compare(self, array: Any, view: Any, pagemap: int | None) -> Iterator[ArrayChange]:
        low, high = _bounds(view)
        spans = [*_written_spans(low, high, pagemap)]
        try:
            if not any(self._kept(*s) != ctypes.string_at(s[0], s[1] - s[0]) for s in spans):
                return
            before = bytearray(_memory(low, high))
            for start, end in spans:
                before[start - low : end - low] = self._kept(start, end)
        except OSError:  # the user's code has killed its children
            yield ArrayChange(array)
            return
        offset = view.__array_interface__["data"][0] - low
        old = numpy.ndarray(view.shape, view.dtype, before, offset, view.strides)
        if (differs := view != old).any():
            yield ArrayChange(array, differs.ravel(), old[differs])

    def _kept(self, start: int, end: int) -> bytes:
        assert self._keeper
        self._keeper[1].sendall(_SPAN.pack(start, end), socket.MSG_NOSIGNAL)
        with self._keeper[1].makefile("rb") as answer:
            if len(data := answer.read(end - start)) < end - start:
                raise ConnectionResetError
        return data

    def close(self) -> None:
        if self._keeper:
            self._keeper[1].close()
            with suppress(ChildProcessError):  # then its pid is no longer ours to signal
                if os.waitpid(self._keeper[0], os.WNOHANG) == (0, 0):
                    os.kill(self._keeper[0], signal.SIGKILL)
                    os.waitpid(self._keeper[0], 0)


def _memory(start: int, end: int) -> Any:
    return (ctypes.c_char * (end - start)).from_address(start)


def _keep_memory(connection: socket.socket) -> None:
    """Serves this process's memory, which it never changes, until the other side has gone."""
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.closerange(0, connection.fileno())
        os.closerange(connection.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        connection.setblocking(True)
        while request := connection.recv(_SPAN.size, socket.MSG_WAITALL):
            connection.sendall(_memory(*_SPAN.unpack(request)))
    finally:
        os._exit(0)


def _open_pagemap(keeper: int) -> int | None:
    """None if it cannot tell: another fork, such as a data loader's, shares written pages too."""
    with suppress(OSError):
        tasks = Path("/proc/self/task").iterdir()
        children = {pid for task in tasks for pid in (task / "children").read_text().split()}
        if _stack_start("self") not in map(_stack_start, children - {str(keeper)}):
            return os.open("/proc/self/pagemap", os.O_RDONLY)
    return None


def _stack_start(pid: str) -> bytes:
    """It is the same in a process and its forks."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[25]


def _written_spans(low: int, high: int, pagemap: int | None) -> Iterator[tuple[int, int]]:
    """The parts of a range of addresses that this process may have written since the fork."""
    page, runs = mmap.PAGESIZE, [(low, high)]
    first, count = low // page, (high - 1) // page - low // page + 1
    if pagemap is not None and len(data := os.pread(pagemap, count * 8, first * 8)) == count * 8:
        flags = numpy.frombuffer(data, numpy.uint64) & numpy.uint64(_EXCLUSIVE | _FILE | _SWAPPED)
        if not flags.any():
            return
        written = (flags == _EXCLUSIVE) | (flags >= _SWAPPED)
        edges = numpy.flatnonzero(numpy.diff(written, prepend=False, append=False))
        pairs = ((edges + first) * page).reshape(-1, 2).tolist()
        runs = [(max(start, low), min(end, high)) for start, end in pairs]
    for start, end in runs:
        yield from ((at, min(at + _CHUNK, end)) for at in range(start, end, _CHUNK))


class SharedMemory:
    """Arrays in it, such as those of numpy.memmap, are the same in all processes already."""

    def __init__(self) -> None:
        self._ranges: list[range] | None = None

    def __contains__(self, view: Any) -> bool:
        base = view
        while isinstance(base.base, numpy.ndarray):
            base = base.base
        if base.flags.owndata:
            return False
        if self._ranges is None:
            lines = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
            spans = (line[0].split(b"-") for line in lines if line[1].endswith(b"s"))
            self._ranges = [range(int(start, 16), int(end, 16)) for start, end in spans]
        return any(_bounds(view)[0] in each for each in self._ranges)


def same_rows(old: Any, new: Any) -> bool:
    """Whether one array has the other's rows, in any order."""
    if old.shape != new.shape or not old.ndim or not old.size:
        return False
    hashes = ([hash(row.tobytes()) for row in each] for each in (old, new))
    first, second = (old, new) if old.ndim == 1 else hashes
    return bool(numpy.array_equal(numpy.sort(first), numpy.sort(second)))


def is_array(value: object) -> bool:
    torch = sys.modules.get("torch")
    is_numeric = isinstance(value, numpy.ndarray) and not value.dtype.hasobject
    return is_numeric or isinstance(value, getattr(torch, "Tensor", ()))
