"""Messages over a Unix socket, for the event loop."""

import os
import resource
import secrets
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress

import anyio

from gpusched._model.errors import SetupError
from gpusched._model.messages import Deframer, Message, frame, peer_user
from gpusched._model.units import counted

_PER_TRIAL = 3  # its supervisor's pipe, its listener, and one connection
_OWN = 24
_SPARE = 4096  # for the connections of trials' threads and ranks


class Pipe:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._deframer = Deframer()
        self._sending = anyio.Lock(fast_acquire=True)

    async def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        await self.write(memoryview(frame(message)), descriptors)

    async def write(self, rest: memoryview, descriptors: Sequence[int] = ()) -> None:
        rights = struct.pack(f"{len(descriptors)}i", *descriptors)
        extra = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if descriptors else []
        async with self._sending:
            while rest:
                try:
                    rest = rest[self._socket.sendmsg([rest], extra, socket.MSG_NOSIGNAL) :]
                    extra = []
                except BlockingIOError:
                    await anyio.wait_writable(self._socket)

    def send_now(self, message: Message) -> memoryview:
        """Sends from any thread, without waiting. Returns what did not fit, for `write`."""
        data = memoryview(frame(message))
        try:
            return data[self._socket.send(data, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            return data

    async def receive(self) -> Message | None:
        """Returns the next message, or None once the other end has closed."""
        while (message := self._deframer.pop()) is None:
            await anyio.wait_readable(self._socket)
            try:
                data = self._socket.recv(2**18)
            except BlockingIOError:
                continue
            except ConnectionError:
                return None
            if not data:
                return None
            self._deframer.feed(data)
        return message

    def stop_reading(self) -> None:
        """Ends the stream after what has been sent, even if the other end stays open."""
        self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with suppress(OSError):  # a child that the script forked may hold a copy of this end
            self._socket.shutdown(socket.SHUT_RDWR)
            anyio.notify_closing(self._socket)
        self._socket.close()


class Listener:
    """Where an attempt's processes connect. The name is abstract, so it leaves no file behind."""

    def __init__(self) -> None:
        self.address = f"gpusched-{secrets.token_hex(12)}"
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        self._socket.bind("\0" + self.address)
        self._socket.listen(socket.SOMAXCONN)

    async def wait(self) -> None:
        await anyio.wait_readable(self._socket)

    def accept_all(self) -> Iterator[Pipe]:
        """Accepts this user's waiting connections, and drops others: anyone can find the name."""
        while True:
            try:
                connection, _ = self._socket.accept()
            except BlockingIOError:
                return
            if peer_user(connection) == os.geteuid():
                yield Pipe(connection)
            else:
                connection.close()

    def close(self) -> None:
        self._socket.close()


def make_room_for(trials: int) -> None:
    """Lets this process open its trials' pipes. Raises SetupError if the hard limit is too low."""
    needed = len(os.listdir("/proc/self/fd")) + _OWN + _PER_TRIAL * trials
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < needed:
        raise SetupError(
            f"Running {counted(trials, 'trial')} at once takes {needed} open files, and the limit "
            f"is {hard}. Raise it (ulimit -n), or run fewer trials at once."
        )
    if soft < 2 * needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, needed + _SPARE), hard))
