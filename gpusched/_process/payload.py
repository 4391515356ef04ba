"""Pickles the objective, once a run, with all that a new interpreter needs to run it the same."""

import dataclasses
import io
import itertools
import marshal
import mmap
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from operator import getitem
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy

from gpusched._model.errors import SetupError, one_line
from gpusched._process.library_variables import settings_in_libraries
from gpusched._process.module_variables import (
    LARGE,
    assignments,
    digests_after_fresh_import,
    digests_here,
    installed_packages,
    modules_named_by,
    names_in_module,
)
from gpusched._process.rebuilding import compiled_anew, rebuilt
from gpusched._worker import frameworks, remote
from gpusched._worker.annotations import settle_annotations
from gpusched._worker.modules import is_library, is_own
from gpusched._worker.objective import Work
from gpusched._worker.objects.kinds import Kind, is_module, kind_of
from gpusched._worker.objects.snapshot import Snapshot, words_in
from gpusched._worker.process_tree import anonymous_file
from gpusched._worker.seeds import generators_of, note_generators
from gpusched._worker.start import library_settings, payload

# Their settings are sent one by one, wherever they are installed.
_FRAMEWORKS = {"optuna", "numpy", "torch", "tensorflow", "keras", "jax", "absl", "hydra"}
_LARGE = 2**16
# What modules import by name, and a pickle cannot rebuild.
_ONE_OF_A_KIND = [(sys, "version_info"), (sys, "float_info"), (sys, "flags"), (os, "environ")]

Variable = tuple[str, tuple[str, ...], object]  # its module, its path there, and its value
NamedSteps = Sequence[tuple[str, library_settings.Step]]
FaultFinder = Callable[[object], Exception | None]


@dataclasses.dataclass
class Packed:
    descriptor: int
    libraries: list[str]  # those that unpickling will import


class _Call:
    """Pickles as the result of a call."""

    def __init__(self, function: Any, *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> Any:
        return self._reduced


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, work: Work, arrays: IO[bytes] | None) -> None:
        """Without a file for arrays, it only tries whether a value can be pickled."""
        self.stream = io.BytesIO()
        super().__init__(self.stream, 5, buffer_callback=self._set_aside)
        self.buffers: list[tuple[int, int]] = []
        self.modules: dict[str, None] = {}
        self.names: set[str] = set()  # those that the code mentions
        self.imports: list[str] = []
        self.main_names: dict[str, object] = {}
        self._arrays = arrays
        self._cells: dict[int, object] = {}
        self._tensor_memory: dict[int, Any] = {}
        arrays_held = (
            each for each in work.snapshot.arrays.values() if type(each) is numpy.ndarray
        )
        self._sharers = Counter(
            id(each if each.base is None else each.base) for each in arrays_held
        )
        # The script's functions get the new __main__ as their globals, so that a Pool finds them.
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _Call(payload.main_namespace)
        study = _Call(remote.stand_in, remote.facts_of(work.study), type(work.study))
        chain = _Call(remote.storage_chain, study)
        self._stand_ins: dict[int, Any] = {id(work.study): (getitem, ([study], 0))} | {
            id(storage): (getitem, (chain, index))
            for index, storage in enumerate(remote.storage_chain(work.study))
        }
        for module, name in _ONE_OF_A_KIND:
            self._stand_ins[id(getattr(module, name))] = getattr, (module, name)
        if flags := sys.modules.get("absl.flags"):
            self._stand_ins[id(flags.FLAGS)] = library_settings.absl_flags, ()

    def refer_to(self, module: ModuleType, name: str) -> None:
        """From now on the variable's value stands for the one that importing the module gives."""
        if not isinstance(value := vars(module)[name], ModuleType | type | FunctionType):
            self._stand_ins.setdefault(id(value), (getattr, (module, name)))

    def _function_getnewargs(self, function: FunctionType) -> Any:
        """cloudpickle alone would give each function its own copy of a `nonlocal` variable."""
        *rest, empty = super()._function_getnewargs(function)
        pairs = zip(function.__closure__ or (), empty or (), strict=True)
        return *rest, tuple(self._cells.setdefault(id(cell), new) for cell, new in pairs) or None

    def reducer_override(self, value: Any) -> Any:
        settle_annotations(value)
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)]
        if isinstance(value, ModuleType):
            self.modules[value.__name__] = None
            if type(value) is not ModuleType and value.__name__ in sys.modules:
                return import_module, (value.__name__,)  # such as torch.backends.cudnn
        elif isinstance(value, type | FunctionType):
            self.modules[str(value.__module__)] = None
            if payload.main_namespace().get(name := value.__name__) is value:
                self.main_names[name] = value
        elif isinstance(value, CodeType):
            self.names |= (names := set(words_in(value)))
            self.modules.update(dict.fromkeys(modules_named_by(names)))
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name
        elif reduced := rebuilt(value) or self._shareable(value):
            return reduced
        reduced = super().reducer_override(value)
        return reduced if reduced is NotImplemented else compiled_anew(value) or reduced

    def _shareable(self, value: Any) -> Any:
        """Arrays that pickle would copy into every trial, or part from those with their memory."""
        kind = type(value)
        if kind is numpy.memmap and isinstance(value.base, mmap.mmap) and value.mode != "c":
            mode, order = "r" if value.mode == "r" else "r+", "F" if numpy.isfortran(value) else "C"
            return kind, (value.filename, value.dtype, mode, value.offset, value.shape, order)
        base = value.base if kind is numpy.ndarray and not value.dtype.hasobject else None
        if type(base) is kind is numpy.ndarray and base.flags.forc and self._sharers[id(base)] > 1:
            start = value.ctypes.data - base.ctypes.data
            return payload.array_view, (base, value.shape, value.dtype, start, value.strides)
        if kind is numpy.ndarray and value.nbytes >= _LARGE and not value.flags.forc:
            return getitem, ([numpy.ascontiguousarray(value)], 0)
        if kind.__name__ == "TypedStorage" and kind.__module__ == "torch.storage":
            torch, memory = sys.modules["torch"], value._untyped_storage
            if memory.device.type == "cpu" and memory.nbytes():
                view = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory).numpy()
                view = self._tensor_memory.setdefault(memory.data_ptr(), view)
                return payload.torch_storage, (view, value.dtype)
        return None

    def _set_aside(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE:
            return True
        if self._arrays:
            start = self._arrays.seek(-self._arrays.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            self.buffers.append((start, start + self._arrays.write(buffer.raw())))
        return False


def read_settings() -> NamedSteps:
    return [*library_settings.read_settings(), *settings_in_libraries()]


def pack(work: Work, why_no_fork: str, settings: NamedSteps | None = None) -> Packed:
    """Raises SetupError, naming the variable, if trials would lack something that they can reach.

    Some settings belong to a thread, so a caller in another one reads them first.
    """
    settings = read_settings() if settings is None else settings

    def fault_in(value: object) -> Exception | None:
        try:
            _Pickler(work, None).dump(value)
        except Exception as error:
            return error
        return None

    try:
        try:
            return _pack(work, settings, lambda _: None)
        except (OSError, _CannotSend):
            raise
        except Exception:
            if fault := fault_in(work):
                raise _CannotSend(_unpicklable_part(work.snapshot, fault_in), fault) from None
        # Trying each variable first is slower, so it is the second choice.
        return _pack(work, settings, fault_in)
    except OSError as error:
        raise SetupError(f"The objective could not be written out: {one_line(error)}") from None
    except _CannotSend as error:
        name, fault = error.args
        raise SetupError(
            f"The objective cannot be sent to its trials: `{name}` cannot be pickled "
            f"({one_line(fault)}). It has to be pickled because {why_no_fork}. Create or set that "
            "object inside the objective, or remove what rules out a fork."
        ) from None


class _CannotSend(Exception):
    """Has a variable's name, and the error that pickling or unpickling it gave."""


def _pack(work: Work, settings: NamedSteps, fault_in: FaultFinder) -> Packed:
    with open(anonymous_file(), "r+b") as file:
        pickler = _Pickler(work, file)
        pickler.dump(work)
        for name, step in _steps(work, settings, pickler, fault_in):
            if not (fault := fault_in(step)):
                pickler.dump(step)
            elif name:
                raise _CannotSend(name, fault)
        pickler.dump(None)
        main = sys.modules["__main__"]
        label = payload.Label(
            pickler.buffers,
            file.tell(),
            list(sys.path),
            list(sys.argv),
            {k: v for k, v in vars(main).items() if k in ("__file__", "__package__", "__doc__")},
            getattr(main.__spec__, "name", None),
            pickler.imports,
        )
        file.write(pickler.stream.getbuffer())
        label_start = file.tell()
        file.write(pickle.dumps(label) + payload.FOOTER.pack(label_start))
        file.flush()
        return Packed(os.dup(file.fileno()), list(filter(is_library, pickler.modules)))


def _steps(
    work: Work, settings: NamedSteps, pickler: _Pickler, fault_in: FaultFinder
) -> Iterator[tuple[str, library_settings.Step]]:
    """What follows the objective, each with its name unless trials can do without it.

    Each step may bring the pickler to further modules.
    """
    for name in ("sampler", "pruner"):  # The scheduler's own do the sampling and pruning.
        yield "", (setattr, (work.study, name, getattr(work.study, name)))
    yield "random generators", (note_generators, (generators_of(work.snapshot),))
    if frameworks.noted_arguments:
        yield "TrainingArguments", (frameworks.note_arguments, (frameworks.noted_arguments,))
    installed, done = installed_packages(), set[str]()
    own = partial(_own_variables, pickler, installed, done, fault_in)
    for module, path, value in itertools.chain(
        own(), _changed_variables(pickler, installed), own()
    ):
        is_needed = id(value) in work.snapshot.objects and kind_of(value) is not Kind.BOOKKEEPING
        name = ".".join((module, *path)) if is_needed else ""
        if module.partition(".")[0] in installed and (fault := _fault_in_unpickling(value)):
            if is_needed:
                raise _CannotSend(name, fault)
            continue
        yield name, (payload.assign, (module, path, value))
    yield from settings
    for name, value in list(pickler.main_names.items()):
        yield name, (payload.assign, ("__main__", (name,), value))


def _own_variables(
    pickler: _Pickler, installed: dict[str, list[str]], done: set[str], fault_in: FaultFinder
) -> Iterator[Variable]:
    """Of the modules beside the script. One that cannot be pickled counts if it has changed."""
    unsent: list[Variable] = []
    while waiting := [name for name in pickler.modules if name not in done and is_own(name)]:
        done.update(waiting)
        for name in (each for each in waiting if each.partition(".")[0] not in installed):
            pickler.names |= (names := names_in_module(sys.modules[name]))
            pickler.modules.update(dict.fromkeys(modules_named_by(names)))
            for path, value in assignments(sys.modules[name]):
                if fault_in(value):
                    unsent.append((name, path, value))
                else:
                    yield name, path, value
    if modules := [*dict.fromkeys(name for name, _, _ in unsent)]:
        here, fresh = digests_here(modules), digests_after_fresh_import(modules)
        yield from (v for v in unsent if here[v[0]].get(v[1]) != fresh.get(v[0], {}).get(v[1]))


def _changed_variables(pickler: _Pickler, installed: dict[str, list[str]]) -> Iterator[Variable]:
    """What differs from a fresh import, in the installed packages that the objective uses."""
    used = {name.partition(".")[0] for name in (*pickler.modules, *pickler.names)} - _FRAMEWORKS
    if not (
        modules := [name for package in installed if package in used for name in installed[package]]
    ):
        return
    here, fresh = digests_here(modules), digests_after_fresh_import(modules)
    pickler.imports, changed = list(fresh), []
    for name in fresh:
        module, is_large = sys.modules[name], len(installed[name.partition(".")[0]]) >= LARGE
        for sentinel in [key for key, value in vars(module).items() if type(value) is object]:
            pickler.refer_to(module, sentinel)
        for path, value in assignments(module):
            if here[name].get(path) == fresh[name].get(path):
                if len(path) == 1:
                    pickler.refer_to(module, path[0])
            # A library's private flag may say, for one, that this process has started CUDA.
            elif not (is_module(value) or (is_large and path[0][0] == "_" and type(value) is bool)):
                changed.append((name, path, value))
    yield from changed


def _fault_in_unpickling(value: object) -> Exception | None:
    """Not with cloudpickle, whose copy of a function would write to the script's globals."""
    try:
        pickled = pickle.dumps(value)
    except Exception:
        return None  # `pack` finds out whether cloudpickle can do it.
    try:
        pickle.loads(pickled)
    except Exception as error:
        return error
    return None


def _unpicklable_part(snapshot: Snapshot, fault_in: FaultFinder) -> str:
    """The variable that keeps an objective from being pickled, such as `trainer.lock`."""
    leaves = (v for v in snapshot.objects.values() if kind_of(v) in (Kind.NATIVE, Kind.BOOKKEEPING))
    return next((snapshot.label_of(v, None) for v in leaves if fault_in(v)), "objective")
