"""Between the event loop and the threads that block for it."""

import queue
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import anyio

T = TypeVar("T")


class Mailbox:
    """Carries calls into the loop from any thread. A byte other than 0 is a signal's number."""

    def __init__(self) -> None:
        self._reader, self.writer = socket.socketpair()
        self._reader.setblocking(False)
        self.writer.setblocking(False)
        self._calls: deque[Callable[[], object]] = deque()

    def post(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        with suppress(OSError):  # full, so the loop will wake; or closed, so the run is over
            self.writer.send(b"\0")

    async def deliver(self, on_signal: Callable[[int], None]) -> None:
        while True:
            await anyio.wait_readable(self._reader)
            with suppress(BlockingIOError):
                for number in filter(None, self._reader.recv(4096)):
                    on_signal(number)
            while self._calls:
                self._calls.popleft()()

    def close(self) -> None:
        self._reader.close()
        self.writer.close()


class Pending(Generic[T]):
    def __init__(self) -> None:
        self.done = anyio.Event()
        self.value: T
        self.error: BaseException | None = None

    async def result(self) -> T:
        await self.done.wait()
        if self.error is not None:
            raise self.error
        return self.value


class SerialThread:
    """Runs blocking calls in the order given, in the one thread that calls `serve`."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def serve(self) -> None:
        while job := self._jobs.get():
            job()

    def serve_in_thread(self, name: str) -> None:
        self._thread = threading.Thread(target=self.serve, name=f"gpusched-{name}", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., T], *args: Any) -> Pending[T]:
        pending: Pending[T] = Pending()

        def job() -> None:
            try:
                pending.value = function(*args)
            except BaseException as error:
                pending.error = error
            finally:
                self.mailbox.post(pending.done.set)

        self._jobs.put(job)
        return pending

    def post(self, job: Callable[[], None]) -> None:
        """Queues a job that cannot raise, and does not wake the loop when it ends."""
        self._jobs.put(job)

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return await self.submit(function, *args).result()

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread:
            self._thread.join()


class Notifier:
    """Wakes every task that waits for something to change."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        event, self._event = self._event, None
        if event:
            event.set()

    def next_notice(self) -> anyio.Event:
        """Returns the event to wait for. Take it before reading the state, to miss no change."""
        self._event = self._event or anyio.Event()
        return self._event
