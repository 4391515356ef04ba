"""The system calls that take a path, and what each does to it."""

import enum
import os
from typing import NamedTuple

AT_FDCWD = -100
_NO_FOLLOW, _FOLLOW = 0x100, 0x400


class Effect(enum.Enum):
    LOOK = enum.auto()  # as stat does
    READ = enum.auto()
    LIST = enum.auto()
    LOCK = enum.auto()
    WRITE = enum.auto()  # to a file that is open already. The call's flags are its count of bytes
    APPEND = enum.auto()
    UPDATE = enum.auto()  # it may be written in place, as after open(path, "r+")
    OVERWRITE = enum.auto()
    ATTRIBUTES = enum.auto()  # its mode, owner or times change
    CREATE = enum.auto()  # the call fails if the path exists
    MAKE_FOLDER = enum.auto()
    REMOVE = enum.auto()
    MOVE_FROM = enum.auto()
    MOVE_TO = enum.auto()

    @property
    def changes(self) -> bool:
        return self not in (Effect.LOOK, Effect.READ, Effect.LIST, Effect.LOCK, Effect.WRITE)

    @property
    def is_observed(self) -> bool:
        """Whether a listener hears of it."""
        return self not in (Effect.LOOK, Effect.READ, Effect.LIST)


def effect_of_open(flags: int) -> Effect:
    if flags & (os.O_PATH | os.O_DIRECTORY):  # O_TMPFILE too, whose path is a folder
        return Effect.LOOK
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return Effect.CREATE
    if flags & os.O_TRUNC:
        return Effect.OVERWRITE
    if flags & (os.O_ACCMODE | os.O_CREAT):
        return Effect.APPEND if flags & os.O_APPEND else Effect.UPDATE
    return Effect.READ


class PathArgument(NamedTuple):
    """Arguments are given by their positions in the call."""

    effect: Effect
    path: int | None  # None if the descriptor itself is meant
    folder: int | None  # the descriptor that the path is relative to
    follows: bool  # whether a link at the path's end is followed
    reversed_by: int = 0  # the flag that turns `follows` round


class Syscall(NamedTuple):
    name: str
    numbers: tuple[int, int | None]  # on x86_64 and on aarch64
    paths: tuple[PathArgument, ...] = ()
    flags: int | None = None  # the position of that argument

    @property
    def is_open(self) -> bool:
        return self.name.startswith("open")

    @property
    def may_change_content(self) -> bool:
        effects = {path.effect for path in self.paths} - {Effect.ATTRIBUTES}
        return self.is_open or (self.name != "bind" and any(each.changes for each in effects))


class Machine(NamedTuple):
    """Registers are given by their index in the kernel's user_regs_struct."""

    column: int  # in Syscall.numbers
    audit_arch: int
    seccomp: int
    number: int
    arguments: tuple[int, ...]
    result: int
    stack: int


_MACHINES = {
    "x86_64": Machine(0, 0xC000003E, 317, 15, (14, 13, 12, 7, 9, 8), 10, 19),
    "aarch64": Machine(1, 0xC00000B7, 277, 8, (0, 1, 2, 3, 4, 5), 0, 31),
}


def this_machine() -> Machine:
    if (machine := _MACHINES.get(os.uname().machine)) is None:
        raise OSError(f"system calls can be traced on {' and '.join(_MACHINES)} machines only")
    return machine


def _file(effect: Effect, position: int = 0, reversed_by: int = 0) -> PathArgument:
    return PathArgument(effect, position, None, True, reversed_by)


def _link(effect: Effect, position: int = 0) -> PathArgument:
    return PathArgument(effect, position, None, False)


def _file_at(effect: Effect, reversed_by: int = _NO_FOLLOW) -> PathArgument:
    return PathArgument(effect, 1, 0, True, reversed_by)


def _link_at(effect: Effect, position: int = 1, reversed_by: int = 0) -> PathArgument:
    return PathArgument(effect, position, position - 1, False, reversed_by)


def _descriptor(effect: Effect) -> PathArgument:
    return PathArgument(effect, None, 0, False)


_LOOK, _READ, _CREATE, _REMOVE = Effect.LOOK, Effect.READ, Effect.CREATE, Effect.REMOVE
_ATTRIBUTES = Effect.ATTRIBUTES
_RENAME_AT = _link_at(Effect.MOVE_FROM), _link_at(Effect.MOVE_TO, 3)

_SYSCALLS = (
    # The flags of an `open` decide its effect.
    Syscall("openat", (257, 56), (_file_at(_READ, os.O_NOFOLLOW),), flags=2),
    Syscall("open", (2, None), (_file(_READ, 0, os.O_NOFOLLOW),), flags=1),
    Syscall("openat2", (437, 437), (_file_at(_READ, os.O_NOFOLLOW),)),
    Syscall("creat", (85, None), (_file(Effect.OVERWRITE),)),
    Syscall("truncate", (76, 45), (_file(Effect.OVERWRITE),)),
    Syscall("ftruncate", (77, 46), (_descriptor(Effect.UPDATE),)),
    Syscall("write", (1, 64), (_descriptor(Effect.WRITE),), flags=2),
    Syscall("getdents64", (217, 61), (_descriptor(Effect.LIST),)),
    Syscall("fcntl", (72, 25), (_descriptor(Effect.LOCK),)),
    Syscall("flock", (73, 32), (_descriptor(Effect.LOCK),)),
    Syscall("newfstatat", (262, 79), (_file_at(_LOOK),), flags=3),
    Syscall("stat", (4, None), (_file(_LOOK),)),
    Syscall("lstat", (6, None), (_link(_LOOK),)),
    Syscall("statx", (332, 291), (_file_at(_LOOK),), flags=2),
    Syscall("statfs", (137, 43), (_file(_LOOK),)),
    Syscall("access", (21, None), (_file(_LOOK),)),
    Syscall("faccessat", (269, 48), (_file_at(_LOOK),)),
    Syscall("faccessat2", (439, 439), (_file_at(_LOOK),), flags=3),
    Syscall("execve", (59, 221), (_file(_READ),)),
    Syscall("execveat", (322, 281), (_file_at(_READ),), flags=4),
    Syscall("chdir", (80, 49), (_file(_LOOK),)),
    Syscall("rename", (82, None), (_link(Effect.MOVE_FROM), _link(Effect.MOVE_TO, 1))),
    Syscall("renameat", (264, 38), _RENAME_AT),
    Syscall("renameat2", (316, 276), _RENAME_AT, flags=4),
    Syscall("mkdir", (83, None), (_link(Effect.MAKE_FOLDER),)),
    Syscall("mkdirat", (258, 34), (_link_at(Effect.MAKE_FOLDER),)),
    Syscall("mknod", (133, None), (_link(_CREATE),)),
    Syscall("mknodat", (259, 33), (_link_at(_CREATE),)),
    Syscall("rmdir", (84, None), (_link(_REMOVE),)),
    Syscall("unlink", (87, None), (_link(_REMOVE),)),
    Syscall("unlinkat", (263, 35), (_link_at(_REMOVE),), flags=2),
    Syscall("link", (86, None), (_link(_ATTRIBUTES), _link(_CREATE, 1))),
    Syscall("linkat", (265, 37), (_link_at(_ATTRIBUTES, 1, _FOLLOW), _link_at(_CREATE, 3)), 4),
    Syscall("symlink", (88, None), (_link(_CREATE, 1),)),
    Syscall("symlinkat", (266, 36), (_link_at(_CREATE, 2),)),
    Syscall("readlink", (89, None), (_link(_LOOK),)),
    Syscall("readlinkat", (267, 78), (_link_at(_LOOK),)),
    Syscall("chmod", (90, None), (_file(_ATTRIBUTES),)),
    Syscall("fchmodat", (268, 53), (_file_at(_ATTRIBUTES),)),
    Syscall("fchmodat2", (452, 452), (_file_at(_ATTRIBUTES),), flags=3),
    Syscall("chown", (92, None), (_file(_ATTRIBUTES),)),
    Syscall("lchown", (94, None), (_link(_ATTRIBUTES),)),
    Syscall("fchownat", (260, 54), (_file_at(_ATTRIBUTES),), flags=4),
    Syscall("utime", (132, None), (_file(_ATTRIBUTES),)),
    Syscall("utimes", (235, None), (_file(_ATTRIBUTES),)),
    Syscall("futimesat", (261, None), (_file_at(_ATTRIBUTES),)),
    Syscall("utimensat", (280, 88), (_file_at(_ATTRIBUTES),), flags=3),
    Syscall("setxattr", (188, 5), (_file(_ATTRIBUTES),)),
    Syscall("lsetxattr", (189, 6), (_link(_ATTRIBUTES),)),
    Syscall("getxattr", (191, 8), (_file(_LOOK),)),
    Syscall("lgetxattr", (192, 9), (_link(_LOOK),)),
    Syscall("listxattr", (194, 11), (_file(_LOOK),)),
    Syscall("llistxattr", (195, 12), (_link(_LOOK),)),
    Syscall("removexattr", (197, 14), (_file(_ATTRIBUTES),)),
    Syscall("lremovexattr", (198, 15), (_link(_ATTRIBUTES),)),
    Syscall("inotify_add_watch", (254, 27), (_file(_LOOK, 1),)),
    # The path of these two is inside a socket's address.
    Syscall("bind", (49, 200), (_link(_CREATE, 1),)),
    Syscall("connect", (42, 203), (_file(_LOOK, 1),)),
    # These give paths back.
    Syscall("getcwd", (79, 17)),
    Syscall("getsockname", (51, 204)),
)
WITH_ADDRESS = ("bind", "connect")


def syscalls_on(machine: Machine) -> dict[int, Syscall]:
    return {
        number: syscall
        for syscall in _SYSCALLS
        if (number := syscall.numbers[machine.column]) is not None
    }
