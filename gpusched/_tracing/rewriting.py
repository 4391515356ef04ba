"""Changes one system call's arguments and result, so that it acts on a process's view."""

import ctypes
import errno
import os
import pickle
import shutil
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from gpusched._tracing.calls import (
    IN_ROOT,
    OPEN_HOW,
    UNIX_FAMILY,
    Call,
    NamedPath,
    place_of,
    read_memory,
    write_memory,
)
from gpusched._tracing.syscalls import AT_FDCWD, WITH_ADDRESS, Effect
from gpusched._tracing.views import Use, View, error, is_folder, is_within

Finish = Callable[[int], int]  # from a call's result to the one that the process is to get
Rewritten = tuple[list[int], Finish | None]

REQUEST_MARK = 0x6770757363686564  # as a fourth argument, it makes mkdirat a request to the tracer
_RED_ZONE = 128  # below the stack pointer, and still the program's
_ENTRY = struct.Struct("QqHB")  # linux_dirent64, up to its name
_NO_LINKS, _BENEATH = 0x04, 0x08  # limits of openat2


@dataclass(eq=False)
class Process:
    view: View
    owns_view: bool = False
    unlisted: dict[tuple[int, str], deque[bytes]] = field(default_factory=dict)  # by open folder


class Rewriter:
    def __init__(self) -> None:
        self._socket_folders: dict[str, int] = {}
        self._socket_names: dict[bytes, bytes] = {}  # as the process gave them, by their addresses

    def rewrite(self, call: Call, process: Process, stack: int) -> Rewritten:
        """The call's new arguments, and what is to be done when it returns."""
        arguments = list(call.arguments)
        try:
            match call.syscall.name:
                case "mkdirat" if arguments[3] == REQUEST_MARK:
                    request = pickle.loads(read_memory(call.task, *arguments[1:3])[1:])
                    if (view := request(process.view)) is not None:
                        process.view, process.owns_view = view, True
                    return _answered(call, 0)
                case "getcwd":
                    return arguments, partial(_show_working_folder, call, process.view)
                case "getdents64":
                    return arguments, _begin_listing(call, process)
                case "getsockname":
                    return arguments, partial(self._show_address, call)
            return self._redirect(call, process.view, stack - _RED_ZONE)
        except OSError as failure:
            return _answered(call, -(failure.errno or errno.EIO))

    def _redirect(self, call: Call, view: View, free: int) -> Rewritten:
        """New arguments are put on the caller's stack, from `free` downwards."""
        arguments, name = list(call.arguments), call.syscall.name

        def push(position: int, data: bytes) -> None:
            nonlocal free
            free = arguments[position] = (free - len(data)) & ~7
            write_memory(call.task, free, data)

        if not (paths := call.paths(view)):
            return arguments, None
        if (places := view.prepare([named.use for named in paths])) is None:
            return _answered(call, 0)
        for named, place in zip(paths, places, strict=True):
            if named.position is None or not (named.is_redirected or place != named.use.path):
                continue
            if name in WITH_ADDRESS:
                data = self._address(place, named.text)
                arguments[2] = len(data)
            else:
                data = os.fsencode(place + "/" * named.text.endswith("/")) + b"\0"
            push(named.position, data)
            if name == "openat2":
                push(2, _without_limits(call, named, view))
                arguments[3] = OPEN_HOW.size
        if arguments == call.arguments:
            return arguments, None
        if name.startswith("rename") and len(places) == 2 and not paths[0].use.flags:
            return arguments, partial(_move_across_devices, places[0], places[1])
        return arguments, int

    def _address(self, place: str, text: str) -> bytes:
        """A socket's address has room for 107 bytes, so its folder is named by a descriptor."""
        folder, name = os.path.split(place)
        descriptor = os.open(folder, os.O_PATH)
        number = self._socket_folders.setdefault(folder, descriptor)
        if number != descriptor:  # the folder may have been made anew
            os.dup2(descriptor, number)
            os.close(descriptor)
        address = UNIX_FAMILY + os.fsencode(f"/proc/{os.getpid()}/fd/{number}/{name}\0")
        self._socket_names.setdefault(address, UNIX_FAMILY + os.fsencode(f"{text}\0"))
        return address

    def _show_address(self, call: Call, result: int) -> int:
        if result == 0 and self._socket_names:
            _, buffer, length = call.arguments[:3]
            (size,) = struct.unpack("I", read_memory(call.task, length, 4))
            if given := self._socket_names.get(read_memory(call.task, buffer, size)):
                write_memory(call.task, buffer, given)
                write_memory(call.task, length, struct.pack("I", len(given)))
        return result


def _answered(call: Call, result: int) -> Rewritten:
    """Arguments that no call accepts, and the result to give in the place of its failure."""
    return [-1] * len(call.arguments), lambda _: result


def _without_limits(call: Call, named: NamedPath, view: View) -> bytes:
    """Checks the limits of openat2 on the path, since its place would break them."""
    flags, mode, limits = call.open_how()
    start = view.shown(named.start)
    if limits & (_BENEATH | IN_ROOT) and not (
        named.text[0] != "/" and is_within(named.use.path, start)
    ):
        raise error(errno.EXDEV)
    if limits & _NO_LINKS and named.use.path != os.path.normpath(os.path.join(start, named.text)):
        raise error(errno.ELOOP)
    return OPEN_HOW.pack(flags, mode, 0)


def _show_working_folder(call: Call, view: View, result: int) -> int:
    place = place_of(call.task, AT_FDCWD)
    if (shown := view.shown(place)) == place or result == -errno.ENOENT:
        return result
    if len(data := os.fsencode(shown) + b"\0") > call.arguments[1]:
        return -errno.ERANGE
    write_memory(call.task, call.arguments[0], data)
    return len(data)


def _begin_listing(call: Call, process: Process) -> Finish | None:
    """The real call still runs: it moves the offset, by which the start of a listing is known."""
    descriptor = ctypes.c_int(call.arguments[0]).value
    if not (place := place_of(call.task, descriptor)):
        return None
    key, folder = (descriptor, place), process.view.shown(place)
    with open(f"/proc/{call.task}/fdinfo/{descriptor}", "rb") as facts:
        if facts.readline().split() == [b"pos:", b"0"]:
            process.unlisted.pop(key, None)
            process.view.prepare([Use(folder, Effect.LIST, call.task)])
            if (names := process.view.listing(folder)) is not None:
                names = {".": place, "..": os.path.dirname(place), **names}
                process.unlisted[key] = deque(map(_entry, names, names.values()))
    if (unlisted := process.unlisted.get(key)) is None:
        return None

    def finish(result: int) -> int:
        if result < 0:
            return result
        entries = b""
        while unlisted and len(entries) + len(unlisted[0]) <= call.arguments[2] & 0xFFFFFFFF:
            entries += unlisted.popleft()
        write_memory(call.task, call.arguments[1], entries)
        return len(entries)

    return finish


def _entry(name: str, place: str) -> bytes:
    try:
        status = os.lstat(place)
    except OSError:
        return b""
    encoded = os.fsencode(name)
    size = (_ENTRY.size + len(encoded) + 8) // 8 * 8
    return (_ENTRY.pack(status.st_ino, 0, size, status.st_mode >> 12) + encoded).ljust(size, b"\0")


def _move_across_devices(source: str, target: str, result: int) -> int:
    """Two paths of one file system may have their places on two."""
    if result != -errno.EXDEV:
        return result
    move_across_devices(source, target)
    return 0


def move_across_devices(source: str, target: str) -> None:
    with suppress(FileNotFoundError):
        (os.rmdir if is_folder(source) else os.unlink)(target)
    shutil.move(source, target)
