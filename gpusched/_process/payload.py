"""Pickles the objective, once a run, with all that a new interpreter needs to run it the same."""

import dataclasses
import io
import itertools
import marshal
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from operator import getitem
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy

from gpusched._model.errors import SetupError, one_line
from gpusched._model.text import shorten
from gpusched._process.module_variables import (
    InstalledPackages,
    assignments,
    digests_after_fresh_import,
    digests_here,
    modules_named_by,
    names_in_module,
)
from gpusched._worker import frameworks, remote
from gpusched._worker.annotations import settle_annotations
from gpusched._worker.modules import is_library, is_own
from gpusched._worker.objective import Work
from gpusched._worker.process_tree import anonymous_file
from gpusched._worker.references import names_in_code, parts_of
from gpusched._worker.seeds import generators_of, note_generators
from gpusched._worker.start import library_settings, payload

_UNPICKLABLE = "These cannot be pickled, so trials see them as a fresh import does: {}."
_WITHHELD = (
    "These may have changed since their import, but trials see them as a fresh import does: {}. "
    "If they matter, set them inside the objective."
)
_LARGE = 2**16
# What modules import by name, and a pickle cannot rebuild.
_ONE_OF_A_KIND = [(sys, "version_info"), (sys, "float_info"), (sys, "flags"), (os, "environ")]

Variable = tuple[str, tuple[str, ...], object]  # its module, its path there, and its value
NamedSteps = Sequence[tuple[str, library_settings.Step]]
_MOST_PARTS = 1000


@dataclasses.dataclass
class Packed:
    descriptor: int
    libraries: list[str]  # those that unpickling will import
    warnings: list[str]  # of what stays behind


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
        self.withheld: list[str] = []  # what may have changed in a package, and is not safe to send
        self.imports: list[str] = []
        self.main_names: dict[str, object] = {}
        self._arrays = arrays
        self._cells: dict[int, object] = {}
        self._tensor_memory: dict[int, Any] = {}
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
            self.names |= (names := names_in_code(value))
            self.modules.update(dict.fromkeys(modules_named_by(names)))
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name
        elif reduced := self._shareable(value):
            return reduced
        return super().reducer_override(value)

    def _shareable(self, value: Any) -> Any:
        """Large arrays that pickle would copy into its stream, and so into every trial."""
        kind = type(value)
        if kind is numpy.memmap and isinstance(value.base, mmap.mmap) and value.mode != "c":
            mode, order = "r" if value.mode == "r" else "r+", "F" if numpy.isfortran(value) else "C"
            return kind, (value.filename, value.dtype, mode, value.offset, value.shape, order)
        if kind is numpy.ndarray and value.nbytes >= _LARGE and not value.flags.forc:
            return getitem, ([numpy.ascontiguousarray(value)], 0)
        if kind.__name__ == "TypedStorage" and kind.__module__ == "torch.storage":
            torch, memory = sys.modules["torch"], value._untyped_storage
            if memory.device.type == "cpu" and memory.nbytes() >= _LARGE:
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


def pack(work: Work, why_no_fork: str, settings: NamedSteps | None = None) -> Packed:
    """Raises SetupError, naming the variable, if the objective cannot be pickled.

    Some settings belong to a thread, so a caller in another one reads them first.
    """
    settings = list(library_settings.read_settings()) if settings is None else settings

    def fault_in(value: object) -> Exception | None:
        try:
            _Pickler(work, None).dump(value)
        except Exception as error:
            return error
        return None

    try:
        return _pack(work, settings, lambda _: None)
    except OSError as error:
        raise SetupError(f"The objective could not be written out: {one_line(error)}") from None
    except Exception:
        if fault := fault_in(work):
            path = _unpicklable_part(work.objective, lambda value: fault_in(value) is not None)
            raise SetupError(
                f"The objective cannot be sent to its trials: `{path}` cannot be pickled "
                f"({one_line(fault)}). It has to be pickled because {why_no_fork}. Create that "
                "object inside the objective, or remove what rules out a fork."
            ) from None
    # Some extra cannot be pickled. Trying each one first is slower, so it is the second choice.
    return _pack(work, settings, fault_in)


def _pack(work: Work, settings: NamedSteps, fault_in: Any) -> Packed:
    with open(anonymous_file(), "r+b") as file:
        pickler = _Pickler(work, file)
        pickler.dump(work)
        left_behind = []
        for name, step in _steps(work, settings, pickler):
            if fault_in(step):
                left_behind.append(name)
            else:
                pickler.dump(step)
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
        libraries = list(filter(is_library, pickler.modules))
        lost = {
            _UNPICKLABLE: ", ".join(left_behind),
            _WITHHELD: shorten(", ".join(pickler.withheld), 400),
        }
        warnings = [text.format(names) for text, names in lost.items() if names]
        return Packed(os.dup(file.fileno()), libraries, warnings)


def _steps(
    work: Work, settings: NamedSteps, pickler: _Pickler
) -> Iterator[tuple[str, library_settings.Step]]:
    """What follows the objective. Each step may bring the pickler to further modules."""
    for name in ("sampler", "pruner"):
        yield f"study.{name}", (setattr, (work.study, name, getattr(work.study, name)))
    yield "random generators", (note_generators, (generators_of(work.objective),))
    if frameworks.noted_arguments:
        yield "TrainingArguments", (frameworks.note_arguments, (frameworks.noted_arguments,))
    for module, path, value in _module_variables(pickler):
        yield ".".join((module, *path)), (payload.assign, (module, path, value))
    yield from settings
    for name, value in list(pickler.main_names.items()):
        yield name, (payload.assign, ("__main__", (name,), value))


def _module_variables(pickler: _Pickler) -> Iterator[Variable]:
    installed, done = InstalledPackages(), set[str]()
    settings = itertools.chain(installed.named_settings(), _own_variables(pickler, installed, done))
    sent = set()
    for module, path, value in settings:
        sent.add((module, path))
        yield module, path, value
    yield from _changed_variables(pickler, installed, sent)
    yield from _own_variables(pickler, installed, done)  # of the modules that those have led to


def _own_variables(
    pickler: _Pickler, installed: InstalledPackages, done: set[str]
) -> Iterator[Variable]:
    while waiting := [name for name in pickler.modules if name not in done and is_own(name)]:
        for name in waiting:
            done.add(name)
            module = sys.modules[name]
            if further := installed.siblings(name):
                variables = installed.settings_of(name)
            else:
                pickler.names |= (names := names_in_module(module))
                further, variables = modules_named_by(names), assignments(module)
            pickler.modules.update(dict.fromkeys(further))
            yield from ((name, path, value) for path, value in variables)


def _changed_variables(
    pickler: _Pickler, installed: InstalledPackages, sent: set[tuple[str, tuple[str, ...]]]
) -> list[Variable]:
    """What else differs from a fresh import, in the installed packages that the objective uses."""
    packages = {name.partition(".")[0] for name in (*pickler.modules, *pickler.names)}
    if not (modules := installed.modules_of(packages)):
        return []
    here, fresh = digests_here(modules), digests_after_fresh_import(modules)
    pickler.withheld += [name for name in modules if name in packages and name not in fresh]
    pickler.imports, changed = list(fresh), []
    for name in fresh:
        module = sys.modules[name]
        for sentinel in [key for key, value in vars(module).items() if type(value) is object]:
            pickler.refer_to(module, sentinel)
        for path, value in assignments(module):
            if (name, path) in sent or issubclass(type(value), ModuleType):
                continue
            if here[name].get(path) == fresh[name].get(path):
                if len(path) == 1:
                    pickler.refer_to(module, path[0])
            elif installed.is_library_state(name, path) or _fails_to_unpickle(value):
                pickler.withheld.append(".".join((name, *path)))
            else:
                changed.append((name, path, value))
    return changed


def _fails_to_unpickle(value: object) -> bool:
    """Not with cloudpickle, whose copy of a function would write to the script's globals."""
    try:
        pickled = pickle.dumps(value)
    except Exception:
        return False  # `pack` finds out whether cloudpickle can do it
    with suppress(Exception):
        pickle.loads(pickled)
        return False
    return True


def _unpicklable_part(objective: object, fails: Callable[[object], bool]) -> str:
    """The path to what keeps an objective from being pickled, such as ``trainer.lock``."""
    path, value, seen = "objective", objective, {id(objective)}
    while True:
        for name, part in itertools.islice(parts_of(path, value), _MOST_PARTS):
            if id(part) not in seen and fails(part):
                path, value = name, part
                seen.add(id(part))
                break
        else:
            return path
