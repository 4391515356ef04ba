"""Forking the user's process: whether that is safe, and what a fork has to put right."""

import atexit
import ctypes
import fcntl
import gc
import io
import math
import os
import queue
import re
import signal
import stat
import sys
import threading
import time
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpusched._model.outcome import STOP_SIGNALS
from gpusched._worker.process_tree import flush_c_streams

_CUDA_NOT_INITIALIZED = 3
_OMP_PAUSE_HARD = 2
_QUEUE_PAUSE = 0.1  # A queue that gets no shorter in this time is not being worked off.
_HARMLESS_NATIVE = {"jemalloc_bg_thd"}  # pyarrow's allocator
_DRIVERS_THREAD = re.compile(r"cuda[0-9a-f]{11}")  # nvmlInit leaves one on recent drivers
_HARMLESS_PYTHON = {"TMonitor"}  # left idle by a finished tqdm bar
_WRITERS = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
_IGNORED_BY_TEMPLATES = (*STOP_SIGNALS, signal.SIGUSR1)

_replaced: list[object] = []  # collecting a stream or a connection would close it


def cuda_has_started() -> bool:
    """Asks the driver whether CUDA has started, since `cuInit` leaves no other trace."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about threads, which `fork_unsafe_thread` has judged
        return os.fork()


def fork_unsafe_thread() -> str | None:
    """The name of a thread that a forked child would miss, once those that can stop have."""
    me = threading.current_thread()
    for thread in threading.enumerate():
        is_pythons = not isinstance(thread, threading._DummyThread)
        if thread is not me and is_pythons and type(thread).__name__ not in _HARMLESS_PYTHON:
            return thread.name
    if not _native_threads():
        return None
    _stop_openmp_pools()
    if (pid := fork()) == 0:  # libraries that are ready for a fork, like OpenBLAS, stop theirs now
        os._exit(0)
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
    deadline = time.monotonic() + 0.5  # a thread that was told to stop takes a moment
    while (names := _native_threads()) and time.monotonic() < deadline:
        time.sleep(0.002)
    return names[0] if names and not _are_torchs_pool(len(names)) else None


def _are_torchs_pool(count: int) -> bool:
    """The first torch.set_num_threads(n) starts n - 1 nameless threads, which torch starts anew in
    a forked child. If calling it again starts none, then these are they."""
    torch = sys.modules.get("torch")
    if torch is None or count != torch.get_num_threads() - 1:
        return False
    torch.set_num_threads(count + 1)
    return len(_native_threads()) == count


def _native_threads() -> list[str]:
    known = {t.native_id for t in threading.enumerate() if type(t).__name__ in _HARMLESS_PYTHON}
    names = []
    for task in Path("/proc/self/task").iterdir():
        if int(task.name) not in known | {threading.get_native_id()}:
            with suppress(OSError):
                names.append((task / "comm").read_text(errors="replace").strip())
    if not cuda_has_started():
        names = [name for name in names if not _DRIVERS_THREAD.fullmatch(name)]
    return [name for name in names if name not in _HARMLESS_NATIVE]


def _stop_openmp_pools() -> None:
    """GNU OpenMP hangs in a forked child unless its pool was stopped. Wheels bundle their own."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    for path in {line.split(maxsplit=5)[-1] for line in maps if "/libgomp" in line}:
        with suppress(OSError, AttributeError):
            ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)


def _open_files() -> list[Any]:
    return [value for value in gc.get_objects() if type(value) in _WRITERS]


def _flush(files: list[Any]) -> None:
    for file in (sys.stdout, sys.stderr, *files):
        with suppress(Exception):
            file.flush()
    flush_c_streams(None)


def finish_background_writes() -> None:
    """Lets daemon threads, such as a TensorBoard writer's, work off their queues.

    Under plain Python they would go on doing so while the next trial runs.
    """
    if threading.active_count() == 1:
        return
    objects = gc.get_objects()
    _flush([each for each in objects if type(each).__name__ == "EventFileWriter"])
    queues = [each for each in objects if type(each) in (queue.Queue, queue.SimpleQueue)]
    before = math.inf
    while 0 < (waiting := sum(each.qsize() for each in queues)) < before:
        before = waiting
        time.sleep(_QUEUE_PAUSE)


def _database_engines() -> list[Any]:
    """Finds SQLAlchemy's engines, except those whose database lives in the connection."""
    kind = getattr(sys.modules.get("sqlalchemy.engine.base"), "Engine", None)
    engines: Any = (value for value in (gc.get_objects() if kind else ()) if type(value) is kind)
    return [engine for engine in engines if engine.url.database not in (None, "", ":memory:")]


def _become_multiprocessing_child() -> None:
    """Resets `multiprocessing` as its own children do, so the script's workers are left alone."""
    if util := sys.modules.get("multiprocessing.util"):
        vars(sys.modules["multiprocessing.process"])["_children"] = set()
        util._finalizer_registry.clear()
        util._run_after_forkers()
    if module := sys.modules.get("multiprocessing.forkserver"):
        # The script's server is no child of ours, and its workers would have the script's GPUs.
        server, preloaded = module._forkserver, module._forkserver._preload_modules
        server.__init__()
        server._preload_modules = preloaded


def _read_offsets() -> dict[int, int]:
    offsets = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            reading = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if descriptor > 2 and reading and stat.S_ISREG(os.fstat(descriptor).st_mode):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


class InheritedState:
    """What a fork wrongly shares with its parent. Made in the user's process, before it forks."""

    def __init__(self) -> None:
        self._files = _open_files()
        _flush(self._files)  # or every trial would write the buffered text again
        self._offsets = _read_offsets()
        self._engines = _database_engines()
        numbers = (*_IGNORED_BY_TEMPLATES, signal.SIGCHLD)
        self._handlers = {number: signal.getsignal(number) for number in numbers}

    def enter_template(self) -> None:
        with suppress(PermissionError):  # a new interpreter already has its own session
            os.setsid()  # Ctrl-C is for the scheduler, which ends trials in order
        for number in _IGNORED_BY_TEMPLATES:  # Slurm and systemd signal every process
            signal.signal(number, signal.SIG_IGN)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nowhere, descriptor)
        os.close(nowhere)
        _use_own_streams()
        _forget_progress_bars()
        for engine in self._engines:
            _replaced.append(engine.pool)
            engine.dispose(close=False)  # trials must not share the script's connections

    def before_forking(self) -> None:
        """Drops exit hooks and freezes the heap. Call it again after each import."""
        atexit._clear()
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
        gc.freeze()  # the collector would otherwise write to, and so copy, every shared page

    def enter_trial(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _become_multiprocessing_child()
        for descriptor, offset in self._offsets.items():
            with suppress(OSError):
                own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)

    def leave_trial(self) -> None:
        """What the interpreter does on exit, without the cost of tearing modules down."""
        with suppress(BaseException):
            threading._shutdown()  # type: ignore[attr-defined]
        finish_background_writes()
        atexit._run_exitfuncs()
        if children := sys.modules.get("multiprocessing.util"):
            with suppress(BaseException):
                children._exit_function()
        _flush(_open_files() + self._files)


def _use_own_streams() -> None:
    """Makes the output unbuffered, so that a crash loses nothing. A user's own tee stays."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        with suppress(Exception):
            getattr(sys, f"__{name}__").reconfigure(line_buffering=True)
        old = getattr(sys, name)
        if old is None or isinstance(old, io.IOBase):
            raw = io.FileIO(descriptor, "w", closefd=False)
            new = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            _replaced.append(old)
            setattr(sys, name, new)


def _forget_progress_bars() -> None:
    """Replaces tqdm's lock, which forks share: a killed trial could hold it for ever."""
    if bars := sys.modules.get("tqdm.std"):
        bars.TqdmDefaultWriteLock.mp_lock = None
        classes = [bars.tqdm]
        while classes:
            bar = classes.pop()
            classes += bar.__subclasses__()
            if "_lock" in vars(bar):
                bar.set_lock(threading.RLock())
