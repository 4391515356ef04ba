"""Reads the paths of a system call from the process that waits in it."""

import ctypes
import os
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

from gpusched._tracing.syscalls import (
    AT_FDCWD,
    WITH_ADDRESS,
    Effect,
    PathArgument,
    Syscall,
    effect_of_open,
)
from gpusched._tracing.views import REMOVES_FOLDER, Use, View, resolve

OPEN_HOW = struct.Struct("QQQ")  # the flags, mode and limits of openat2
UNIX_FAMILY = struct.pack("H", socket.AF_UNIX)
IN_ROOT = 0x10  # a limit of openat2: its folder stands for /
_PATH_MAX = 4096

# By pid, what processes have opened themselves. Where Yama forbids ptrace, no other process can.
open_memories: dict[int, int] = {}


def read_memory(task: int, address: int, size: int) -> bytes:
    """Empty for a bad address. Raises PermissionError if the process may not be read."""
    for pid, memory in open_memories.items():
        if os.path.exists(f"/proc/{pid}/task/{task}") and (data := _read(memory, address, size)):
            return data
    memory = os.open(f"/proc/{task}/mem", os.O_RDONLY)
    try:
        return _read(memory, address, size)
    finally:
        os.close(memory)


def _read(memory: int, address: int, size: int) -> bytes:
    try:
        return os.pread(memory, size, address)
    except (OSError, OverflowError):
        return b""


def write_memory(task: int, address: int, data: bytes) -> None:
    with open(f"/proc/{task}/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), data, address)


class NamedPath(NamedTuple):
    use: Use
    position: int | None  # of its argument
    start: str  # the place that its text is relative to
    text: str
    is_redirected: bool


class Call(NamedTuple):
    task: int
    syscall: Syscall
    arguments: Sequence[int]

    def open_how(self) -> tuple[int, ...]:
        data = read_memory(self.task, self.arguments[2], OPEN_HOW.size)
        return OPEN_HOW.unpack(data.ljust(OPEN_HOW.size, b"\0"))

    def paths(self, view: View) -> list[NamedPath]:
        """Without those that name no file, which are the kernel's to serve or to refuse."""
        syscall, limits = self.syscall, 0
        flags = 0 if syscall.flags is None else self.arguments[syscall.flags] & 0xFFFFFFFF
        if syscall.name == "openat2":
            flags, _, limits = self.open_how()
        elif syscall.name == "rmdir":
            flags = REMOVES_FOLDER
        found = []
        for argument in syscall.paths:
            effect = effect_of_open(flags) if syscall.is_open else argument.effect
            follows = argument.follows != bool(flags & argument.reversed_by)
            text = self._text(argument)
            if limits & IN_ROOT:
                text = os.path.normpath("/" + text).lstrip("/") or "."
            if not (text and (start := self._start(argument, text))):
                continue
            if end := resolve(view, self.task, start, text, follows and effect != Effect.CREATE):
                use = Use(end.path, effect, self.task, flags)
                found.append(NamedPath(use, argument.path, start, text, end.is_redirected))
        return found

    def _text(self, argument: PathArgument) -> str:
        if argument.path is None:
            return "."
        if not (address := self.arguments[argument.path]):
            return ""
        if self.syscall.name in WITH_ADDRESS:
            data = read_memory(self.task, address, min(self.arguments[2] & 0xFFFFFFFF, _PATH_MAX))
            data = data.removeprefix(UNIX_FAMILY) if data.startswith(UNIX_FAMILY) else b""
        else:
            data = read_memory(self.task, address, _PATH_MAX)
        return os.fsdecode(data.partition(b"\0")[0])

    def _start(self, argument: PathArgument, text: str) -> str | None:
        if text.startswith("/"):
            return "/"
        folder = AT_FDCWD if argument.folder is None else self.arguments[argument.folder]
        place = place_of(self.task, folder)
        return None if argument.path is None and place.endswith(" (deleted)") else place


def place_of(task: int, descriptor: int) -> str:
    """Where an open file lies, or the working folder. Empty if there is no such place."""
    descriptor = ctypes.c_int(descriptor).value
    link = "cwd" if descriptor == AT_FDCWD else f"fd/{descriptor}"
    try:
        place = os.readlink(f"/proc/{task}/{link}")
    except FileNotFoundError:
        return ""
    return place if place.startswith("/") else ""
