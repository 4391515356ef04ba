"""Puts the parts that isolate trials' files together for one `optimize` call."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from gpusched._engine.protocols import Hook
from gpusched._features.files.extension import IsolateFiles
from gpusched._features.files.places import (
    base_of,
    open_logs,
    shown,
    storage_files,
    with_temporary_files,
)
from gpusched._features.files.redirection import obstacle
from gpusched._features.files.sharing.appends import Appends
from gpusched._features.files.sharing.clashes import Clashes
from gpusched._features.files.sharing.exempt import Exemptions
from gpusched._features.files.sharing.hook import SharedFiles
from gpusched._features.files.sharing.observer import Observer
from gpusched._features.files.sharing.roots import Roots
from gpusched._features.files.sharing.watch import Clash, Watch
from gpusched._features.files.sharing.writes import WriteLog
from gpusched._tracing.seccomp import listener_program

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._study.parts import Parts


@contextmanager
def shared_files(search: "Search") -> Iterator[Callable[["Parts"], Hook] | None]:
    logs = open_logs(unless_in=search.settings.shared)
    search.work.extensions.insert(0, IsolateFiles(logs))
    if any(path == path.parent for path in search.settings.shared):
        yield None
        return
    with suppress(OSError):  # an unknown machine is explained when a trial cannot be observed
        listener_program(False, tuple(logs))  # made now, so that forked trials have it
    _load_cuda_module()
    with ExitStack() as resources:
        yield partial(_make_hook, resources, logs, bool(search.hooks.callbacks))


def _load_cuda_module() -> None:
    """CUDA's first user after a boot does this through a setuid program, which no trial can."""
    if os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/nvidia-uvm"):
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(["nvidia-modprobe", "-u", "-c=0"], capture_output=True, timeout=30)


def _make_hook(
    resources: ExitStack, logs: dict[int, str], has_callbacks: bool, parts: "Parts"
) -> Hook:
    run, folder, settings = parts.recorder.summary, parts.recorder.folder, parts.settings
    base = base_of(run)
    private = (each for path in settings.private for each in with_temporary_files(path))
    own = map(str, [folder.path.resolve(), *private, *settings.shared])
    exemptions = Exemptions([*own, *storage_files(parts.study)], os.getcwd(), os.environ)
    common = base, os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir(), sys.prefix
    protected = [*exemptions.paths, *map(os.path.realpath, common), "/dev/shm", "/tmp"]
    log, name = WriteLog(), partial(shown, base=base)
    roots = Roots(folder.home / "private" / "paths", base, protected, log.locked)
    if roots.paths and obstacle():  # the run is resumed on another machine
        roots.paths = []

    def on_clash(clash: Clash) -> None:
        parts.disk_thread.mailbox.post(lambda: clashes.add(clash))

    watch = Watch(log, Appends(logs), roots, exemptions, on_clash)
    clashes = Clashes(parts, watch, name)
    observer = resources.enter_context(closing(Observer()))
    return SharedFiles(parts, observer, watch, clashes, name, has_callbacks)
