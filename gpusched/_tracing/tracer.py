"""Serves the system calls of a tree of processes through their views, with ptrace.

Unlike a mount, ptrace needs no privilege or user namespace, and a path can be missing, removed or
renamed over. Unlike a preloaded library, it reaches static programs and a running process.
"""

import ctypes
import errno
import os
import re
import signal
from contextlib import suppress

from gpusched._tracing.calls import Call
from gpusched._tracing.rewriting import Finish, Process, Rewriter
from gpusched._tracing.syscalls import syscalls_on, this_machine
from gpusched._tracing.views import View

_CONTINUE, _TO_NEXT_SYSCALL, _GET_EVENT, _GET_REGISTERS, _SET_REGISTERS = (
    7,
    24,
    0x4201,
    0x4204,
    0x4205,
)
_SEIZE, _INTERRUPT, _LISTEN = 0x4206, 0x4207, 0x4208
_MARK_SYSCALLS, _FOLLOW_CHILDREN, _SEE_EXEC, _SEE_SECCOMP, _DIE_WITH_TRACER = 1, 14, 16, 128, 2**20
_EVENTS_OF_NEW_TASK, _EVENT_SECCOMP, _EVENT_STOP = (1, 2, 3), 7, 128
_SYSCALL_STOP, _ALL_TASKS = signal.SIGTRAP | 0x80, 0x40000000

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes, _ptrace.restype = [ctypes.c_long] * 4, ctypes.c_long


def ptrace(request: int, task: int, address: int = 0, data: int = 0) -> None:
    if _ptrace(request, task, address, data) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Tracer:
    def __init__(self, pid: int, view: View, is_filtered: bool) -> None:
        """Attaches to the process. Raises OSError if that is forbidden.

        `is_filtered`: a seccomp filter picks the calls, so the process depends on the tracer for
        life. Otherwise it stops at every call, and runs on freely when the tracer exits.
        """
        self._machine, self._is_filtered = this_machine(), is_filtered
        self._syscalls = {
            number: syscall
            for number, syscall in syscalls_on(self._machine).items()
            if is_filtered or syscall.may_change_content
        }
        self._registers = (ctypes.c_long * 64)()
        self._vector = (ctypes.c_long * 2)(ctypes.addressof(self._registers), 512)
        self._rewriter = Rewriter()
        self._processes = {pid: Process(view, owns_view=True)}  # by the ids of their threads
        # The threads that will stop when their call returns, with its own arguments.
        self._in_call: dict[int, tuple[list[int], Finish | None]] = {}
        self._seize(pid)
        seen = {pid}
        while new := set(map(int, os.listdir(f"/proc/{pid}/task"))) - seen:
            for task in new:
                with suppress(OSError):  # it has ended, or a traced thread has started it
                    self._seize(task)
            seen |= new

    def _seize(self, task: int) -> None:
        options = _MARK_SYSCALLS | _FOLLOW_CHILDREN | _SEE_EXEC
        if self._is_filtered:
            ptrace(_SEIZE, task, 0, options | _SEE_SECCOMP | _DIE_WITH_TRACER)
        else:
            ptrace(_SEIZE, task, 0, options)
            ptrace(_INTERRUPT, task)

    def run(self) -> None:
        """Returns when the last traced process has ended."""
        with suppress(ChildProcessError):
            while True:
                self._on_status(*os.waitpid(-1, _ALL_TASKS))

    def _on_status(self, task: int, status: int) -> None:
        if os.WIFSTOPPED(status):
            with suppress(ProcessLookupError, FileNotFoundError):  # it was killed meanwhile
                self._on_stop(task, os.WSTOPSIG(status), status >> 16)
            return
        self._in_call.pop(task, None)
        process = self._processes.pop(task, None)
        if process and process.owns_view and process not in self._processes.values():
            process.view.close()

    def _on_stop(self, task: int, number: int, event: int) -> None:
        process = self._process_of(task)
        if event == _EVENT_STOP and number != signal.SIGTRAP:  # as by SIGSTOP: it stays so
            ptrace(_LISTEN, task)
            return
        if number == _SYSCALL_STOP and task in self._in_call:
            self._leave(task, *self._in_call.pop(task))
        elif number == _SYSCALL_STOP or event == _EVENT_SECCOMP:
            self._enter(task, process)
        elif event in _EVENTS_OF_NEW_TASK:
            self._await_child(task)
        elif event and task in self._in_call and event != _EVENT_STOP:
            self._in_call[task] = [], None  # exec has replaced the registers
        stops_again = task in self._in_call or not self._is_filtered
        passed_on = 0 if event or number == _SYSCALL_STOP else number
        ptrace(_TO_NEXT_SYSCALL if stops_again else _CONTINUE, task, 0, passed_on)

    def _process_of(self, task: int) -> Process:
        """A new thread shares its process's view, and a new process inherits its parent's."""
        if task not in self._processes:
            with open(f"/proc/{task}/status", "rb") as status:
                leader, parent = map(int, re.findall(rb"\n(?:Tgid|PPid):\s+(\d+)", status.read()))
            known = self._processes.get(leader)
            creator = self._processes.get(parent) or next(iter(self._processes.values()))
            self._processes[task] = known or Process(creator.view)
        return self._processes[task]

    def _await_child(self, task: int) -> None:
        """Meets a new task while its parent is held, since an orphan would not know its view."""
        child = ctypes.c_ulong()
        ptrace(_GET_EVENT, task, 0, ctypes.addressof(child))
        if child.value not in self._processes:
            with suppress(ChildProcessError):
                self._on_status(*os.waitpid(child.value, _ALL_TASKS))

    def _enter(self, task: int, process: Process) -> None:
        machine, registers = self._machine, self._registers
        ptrace(_GET_REGISTERS, task, 1, ctypes.addressof(self._vector))
        given, finish = [], None
        if syscall := self._syscalls.get(registers[machine.number]):
            given = [registers[index] for index in machine.arguments]
            call = Call(task, syscall, given)
            changed, finish = self._rewriter.rewrite(call, process, registers[machine.stack])
            if changed != given:
                self._set_registers(task, changed)
        if finish or not self._is_filtered:
            self._in_call[task] = given, finish

    def _leave(self, task: int, given: list[int], finish: Finish | None) -> None:
        if finish is None:
            return
        ptrace(_GET_REGISTERS, task, 1, ctypes.addressof(self._vector))
        try:
            result = finish(self._registers[self._machine.result])
        except OSError as error:
            result = -(error.errno or errno.EIO)
        self._set_registers(task, given, result)  # compiled code relies on its arguments

    def _set_registers(self, task: int, arguments: list[int], result: int | None = None) -> None:
        for index, value in zip(self._machine.arguments, arguments, strict=True):
            self._registers[index] = value
        if result is not None:
            self._registers[self._machine.result] = result
        ptrace(_SET_REGISTERS, task, 1, ctypes.addressof(self._vector))
