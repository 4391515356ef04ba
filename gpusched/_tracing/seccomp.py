"""The seccomp filters that stop a process at its system calls. A filter can never be removed."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from gpusched._tracing.syscalls import syscalls_on, this_machine

Instruction = tuple[int, int, int, int]  # classic BPF: code, jump if true, jump if false, operand

_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in the kernel's seccomp_data
_ALLOW, _TRACE, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FF00000, 0x7FC00000, 0x50000
_KILL = 0x80000000
_SET_NO_NEW_PRIVS, _SET_FILTER = 38, 1
_ALL_THREADS, _KEEP_SPECULATION, _NEW_LISTENER, _ERRNO_FOR_THREADS, _NO_EINTR = 1, 4, 8, 16, 32
_EMPTY_PATH, _IO_URING_SETUP = 0x1000, 425
_MOST_LOGS = 100  # a jump in a filter has only eight bits
_SETS_LOCK = 6, 7, 37, 38  # F_SETLK, F_SETLKW, F_OFD_SETLK and F_OFD_SETLKW
# The flags with which shm_open and Python's mkstemp make a file.
_TEMPORARY = (os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW | os.O_CLOEXEC,)

_libc = ctypes.CDLL(None, use_errno=True)


def trace_path_calls(changes_only: bool, logs: Sequence[int]) -> None:
    """From now on, a tracer sees each call that uses a path, or those that a listener would."""
    rules = dict(_rules(_TRACE, changes_only, not changes_only, logs))
    # A call that goes to a listener would pass the tracer by.
    rules[this_machine().seccomp] = _by_flag(1, _NEW_LISTENER, _FAIL | errno.EBUSY, _ALLOW)
    # A 32-bit program has other numbers for its calls, and would not be redirected.
    _install(_program(rules, _ALLOW if changes_only else _KILL), 0)


def install_listener(with_temporary: bool = False, logs: tuple[int, ...] = ()) -> int:
    """From now on, each call that may change or lock a file waits for the returned listener.

    `with_temporary`: so do mkstemp and shm_open. `logs`: so does each write to these descriptors.
    """
    program, flags = listener_program(with_temporary, logs), _NEW_LISTENER | _ERRNO_FOR_THREADS
    try:
        return _install(program, flags | _NO_EINTR)
    except OSError:  # Linux has that flag since 5.19
        return _install(program, flags)


@cache
def listener_program(with_temporary: bool, logs: tuple[int, ...]) -> bytes:
    return _program(dict(_rules(_NOTIFY, True, with_temporary, logs)))


def _rules(
    action: int, changes_only: bool, with_temporary: bool, logs: Sequence[int]
) -> Iterator[tuple[int, list[Instruction]]]:
    yield _IO_URING_SETUP, _always(_FAIL | errno.ENOSYS)  # its requests pass all filters by
    for number, syscall in syscalls_on(this_machine()).items():
        if syscall.name == "fcntl":
            yield number, _by_value(1, _SETS_LOCK, action, _always(_ALLOW))
        elif syscall.name == "write":
            yield number, _by_value(0, logs[:_MOST_LOGS], action, _always(_ALLOW))
        elif syscall.name == "flock":
            yield number, _by_flag(1, fcntl.LOCK_NB, _ALLOW, action)
        elif syscall.name == "newfstatat" and not changes_only:  # glibc's fstat has no path
            yield number, _by_flag(3, _EMPTY_PATH, _ALLOW, action)
        elif changes_only and syscall.is_open and syscall.flags is not None:
            rule = _by_flag(syscall.flags, os.O_ACCMODE | os.O_CREAT | os.O_TRUNC, action, _ALLOW)
            yield (
                number,
                _by_value(syscall.flags, () if with_temporary else _TEMPORARY, _ALLOW, rule),
            )
        elif syscall.may_change_content or not changes_only:
            yield number, _always(action)


def _always(action: int) -> list[Instruction]:
    return [(_RETURN, 0, 0, action)]


def _by_flag(argument: int, flags: int, if_any: int, if_none: int) -> list[Instruction]:
    test = [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument), (_IF_SET, 0, 1, flags)]
    return [*test, *_always(if_any), *_always(if_none)]


def _by_value(
    argument: int, values: Sequence[int], if_listed: int, otherwise: list[Instruction]
) -> list[Instruction]:
    rule = [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument)]
    for value in values:
        rule += [(_IF_EQUAL, 0, 1, value), *_always(if_listed)]
    return rule + otherwise


def _program(rules: Mapping[int, list[Instruction]], if_foreign: int = _ALLOW) -> bytes:
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, this_machine().audit_arch)]
    program += [*_always(if_foreign), (_LOAD, 0, 0, _NUMBER)]
    for number, rule in rules.items():
        program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    return b"".join(struct.pack("HBBI", *each) for each in program + _always(_ALLOW))


def _install(program: bytes, flags: int) -> int:
    code, word = ctypes.create_string_buffer(program), ctypes.c_ulong
    header = (word * 2)(len(program) // 8, ctypes.addressof(code))
    call = this_machine().seccomp, _SET_FILTER, flags | _ALL_THREADS | _KEEP_SPECULATION
    result: int = _libc.syscall(*map(word, call), header)
    if result < 0 and ctypes.get_errno() == errno.EACCES:  # all but root must give up setuid
        _libc.prctl(_SET_NO_NEW_PRIVS, *map(word, (1, 0, 0, 0)))
        result = _libc.syscall(*map(word, call), header)
    if result < 0:
        raise OSError(f"seccomp is not allowed here ({os.strerror(ctypes.get_errno())})")
    return result
