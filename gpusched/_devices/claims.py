"""Keeps two gpusched runs off one GPU, whoever their users are.

A claim is a name in Linux's abstract socket namespace. Binding one is atomic, needs no permission
and touches no file, and the kernel frees it however its holder ends. Nothing is sent over it.
"""

import errno
import os
import socket
import struct
import weakref
from contextlib import suppress

from gpusched._devices.host import user_name

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_ANOTHER_RUN = "another gpusched run"
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _drop_inherited() -> None:
    """A forked child would keep a claim alive after its run."""
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_drop_inherited)


def _address(uuid: str) -> str:
    return f"\0gpusched/claim/{uuid}"


def holder_of(uuid: str) -> str | None:
    """Who has claimed the GPU, this run included. Takes nothing."""
    try:
        with socket.socket(socket.AF_UNIX) as asking:
            asking.setblocking(False)
            asking.connect(_address(uuid))
            answer = asking.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    except BlockingIOError:  # its holder is stopped, and has let the questions pile up
        return _ANOTHER_RUN
    except OSError:
        return None
    pid, uid, _ = _CREDENTIALS.unpack(answer)
    return f"{_ANOTHER_RUN} ({f'process {pid} ' if pid else ''}of {user_name(uid)})"


class Claims:
    def __init__(self) -> None:
        self._held: dict[str, socket.socket] = {}

    def __contains__(self, uuid: str) -> bool:
        return uuid in self._held

    def take(self, uuid: str) -> str | None:
        """Claims the GPU. Returns None on success, or else who has it. May raise OSError."""
        if uuid in self._held:
            return None
        claim = socket.socket(socket.AF_UNIX)
        _sockets.add(claim)
        try:
            claim.setblocking(False)
            claim.bind(_address(uuid))
            claim.listen()
        except OSError as error:
            claim.close()
            if error.errno != errno.EADDRINUSE:
                raise
            return holder_of(uuid) or _ANOTHER_RUN
        self._held[uuid] = claim
        return None

    def release(self, uuid: str) -> None:
        if claim := self._held.pop(uuid, None):
            claim.close()

    def tidy(self) -> None:
        """Closes the connections that `holder_of` has left, so that the backlog never fills."""
        for claim in self._held.values():
            with suppress(OSError):
                for _ in range(socket.SOMAXCONN):
                    claim.accept()[0].close()

    def close(self) -> None:
        for uuid in list(self._held):
            self.release(uuid)
