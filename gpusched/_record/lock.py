"""The lock file that keeps a second run out of a run folder, and shows that the first is alive.

It is locked with flock, but many cluster file systems show that only to the same machine. So the
holder also writes its process into the file, and touches the file every second as a heartbeat.
"""

import fcntl
import json
import os
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpusched._record import processes

SILENT_SECONDS = 20.0  # without a heartbeat, after which a holder on another machine is dead
_LARGEST_CLOCK_ERROR = 600.0
_LARGEST_CONTENT = 2**16


class _Held(NamedTuple):
    descriptor: int
    content: bytes


_held: dict[Path, _Held] = {}


def _drop_inherited() -> None:
    """A forked child shares its parent's locks, and would keep a dead run looking alive."""
    while _held:
        os.close(_held.popitem()[1].descriptor)


os.register_at_fork(after_in_child=_drop_inherited)


def acquire(path: Path, facts: Mapping[str, str], only_if_new: bool = False) -> bool:
    """Takes the lock and writes `facts` into it. Returns False if another run has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL * only_if_new, 0o666)
    try:
        is_free = _flock(descriptor, fcntl.LOCK_EX, tries=10)  # is_held has it for a moment
        is_free = is_free and _holder_has_ended(path)
    except BaseException:
        os.close(descriptor)
        raise
    if not is_free:
        os.close(descriptor)
        return False
    place = {"path": os.path.realpath(path), "inode": os.fstat(descriptor).st_ino}
    content = json.dumps(dict(facts, holder=processes.process_mark() | place)).encode()
    with suppress(OSError):  # a full disk is explained when the log is opened
        os.ftruncate(descriptor, os.write(descriptor, content))
        os.fsync(descriptor)  # or other machines would not see it yet
    _held[path] = _Held(descriptor, _content(descriptor))
    return True


def release(path: Path) -> None:
    if held := _held.pop(path, None):
        with suppress(OSError):
            if _content(held.descriptor) == held.content:
                os.ftruncate(held.descriptor, 0)
        os.close(held.descriptor)


def beat(path: Path) -> None:
    """Renews the heartbeat. Ends this process if another run has taken the lock meanwhile."""
    with suppress(OSError):
        if (held := _held.get(path)) and _content(held.descriptor) != held.content:
            # A clean stop would write into the other run's log. A sudden one is like kill -9.
            with suppress(OSError):
                text = f"gpusched: this run stood still, and another has taken over {path.parent}."
                print(text, file=sys.stderr, flush=True)
            os._exit(1)
        os.utime(path)


def stop_beating(path: Path) -> None:
    """Backdates the heartbeat, so that other machines need not wait for it to run out."""
    with suppress(OSError):
        os.utime(path, (time.time() - 2 * _LARGEST_CLOCK_ERROR,) * 2)


def read(path: Path) -> dict[str, Any]:
    """What the last holder wrote. Empty if there is nothing."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            if not _flock(file.fileno(), fcntl.LOCK_SH, tries=1) or path in _held:
                return True
        is_alive = _holder_is_alive(path)
        return time.time() - _last_beat(path) < SILENT_SECONDS if is_alive is None else is_alive
    except OSError:
        return False


def _holder_is_alive(path: Path) -> bool | None:
    """Checks the holder of a lock that flock shows as free. None if only its heartbeat tells."""
    written = read(path)
    if not (holder := written.get("holder")):  # the nodes of earlier releases wrote only a host
        return False if written.get("host") in (None, socket.gethostname()) else None
    if holder["inode"] != path.stat().st_ino and holder["path"] != os.path.realpath(path):
        return False  # the folder is a copy
    if processes.can_see_process(holder):
        is_own = holder["pid"] == os.getpid()
        return path in _held if is_own else not processes.process_is_dead(holder)
    is_here = holder["host"] == socket.gethostname() and processes.is_this_machine(holder)
    return False if is_here else None


def _holder_has_ended(path: Path) -> bool:
    """Watches the heartbeat where need be, since the clocks of two machines may disagree."""
    if (is_alive := _holder_is_alive(path)) is not None:
        return not is_alive
    last, deadline = _last_beat(path), time.monotonic() + SILENT_SECONDS
    if time.time() - last > _LARGEST_CLOCK_ERROR:
        return True
    host = read(path).get("holder", {}).get("host", "another machine")
    print(f"Waiting to hear whether the run on {host} is still alive.", file=sys.stderr)
    while time.monotonic() < deadline and _holder_is_alive(path) is None:
        time.sleep(0.1)
        if (latest := _last_beat(path)) != last:
            return latest < last or _holder_is_alive(path) is False
    return True


def _last_beat(path: Path) -> float:
    with path.open("rb") as file:  # opening makes NFS fetch the time anew
        return os.fstat(file.fileno()).st_mtime


def _content(descriptor: int) -> bytes:
    return os.pread(descriptor, _LARGEST_CONTENT, 0)


def _flock(descriptor: int, kind: int, tries: int) -> bool:
    for attempt in range(tries):
        time.sleep(0.02 if attempt else 0)
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        except OSError:  # a file system without locks must not bar the run
            pass
        return True
    return False
