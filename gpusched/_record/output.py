"""An attempt's output.log: bounded, and free of secrets."""

import os
import time

from gpusched._model.text import Secrets

_LONGEST_END = 2**20
_TAIL = 16 * 2**10
_REWRITE_SECONDS = 1.0


class OutputLog:
    """Keeps all output up to a limit; beyond it, the start and an end that moves along."""

    def __init__(self, path: bytes, limit: int, secrets: Secrets) -> None:
        self.error: str | None = None
        self._path = path
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        except OSError as error:
            self._note(error)
            self._descriptor = os.open(os.devnull, os.O_WRONLY)
        self._position = os.fstat(self._descriptor).st_size  # after earlier attempts' output
        self._end_size = max(1, min(_LONGEST_END, limit // 2))
        self._room = limit - self._end_size
        self._beyond = 0
        self._recent = bytearray()
        self._rewrite_at = 0.0
        self._end_is_stale = False
        self._filter = SecretFilter(secrets)

    def write(self, data: bytes) -> None:
        self._keep(self._filter.feed(data))
        self.refresh()

    def refresh(self) -> None:
        """Bring the file's end up to date, at most once a second."""
        if self._end_is_stale and time.monotonic() >= self._rewrite_at:
            self._rewrite_at = time.monotonic() + _REWRITE_SECONDS
            self._end_is_stale = False
            kept = min(self._beyond, self._end_size)
            gap = b"\n[gpusched: %d bytes left out; see --log-limit]\n" % (self._beyond - kept)
            self._put((gap if self._beyond > kept else b"") + self._recent[-kept:])

    def close(self) -> str:
        """Returns the end of the output."""
        self._keep(self._filter.held)
        self._rewrite_at = 0.0
        self.refresh()
        os.close(self._descriptor)
        return self._recent[-_TAIL:].decode(errors="replace")

    def _keep(self, data: bytes) -> None:
        start = data[: self._room]
        self._put(start)
        self._position += len(start)
        self._room -= len(start)
        self._beyond += len(data) - len(start)
        self._end_is_stale |= len(data) > len(start)
        self._recent += data
        del self._recent[: -max(self._end_size if self._beyond else 0, _TAIL)]

    def _put(self, data: bytes) -> None:
        written = 0
        try:
            while written < len(data):
                written += os.pwrite(self._descriptor, data[written:], self._position + written)
        except OSError as error:
            self._note(error)

    def _note(self, error: OSError) -> None:
        self.error = f"{error.strerror} ({os.fsdecode(self._path)})"


class SecretFilter:
    """Hides the secrets in a stream that arrives in pieces."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = {os.fsencode(k): os.fsencode(v) for k, v in secrets.placeholders.items()}
        self.held = b""  # It may be the start of a secret. The stream's end releases it.

    def feed(self, data: bytes) -> bytes:
        data = self.held + data
        for secret, placeholder in self._secrets.items():
            data = data.replace(secret, placeholder)
        cut = min((_start_of_partial(data, secret) for secret in self._secrets), default=len(data))
        self.held = data[cut:]
        return data[:cut]


def _start_of_partial(data: bytes, secret: bytes) -> int:
    start = data.find(secret[:1], max(0, len(data) - len(secret)))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[:1], start + 1)
    return start if start >= 0 else len(data)
