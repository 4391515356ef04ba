"""Pauses a run when a file that its trials load is edited, so that two versions are never ranked.

A process of a trial names each file before it loads it, and waits for the answer
(`_worker/sources.py`). Files that have been named once are also looked at every second.
"""

import os
import secrets
import socket
import time
from collections.abc import Iterable
from contextlib import suppress

import anyio
from msgspec.structs import replace

from gpusched._engine.attempt import Attempt
from gpusched._engine.mailbox import Notifier
from gpusched._engine.protocols import Hook
from gpusched._features.code_changes.nodes import publish_and_compare, versions_by_name
from gpusched._model.events import Event, Steered, json_safe
from gpusched._model.messages import peer_user
from gpusched._model.outcome import Outcome
from gpusched._record.sources import digests, run_by
from gpusched._study.parts import Parts
from gpusched._views.lines import quoted_path
from gpusched._worker import sources
from gpusched._worker.modules import is_library_file

_LOOK_SECONDS = 1.0
_CLOCK_TICK = 0.01  # A file's time may be behind the clock by this much.


def _is_read_in_pieces(path: str) -> bool:
    return path.endswith((".sh", ".bash", ".R")) or not os.path.splitext(path)[1]


class SourceFiles:
    """The present digests of the files that trials load. It reads the disk."""

    def __init__(self) -> None:
        self._digests: dict[str, tuple[tuple[int, ...], str]] = {}  # after the file's stamp

    def look_at(
        self, paths: Iterable[str], recorded: Iterable[str], since: float
    ) -> dict[str, str]:
        """A file that is new to the run, and was written `since`, is left out as an output."""
        found, known = {}, {*recorded, *self._digests}
        for path in paths:
            with suppress(OSError, KeyError):
                stat = os.stat(path)
                is_output = stat.st_mtime >= since - _CLOCK_TICK
                if path not in known and (is_output or is_library_file(path)):
                    continue
                stamp = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
                if self._digests.get(path, [None])[0] != stamp:
                    self._digests[path] = stamp, digests([path])[path]
                found[path] = self._digests[path][1]
        return found

    def inode(self, path: str) -> int:
        return self._digests[path][0][0]

    def look_again(self) -> dict[str, str]:
        return self.look_at(list(self._digests), (), 0.0)


class CodeChanges(Hook):
    def __init__(self, parts: Parts) -> None:
        self._isolation, self._scheduler, recorder = (
            parts.isolation,
            parts.scheduler,
            parts.recorder,
        )
        self._recorder, self._run, self._disk_thread = recorder, recorder.summary, parts.disk_thread
        self._files = SourceFiles()
        self._changed: dict[str, str] = {}  # the digests that nobody has accepted yet
        self._settled = Notifier()
        self._has_paused = False
        self._first_start = 0.0
        self._waiting: list[int] = []  # the numbers of the trials that wait for an answer
        self._attempts: dict[int, Attempt] = {}
        self._open_scripts: dict[int, dict[str, tuple[int, str]]] = {}  # inodes and digests
        self._address = f"gpusched-code-{secrets.token_hex(12)}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{self._address}")
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._parts, self._comparing = parts, anyio.Lock(fast_acquire=True)
        self._published: dict[str, str] | None = None  # the versions that other runs can see
        recorder.subscribe([Steered], self._on_steered)

    def holds_back_trials(self) -> bool:
        return self._published is None and self._parts.source.lease is not None

    async def _compare_with_other_runs(self) -> None:
        """Stops this run if another on its study has a different version of a file."""
        if (lease := self._parts.source.lease) is None:
            return
        async with self._comparing:
            run, parts = self._run, self._parts
            files = {path: run.digest_of(path) or "" for path in run.sources}
            versions = versions_by_name({**files, **self._recorder.expected_sources}, run)
            if versions == self._published:
                return
            new = versions.keys() - (self._published or {}).keys()
            checked = set() if parts.settings.accept_changes else new
            try:
                await parts.study_thread.call(
                    publish_and_compare, lease, versions, checked, self._recorder
                )
            except Exception as error:
                self._scheduler.fail(error)
                for attempt in self._attempts.values():
                    attempt.halt("interrupted", str(error), at_once=True)
            self._published = versions
            parts.pool.changed.notify()

    async def before_attempt(self, attempt: Attempt) -> None:
        self._attempts[attempt.number] = attempt
        is_first, self._first_start = not self._first_start, self._first_start or time.time()
        attempt.variables[sources.VARIABLE] = f"{self._address} {attempt.number}"
        if configs := self._scripts_configs():
            files = await self._disk_thread.call(self._files.look_at, configs, configs, 0.0)
            if is_first:  # The script itself may have written them.
                self._recorder.note_sources(json_safe(files), attempt.number)
            await self._wait_until_accepted(files, attempt.number)

    def _scripts_configs(self) -> list[str]:
        """The files that a script's arguments name, which its objective may read anew."""
        run = self._run
        is_script = run.invocation is not None and run.invocation.command in ("run", "library")
        return [path for path in run.sources if not path.endswith(".py")] if is_script else []

    async def validate(self, attempt: Attempt, outcome: Outcome) -> None:
        """A shell reads its script as it goes, so an edit in place reaches a running trial."""
        if not (scripts := self._open_scripts.pop(attempt.number, None)) or self._run.is_queue:
            return
        now = await self._disk_thread.call(self._files.look_again)
        self._judge(now, attempt.number)
        for path, (inode, digest) in scripts.items():
            if now.get(path, digest) != digest and self._files.inode(path) == inode:
                reason = f"{self._run.name_of(path)} was edited while it ran"
                self._isolation.discard(attempt.number, reason)

    def after_tell(self, number: int) -> None:
        self._attempts.pop(number, None)
        self._open_scripts.pop(number, None)

    async def during_run(self) -> None:
        await self._compare_with_other_runs()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_looking)
            while True:
                await anyio.wait_readable(self._listener)
                try:
                    tasks.start_soon(self._answer, self._listener.accept()[0])
                except OSError:  # There are too many open files; the process waits its turn.
                    await anyio.sleep(_LOOK_SECONDS)

    async def after_run(self) -> None:
        self._listener.close()

    async def _keep_looking(self) -> None:
        while True:
            await anyio.sleep(_LOOK_SECONDS)
            self._judge(await self._disk_thread.call(self._files.look_again), self._next_trial())
            for number in self._attempts.keys() & self._waiting:
                self._attempts[number].conversation.heard()

    async def _answer(self, connection: socket.socket) -> None:
        """Closing the connection is the answer: the process may go on."""
        with connection, suppress(OSError, ValueError, KeyError):
            if peer_user(connection) != os.geteuid():
                return
            await anyio.wait_readable(connection)
            request = os.fsdecode(connection.recv(sources.LONGEST_REQUEST))
            trial, kind, cwd, *words = request.split("\0")
            number, recorded = int(trial), set(self._run.sources)

            # A command is named before it has written its own files, and a module after.
            started = self._run.trials[number].attempts[-1].started
            since = self._first_start if kind == sources.COMMAND else started

            def look() -> dict[str, str]:
                named = run_by(words, cwd) if kind == sources.COMMAND else words
                paths = (os.path.normpath(os.path.join(cwd, name)) for name in named)
                return self._files.look_at(paths, recorded, since)

            files = await self._disk_thread.call(look)
            await self._wait_until_accepted(files, number)
            for path in filter(_is_read_in_pieces, files):
                version = self._files.inode(path), self._run.digest_of(json_safe(path)) or ""
                self._open_scripts.setdefault(number, {})[path] = version

    async def _wait_until_accepted(self, files: dict[str, str], number: int) -> None:
        self._judge(files, number)
        self._waiting.append(number)
        try:
            while not self._changed.keys().isdisjoint(files):
                await self._settled.next_notice().wait()
        finally:
            self._waiting.remove(number)
        await self._compare_with_other_runs()

    def _judge(self, files: dict[str, str], number: int) -> None:
        run, had_changed = self._run, bool(self._changed)
        # A queue ranks nothing, and its jobs may edit files for the next ones, as in a shell.
        if run.is_queue:
            self._recorder.note_sources(json_safe(files), number)
            return
        for path, digest in files.items():
            recorded = run.digest_of(json_safe(path))
            if recorded in (None, digest):
                self._changed.pop(path, None)
            else:
                self._changed[path] = digest
        new = {p: digest for p, digest in json_safe(files).items() if p not in run.sources}
        self._recorder.note_sources(new, number)
        if self._changed and not had_changed:
            self._pause()
        elif had_changed and not self._changed:
            self._settled.notify()
            if self._has_paused:
                self._steer(paused=False)

    def _pause(self) -> None:
        names = ", ".join(map(self._run.name_of, self._changed))
        self._recorder.warn(
            f"{names} has changed ({time.strftime('%H:%M:%S')}), so the run is paused. Undo the "
            "edit, and it goes on by itself. To rank trials of both versions together: "
            f"gpusched control continue {quoted_path(self._recorder.folder)}"
        )
        if not self._scheduler.course.paused:
            self._steer(paused=True)

    def _steer(self, paused: bool) -> None:
        self._has_paused = paused
        self._scheduler.steer(replace(self._scheduler.course, time=0.0, paused=paused))

    def _on_steered(self, event: Event) -> None:
        """The order to continue accepts the new version."""
        if isinstance(event, Steered) and not event.paused and self._changed:
            changed, self._changed, self._has_paused = self._changed, {}, False
            first = min(self._waiting, default=self._next_trial())
            self._recorder.note_sources(json_safe(changed), first)
            self._settled.notify()

    def _next_trial(self) -> int:
        return max(self._run.trials, default=-1) + 1
