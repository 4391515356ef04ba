"""Identifies a process in a record, so that a later reader can tell whether it still runs."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any


def start_time(pid: int) -> str | None:
    """Tells a live process from a later one with its pid. None if it is gone or a zombie."""
    with suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
        return None if fields[0] in (b"Z", b"X") else fields[19].decode()
    return None


@cache
def _machine() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _pid_space() -> str:
    """Equal only where a pid means the same process: one boot of one machine, one container."""
    with suppress(OSError):
        return f"{_machine()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def process_mark() -> dict[str, Any]:
    """Identifies this process. The keys are part of the stored format."""
    pid, host = os.getpid(), socket.gethostname()
    return {"space": _pid_space(), "pid": pid, "since": start_time(pid), "host": host}


def is_this_machine(mark: Mapping[str, Any]) -> bool:
    return bool(mark["space"].split()[0] == _machine())


def can_see_process(mark: Mapping[str, Any]) -> bool:
    return mark.get("space") == _pid_space()


def process_is_dead(mark: Mapping[str, Any] | None) -> bool:
    """Whether the marked process has certainly ended."""
    if not mark or not can_see_process(mark):
        return False
    if os.path.exists(f"/proc/{mark['pid']}"):
        return bool(start_time(mark["pid"]) != mark["since"])
    try:
        os.kill(mark["pid"], 0)  # /proc may hide other users' processes; this sends nothing
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
