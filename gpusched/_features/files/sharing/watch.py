"""Decides, in the observer's threads, whether a trial's system call may go ahead."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from gpusched._features.files.sharing.appends import Appends
from gpusched._features.files.sharing.exempt import Exemptions
from gpusched._features.files.sharing.observer import Blocked
from gpusched._features.files.sharing.roots import Roots
from gpusched._features.files.sharing.undo import AbandonedFolders, back_up
from gpusched._features.files.sharing.workspace import Workspace
from gpusched._features.files.sharing.writes import (
    REMOVALS,
    Write,
    WriteLog,
    Writer,
    is_lock_file,
    with_content,
)
from gpusched._tracing.syscalls import Effect
from gpusched._tracing.views import Use, is_within


@dataclass(eq=False, kw_only=True)
class WatchedTrial(Writer):
    backups: Path
    is_alone: bool  # it runs beside no other, on the real paths
    workspace: Workspace | None = None
    size: int = 0  # of the versions that it has written, once it has ended
    is_blocked: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)  # ranks connect one each


@dataclass
class Clash:
    trial: WatchedTrial  # the later of the writers, which has to start again
    path: str | None  # None if its writes cannot be observed
    rivals: list[Writer] = field(default_factory=list)
    has_happened: bool = False  # or else the write was blocked in time
    is_removal: bool = False


@dataclass
class Watch:
    log: WriteLog
    appends: Appends
    roots: Roots
    exemptions: Exemptions
    on_clash: Callable[[Clash], None]
    abandoned: AbandonedFolders = field(default_factory=AbandonedFolders)

    def on_uses(self, trial: WatchedTrial, uses: list[Use] | None) -> None:
        with trial.lock:
            if trial.is_blocked:
                raise Blocked
            try:
                if uses is not None:
                    self._check_call(trial, uses)
            except OSError:
                uses = None
            if uses is None and (trial.workspace or not trial.is_alone):
                self._block(Clash(trial, None))

    def _check_call(self, trial: WatchedTrial, uses: list[Use]) -> None:
        workspace, source = trial.workspace, uses[0].path
        if workspace and workspace.holds(source):
            source = str(workspace.place(source))
        for use in [*with_content(uses, source)]:
            if use.effect == Effect.WRITE:
                self._note_write(trial, use)
            elif workspace and workspace.note(use):
                continue
            elif use.effect == Effect.LOOK:
                trial.looked_up.add(use.path)
            elif use.effect == Effect.LOCK:
                self.log.locked.add(use.path)
            elif use.effect.changes and use.effect != Effect.ATTRIBUTES:
                self._check_write(trial, use)

    def _note_write(self, trial: WatchedTrial, use: Use) -> None:
        if use.path in self.appends.inherited and not self.exemptions.cover(use.path):
            self.log.add(trial, use._replace(effect=Effect.APPEND), may_clash=False)
            self.appends.add(trial, use.path, count=use.flags)

    def _check_write(self, trial: WatchedTrial, use: Use) -> None:
        path, effect = use.path, use.effect
        if self.exemptions.cover(path):
            return
        holds_root = effect in REMOVALS and any(is_within(r, path) for r in self.roots.paths)
        if not trial.is_alone and (holds_root or self.roots.around(path)):
            self._block(Clash(trial, path))
        if effect == Effect.MAKE_FOLDER and path in self.abandoned.paths:
            if self.log.others(trial, path):
                self.abandoned.paths.discard(path)
            else:
                self.abandoned.remove(path)  # or the call would fail
        write = self.log.add(trial, use, may_clash=not trial.is_alone)
        if not isinstance(write, Write):
            if write:
                self._block(Clash(trial, path, write, is_removal=effect in REMOVALS))
        elif effect == Effect.APPEND:
            is_lock = path in self.log.locked and is_lock_file(path)
            if write.effects == {Effect.APPEND} and not is_lock:
                self.appends.add(trial, path)
        elif not (effect == Effect.UPDATE and path in self.log.locked):
            back_up(path, write, effect, trial.backups)

    def _block(self, clash: Clash) -> NoReturn:
        clash.trial.is_blocked = True
        self.on_clash(clash)
        raise Blocked
