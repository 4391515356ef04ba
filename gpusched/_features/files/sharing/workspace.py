"""One trial's versions of the paths that have become private, and what it has seen of them."""

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from gpusched._features.files import trees
from gpusched._features.files.sharing.writes import REPLACEMENTS
from gpusched._tracing.syscalls import Effect
from gpusched._tracing.views import Use, is_folder, is_within

State = tuple[int, ...]  # a file's stamp and inode; empty if it is missing
_READING = Effect.READ, Effect.UPDATE, Effect.MOVE_FROM
_LOOKING = Effect.LOOK, Effect.CREATE, Effect.MAKE_FOLDER


def _state(path: str) -> State:
    if (stamp := trees.stamp(path)) is None:
        return ()
    return stamp if stamp == trees.FOLDER else (*stamp, os.lstat(path).st_ino)


def _outline(state: State) -> tuple[int, bool] | None:
    """What a test for a file tells a program: its kind, and whether it is empty."""
    return (state[0], state[1] == 0) if state else None


def _bytes_read(task: int) -> str | None:
    with suppress(OSError), open(f"/proc/{task}/io") as counters:
        return counters.readline()
    return None


class Workspace:
    """It begins as hard links to the real files. A link becomes a copy before it is changed."""

    def __init__(self, folder: Path, shown: Callable[[str], str]) -> None:
        self.folder, self.roots, self._shown = folder, list[str](), shown
        # What the trial has learnt of others' work: before it wrote these paths itself.
        self.read, self.tested, self.listed = set[str](), set[str](), set[str]()
        self.glimpsed: set[str] = set()  # the roots whose folders it has listed
        self._start: dict[str, State] = {}
        self._linked: set[str] = set()
        self._replaced: set[str] = set()
        self._effects: dict[str, set[Effect]] = {}
        self._first_sizes: dict[str, int] = {}
        self._probe: tuple[str, str | None] | None = None

    def place(self, path: str) -> Path:
        return self.folder / self._shown(path).lstrip("/")

    def holds(self, path: str) -> bool:
        return any(is_within(path, root) for root in self.roots)

    def extend(self, roots: Iterable[str]) -> None:
        """Adds what these paths hold now. A root may contain earlier ones."""
        for root in roots:
            self.place(root).parent.mkdir(parents=True, exist_ok=True)
            for name, _ in trees.entries(Path(root)):
                if not self.holds(path := str(Path(root, name))):
                    self._start[path] = _state(path)
                    if trees.link(Path(path), self.place(path)):
                        self._linked.add(path)
            if not self.holds(root):
                self.roots = [*(old for old in self.roots if not is_within(old, root)), root]

    def inherit(self, other: "Workspace", since: float) -> None:
        """Takes over what an interrupted trial has written into its workspace since that time."""
        for root in self.roots:
            for name, (kind, _, modified) in trees.entries(other.place(root)):
                if kind == stat.S_IFREG and modified >= since * 1e9:
                    path = str(Path(root, name))
                    trees.copy(other.place(path), self.place(path))
                    self._linked.discard(path)
                    self._replaced.add(path)

    def note(self, use: Use) -> bool:
        """Call it before each use that the trial makes. Returns whether the path is private."""
        if not self.holds(use.path):
            if use.effect == Effect.LIST:
                self.glimpsed.update(r for r in self.roots if os.path.dirname(r) == use.path)
            return False
        self._note_learning(use)
        if use.effect.changes:
            self._note_change(use)
        return True

    def _note_learning(self, use: Use) -> None:
        path, effect = use.path, use.effect
        probe, self._probe = self._probe, self._probe if effect == Effect.LOOK else None
        if effect == Effect.LIST:
            self.listed.add(path)
        elif path in self._replaced:
            return
        elif effect in _READING and self._start.get(path, trees.FOLDER) != trees.FOLDER:
            if effect == Effect.UPDATE and path not in self.read:
                self._probe = path, _bytes_read(use.task)
            self.read.add(path)
        elif effect in (*_LOOKING, *_READING):
            self.tested.add(path)
        elif effect == Effect.OVERWRITE and probe == (path, _bytes_read(use.task) or ""):
            self.read.remove(path)  # HDF5 opens a file once, and reads nothing, before it truncates

    def _note_change(self, use: Use) -> None:
        path, place = use.path, self.place(use.path)
        fails = use.effect in (Effect.CREATE, Effect.MAKE_FOLDER) and os.path.lexists(place)
        if fails:
            return
        self._effects.setdefault(path, set()).add(use.effect)
        if use.effect in REPLACEMENTS:
            self._replaced.add(path)
        if path in self._linked:
            self._linked.remove(path)
            truncates = use.effect == Effect.OVERWRITE and use.flags & os.O_TRUNC
            if use.effect != Effect.REMOVE:
                trees.unlink_from_others(place, bool(truncates) and os.access(place, os.W_OK))
        if use.effect == Effect.APPEND:
            self._first_sizes.setdefault(path, (trees.stamp(place) or (0, 0))[1])

    @property
    def depends_on_order(self) -> bool:
        """Whether it has learnt anything that a trial with a lower number is likely to change."""
        missing = (self.tested | self.glimpsed) - self._start.keys()
        return bool(self.read or self.listed or missing & self._effects.keys())

    def outdated(self, has_ended: bool) -> list[str]:
        """The paths of which the trial has learnt something that is no longer true."""
        read = self.read - {probe[0]} if (probe := self._probe) and not has_ended else self.read
        found = [path for path in [*read] if _state(path) != self._start[path]]
        found += self.appeared(self.tested)
        for folder in [*self.listed]:
            names = {os.path.basename(p) for p in self._start if os.path.dirname(p) == folder}
            if names != set(os.listdir(folder) if os.path.isdir(folder) else ()):
                found.append(folder)
        return found

    def appeared(self, paths: set[str]) -> list[str]:
        """Those that have come, gone or changed their outline since the trial began."""
        return [p for p in [*paths] if _outline(_state(p)) != _outline(self._start.get(p, ()))]

    def builds_on(self, path: str) -> bool:
        """Whether its change to a file that it found is more than a new version of it."""
        was_file = self._start.get(path, trees.FOLDER) != trees.FOLDER
        return was_file and (path in self.read or not os.path.lexists(self.place(path)))

    def found_roots(self) -> set[str]:
        return self._start.keys() & self.roots

    def overwrote_unseen(self) -> set[str]:
        """The files that it found there, and replaced without having read them."""
        return (self._replaced & self._start.keys()) - self.read

    def changes(self) -> list[str]:
        """The paths that the trial has written, made or removed. A folder precedes its content."""
        found = []
        for path in sorted({*self._effects, *self._replaced}):
            now, start = trees.stamp(self.place(path)), self._start.get(path, ())[:3] or None
            if now != start or (path in self._replaced and (now or os.path.lexists(path))):
                found.append(path)
        return found

    def size(self, changes: list[str]) -> int:
        return sum(stamp[1] for path in changes if (stamp := trees.stamp(self.place(path))))

    def has_only_appended(self, path: str) -> bool:
        return self._effects.get(path) == {Effect.APPEND} and path not in self._replaced

    def commit(self, changes: list[str]) -> None:
        """Makes those changes at the real paths, and removes the workspace."""
        for path in changes:
            own = self.place(path)
            if is_folder(str(own)):
                trees.link(own, Path(path))
            elif self.has_only_appended(path):
                trees.append(own, self._first_sizes[path], Path(path))
            elif os.path.lexists(own) or not is_folder(path):
                trees.move(own, Path(path))
        for path in reversed(changes):
            if not os.path.lexists(self.place(path)) and is_folder(path):
                with suppress(OSError):  # it holds the files of others
                    os.rmdir(path)
        trees.remove(self.folder)
