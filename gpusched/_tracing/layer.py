"""A copy-on-write layer over the whole file system: what a process changes lands in a folder."""

import errno
import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import methodcaller
from os.path import lexists

from gpusched._tracing import attaching
from gpusched._tracing.rewriting import move_across_devices
from gpusched._tracing.syscalls import Effect
from gpusched._tracing.views import REMOVES_FOLDER, Use, View, error, is_folder, is_within

# In a layer's folder: what lies below the working folder, all else, and the names of what is gone.
FILES, ELSEWHERE, _REMOVED = "files", "elsewhere", "removed"
_KERNELS, _SHARED_MEMORY = ("/dev/", "/proc/", "/sys/"), "/dev/shm/"
_NO_REPLACE = 1  # a flag of renameat2

_is_active = False


def is_active() -> bool:
    return _is_active


def enter(folder: str) -> None:
    """From now on this process, with all that it starts, changes only `folder`, until it exits.

    Raises OSError with the reason if that cannot be done.
    """
    global _is_active
    attaching.redirect(Layer(folder, os.getcwd(), View()))
    _is_active = True


def enter_own(folder: str, passed: str, checkpoint: str, keep: bool) -> None:
    """Gives this process a further layer. Processes that name one folder share theirs.

    Changes below `passed` are real. While the folder `checkpoint` holds something, the layer stays
    for a later process to go on with. With `keep` it always does.
    """
    attaching.request(
        partial(Layer.on_top, folder=folder, passed=passed, checkpoint=checkpoint, keep=keep)
    )


def pass_through(folder: str) -> None:
    """Changes below the folder are real from now on."""
    attaching.request(partial(Layer.pass_through, folder=os.path.realpath(folder)))


def put_back(paths: Sequence[str]) -> None:
    """Shows again what was removed or overwritten at these paths, or below them."""
    attaching.request(partial(Layer.put_back, paths=list(map(os.path.realpath, paths))))


def discard() -> None:
    attaching.request(methodcaller("clear"))


class Layer(View):
    def __init__(self, folder: str, home: str, below: View) -> None:
        self._folder, self._home, self._below = os.path.realpath(folder), home.rstrip("/"), below
        self._files, self._elsewhere = (f"{self._folder}/{name}" for name in (FILES, ELSEWHERE))
        self._hidden: set[str] = set()  # neither these nor what they hold is read from below
        self._passed: list[str] = []
        self._on_top: dict[str, Layer] = {}
        self._users, self._checkpoint, self._is_kept = 1, "", False
        # What was in shared memory before is the user's, apart from the segments of CUDA's servers.
        names = os.listdir(_SHARED_MEMORY) if os.path.isdir(_SHARED_MEMORY) else []
        self._in_memory = {name for name in names if not name.startswith("cuda")}

    def on_top(self, folder: str, passed: str, checkpoint: str, keep: bool) -> "Layer":
        if (layer := self._on_top.get(folder)) and layer._users:
            layer._users += 1
            return layer
        layer = self._on_top[folder] = Layer(folder, self._home, self)
        layer._passed, layer._in_memory = [os.path.realpath(passed)], self._in_memory
        layer._checkpoint, layer._is_kept = checkpoint, keep
        if not (keep or layer._has_checkpoint()):
            layer.clear()
        with suppress(FileNotFoundError), open(f"{folder}/{_REMOVED}", "rb") as removed:
            layer._hidden.update(os.fsdecode(removed.read()).split("\0")[:-1])
        return layer

    def pass_through(self, folder: str) -> None:
        self._passed.append(folder)

    def put_back(self, paths: Sequence[str]) -> None:
        for hidden in list(self._hidden):
            if any(is_within(hidden, path) or is_within(path, hidden) for path in paths):
                self._hidden.remove(hidden)
                with suppress(OSError):  # a folder stays, and is merged with the one below
                    os.unlink(self._own(hidden))

    def close(self) -> None:
        self._users -= 1
        if self._users <= 0 and not (self._is_kept or self._has_checkpoint()):
            self.clear()

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _has_checkpoint(self) -> bool:
        return os.path.isdir(self._checkpoint) and bool(os.listdir(self._checkpoint))

    # ---- reading ----

    def find(self, path: str) -> str:
        if self._passes(path):
            return path
        own = self._own(path)
        if self._is_hidden(path):
            return own
        below = self._below.find(path)
        # A folder keeps its identity, since programs compare it with one that they hold open.
        return below if not lexists(own) or (is_folder(own) and is_folder(below)) else own

    def shown(self, place: str) -> str:
        if place.startswith(self._folder):
            if is_within(place, self._files):
                return self._home + place.removeprefix(self._files) or "/"
            if is_within(place, self._elsewhere):
                return place.removeprefix(self._elsewhere) or "/"
        return self._below.shown(place)

    def listing(self, folder: str) -> dict[str, str] | None:
        if self._passes(folder):
            return None
        own, is_hidden = self._own(folder), self._is_hidden(folder)
        below = {} if is_hidden else self._below.listing(folder)
        if below is None and not is_folder(own):
            return None
        names = [*(_names(self._below.find(folder)) if below is None else below), *_names(own)]
        places = {name: self.find(os.path.join(folder, name)) for name in names}
        return {name: place for name, place in places.items() if lexists(place)}

    def _content(self, folder: str) -> list[str]:
        names = self.listing(folder)
        return _names(self.find(folder)) if names is None else list(names)

    def _own(self, path: str) -> str:
        if is_within(path, self._home):
            return self._files + path[len(self._home) :]
        return self._elsewhere + path

    def _passes(self, path: str) -> bool:
        if path.startswith(_SHARED_MEMORY):
            if path.split("/")[3] not in self._in_memory:
                return True
        elif f"{path}/".startswith(_KERNELS):
            return True
        return any(is_within(path, folder) for folder in self._passed)

    def _is_hidden(self, path: str) -> bool:
        while path and self._hidden:
            if path in self._hidden:
                return True
            path = path.rpartition("/")[0]
        return False

    # ---- writing ----

    def prepare(self, uses: Sequence[Use]) -> list[str] | None:
        if all(self._passes(use.path) for use in uses):
            return [use.path for use in uses]
        match [use.effect for use in uses]:
            case [Effect.REMOVE]:
                self._check_removable(uses[0].path, bool(uses[0].flags & REMOVES_FOLDER))
                self._remove(uses[0].path)
            case [Effect.MOVE_FROM, Effect.MOVE_TO]:
                self._rename(uses[0].path, uses[1].path, uses[0].flags)
            case _:
                return list(map(self._place_for, uses))
        return None

    def _place_for(self, use: Use) -> str:
        path, place = use.path, self.find(use.path)
        is_unnamed = use.flags & os.O_TMPFILE == os.O_TMPFILE
        if not (use.effect.changes or is_unnamed) or self._passes(path):
            return place
        if not lexists(place):
            return self._new_place(path)
        if use.effect in (Effect.CREATE, Effect.MAKE_FOLDER):
            raise error(errno.EEXIST)
        if use.effect == Effect.ATTRIBUTES or is_unnamed:
            return self._copy_up(path)
        if not stat.S_ISREG(os.lstat(place).st_mode):  # a pipe or device, or an error to come
            return place
        if not os.access(place, os.W_OK):
            raise error(errno.EACCES)
        own = self._copy_up(path, is_emptied=bool(use.flags & os.O_TRUNC))
        if use.effect == Effect.OVERWRITE:
            self._hide(path)
        return own

    def _new_place(self, path: str) -> str:
        parent = self.find(os.path.dirname(path))
        if not stat.S_ISDIR(os.stat(parent).st_mode):
            raise error(errno.ENOTDIR)
        if not os.access(parent, os.W_OK):
            raise error(errno.EACCES)
        self._copy_up(os.path.dirname(path))
        return self._own(path)

    def _copy_up(self, path: str, is_emptied: bool = False) -> str:
        """Gives the layer a file of its own, or a folder without its content."""
        if lexists(own := self._own(path)):
            return own
        if path in (self._home, "/"):
            os.makedirs(own)
            return own
        self._copy_up(os.path.dirname(path))
        mode = os.lstat(place := self.find(path)).st_mode
        if stat.S_ISDIR(mode):
            os.mkdir(own, stat.S_IMODE(mode) | stat.S_IRWXU)
        elif is_emptied or not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            os.mknod(own, mode)
        else:
            try:
                shutil.copy2(place, own, follow_symlinks=False)
            except OSError:
                _unlink(own)
                raise
        return own

    def _copy_up_all(self, path: str) -> str:
        if self._passes(path):
            return path
        for name in self._content(path) if is_folder(self.find(path)) else ():
            self._copy_up_all(f"{path}/{name}")
        return self._copy_up(path)

    def _check_removable(self, path: str, as_folder: bool) -> None:
        if stat.S_ISDIR(os.lstat(self.find(path)).st_mode) != as_folder:
            raise error(errno.ENOTDIR if as_folder else errno.EISDIR)
        if as_folder and self._content(path):
            raise error(errno.ENOTEMPTY)

    def _remove(self, path: str) -> None:
        if is_folder(own := self._own(path)):
            shutil.rmtree(own)
        else:
            _unlink(own)
        self._hide(path)

    def _hide(self, path: str) -> None:
        if self._is_hidden(path) or not lexists(self._below.find(path)):
            return
        self._copy_up(os.path.dirname(path))  # so that its listing is known to differ
        self._hidden.add(path)
        with open(f"{self._folder}/{_REMOVED}", "ab") as removed:
            removed.write(os.fsencode(path) + b"\0")

    def _rename(self, source: str, target: str, flags: int) -> None:
        moves_folder = stat.S_ISDIR(os.lstat(self.find(source)).st_mode)
        if flags & ~_NO_REPLACE or target.startswith(source + "/"):
            raise error(errno.EINVAL)
        if lexists(self.find(target)):
            if flags:
                raise error(errno.EEXIST)
            if source == target:
                return
            self._check_removable(target, moves_folder)
        new = target if self._passes(target) else self._new_place(target)
        old = self._copy_up_all(source)
        try:
            os.replace(old, new)
        except OSError as failure:
            if failure.errno != errno.EXDEV:
                raise
            move_across_devices(old, new)
        for path in (source, target):
            if not self._passes(path):
                self._hide(path)


def _names(place: str) -> list[str]:
    return os.listdir(place) if is_folder(place) else []


def _unlink(place: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(place)
