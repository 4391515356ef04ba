"""How a traced process sees the file system.

A *path* is the name that the process knows. Its *place* is where the kernel finds the file.
"""

import errno
import os
import re
import stat
from collections.abc import Sequence
from typing import NamedTuple

from gpusched._tracing.syscalls import Effect

_MOST_LINKS = 40  # as in the kernel
_PROCESS_LINK = re.compile(r"/proc/\d+(/task/\d+)?/(cwd|root|exe|(fd|ns|map_files)/[^/]+)")
REMOVES_FOLDER = 0x200  # AT_REMOVEDIR, which Use.flags also has for rmdir


class Use(NamedTuple):
    """What one system call is about to do to one path."""

    path: str  # absolute, with its symbolic links resolved
    effect: Effect
    task: int  # the id of the calling thread
    flags: int = 0  # of the call


class View:
    """The file system as it is. A subclass is pickled, and runs in the tracer's process."""

    def find(self, path: str) -> str:
        """The place from which the path is read."""
        return path

    def shown(self, place: str) -> str:
        """The reverse of `find`."""
        return place

    def prepare(self, uses: Sequence[Use]) -> list[str] | None:
        """The places on which a call is to act, or None if it is to succeed without running.

        An OSError becomes the call's own.
        """
        return [self.find(use.path) for use in uses]

    def listing(self, folder: str) -> dict[str, str] | None:
        """The place of each name that the folder may hold. None if the kernel's list is right."""
        return None

    def on_unreadable(self) -> None:
        """Called for a call whose paths may not be read. An OSError becomes the call's own."""

    def close(self) -> None:
        """Called when the process that asked for this view has ended."""


class Resolved(NamedTuple):
    path: str
    is_redirected: bool  # the kernel, left alone, would take another way


def resolve(view: View, task: int, start: str, text: str, follows: bool) -> Resolved | None:
    """Where `text` leads from the place `start`. `follows`: a link at its end is followed.

    None if it names something that has no path, such as a pipe.
    """
    folder = view.shown(start)
    is_redirected, folder = folder != start, folder.rstrip("/")
    if text.startswith("/") and (shown := view.shown(text)) != text:
        is_redirected, text = True, shown
    names, links = text.split("/")[::-1], 0
    while names:
        name = names.pop()
        if name == "..":
            folder = folder.rpartition("/")[0]
        elif name and name != ".":
            entry = f"{folder}/{name}"
            place = view.find(entry)
            is_redirected |= place != entry
            if (target := _link_target(place, task) if names or follows else None) is None:
                folder = entry
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise error(errno.ELOOP)
            if _PROCESS_LINK.fullmatch(entry):
                if _is_opaque(entry, target):
                    return None
                is_redirected |= view.shown(target) != target
            names += view.shown(target).split("/")[::-1]
            folder = "" if target.startswith("/") else folder
    return Resolved(folder or "/", is_redirected)


def _link_target(place: str, task: int) -> str | None:
    if place in ("/proc/self", "/proc/thread-self"):  # or it would be the tracer's own
        return str(task)
    try:
        return os.readlink(place)
    except OSError:
        return None


def _is_opaque(link: str, target: str) -> bool:
    """Whether a link in /proc must be left to the kernel, as /dev/stdout must."""
    if not target.startswith("/") or target.endswith(" (deleted)"):
        return True
    try:
        return "/fd/" in link and bool(os.lstat(link).st_mode & stat.S_IWUSR)
    except OSError:
        return True


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_folder(place: str) -> bool:
    return os.path.isdir(place) and not os.path.islink(place)
