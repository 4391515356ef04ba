"""A new interpreter's start, and the payload: the file in which the objective reaches it.

The file holds large arrays as they lie in memory, then a series of pickles that share one memo,
then a label. Arrays are mapped copy-on-write, so all trials share one copy.
"""

import io
import mmap
import os
import pickle
import socket
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from gpusched._worker.objective import Work
from gpusched._worker.start.forking import InheritedState, finish_background_writes
from gpusched._worker.start.template import Template
from gpusched._worker.trial import run_trial, unbuffer_native_output

FOOTER = struct.Struct("!Q")  # where the label starts


@dataclass(frozen=True)
class Label:
    buffers: list[tuple[int, int]]
    pickles_start: int
    path: list[str]
    argv: list[str]
    main_attributes: dict[str, Any]
    main_spec_name: str | None
    imports: list[str]  # modules whose variables are sent only where they differ from the import


class Payload:
    def __init__(self, descriptor: int) -> None:
        self._view = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
        (self._label_start,) = FOOTER.unpack(self._view[-FOOTER.size :])
        self._label: Label = pickle.loads(self._view[self._label_start :])

    def take_callers_place(self) -> None:
        label = self._label
        sys.path[:], sys.argv[:] = label.path, label.argv
        main = ModuleType("__main__")
        vars(main).update(label.main_attributes)
        main.__spec__ = ModuleSpec(label.main_spec_name, None) if label.main_spec_name else None
        self._bootstrap = sys.modules["__main__"]
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main

    def load(self) -> Work:
        """In the trial, not the template: unpickling may start CUDA or a framework's threads."""
        for name in self._label.imports:
            import_module(name)
        pickles = io.BytesIO(self._view[self._label.pickles_start : self._label_start])
        buffers = [self._view[start:end] for start, end in self._label.buffers]
        unpickler = pickle.Unpickler(pickles, buffers=buffers)
        work: Work = unpickler.load()
        while step := unpickler.load():
            function, args = step
            function(*args)
        return work


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def assign(module: str, path: tuple[str, ...], value: object) -> None:
    owner: object = import_module(module)
    for name in path[:-1]:
        owner = getattr(owner, name, None)
    if owner is not None:
        setattr(owner, path[-1], value)


def with_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def array_view(base: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return type(base)(shape, dtype, base.ravel("K"), offset, strides)


def torch_storage(array: Any, dtype: Any) -> Any:
    torch = import_module("torch")
    untyped = torch.from_numpy(array).untyped_storage()
    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _spawn(command: list[str], payload: int, stacks: int) -> NoReturn:
    for descriptor in (payload, stacks):
        os.set_inheritable(descriptor, True)
    os.execv(command[0], [*command, "trial", str(stacks), str(payload)])


def main() -> None:
    """In a new interpreter, whose arguments are its role and two descriptors."""
    role, descriptor, payload_descriptor = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    for passed in (descriptor, payload_descriptor):
        os.set_inheritable(passed, False)
    payload = Payload(payload_descriptor)
    payload.take_callers_place()
    unbuffer_native_output()
    if role == "trial":
        run_trial(payload.load, descriptor)
        finish_background_writes()
        return
    attempt: Callable[[int], None] = partial(run_trial, payload.load)
    if role == "spawn":
        attempt = partial(_spawn, sys.orig_argv[:-3], payload_descriptor)
    Template(socket.socket(fileno=descriptor), InheritedState(), attempt).serve()
