"""What each kind of object holds, and how to read and write that without running its own code."""

import datetime
import decimal
import dis
import enum
import fractions
import functools
import gc
import hashlib
import io
import pickle
import re
import sys
import uuid
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple, TypeVar

import numpy

from gpusched._worker.modules import is_library_file, is_own

_F = TypeVar("_F")


def cache(function: _F) -> _F:
    """`functools.cache`, whose annotations would not take a class for hashable."""
    return functools.cache(function)  # type: ignore[arg-type,return-value]


class Kind(enum.Enum):
    CONSTANT = enum.auto()  # it cannot change, or it is a library's class or module
    PLAIN = enum.auto()  # it holds items, attributes or both
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    FRAME = enum.auto()
    NATIVE = enum.auto()  # only a fingerprint shows its state
    BOOKKEEPING = enum.auto()  # it changes as it is used, and each process has its own


class Missing(enum.Enum):
    MISSING = enum.auto()


MISSING = Missing.MISSING
ATTRIBUTE, ITEM, LINK = ".", "[", "link"
Step = tuple[str, Any]
"""From an object to a part of it. A link is a part that cannot be replaced."""

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
_CONSTANTS = (
    *(*ATOMS, enum.Enum, PurePath, re.Pattern, numpy.generic, numpy.dtype, numpy.ufunc, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction),
)
_CONSTANT_CLASSES = re.compile(
    r"pyarrow\.|jax\.Array|jaxlib\..*ArrayImpl|pandas\.(core\.indexes\.|Index$)"
    r"|typing\.(?!Generic$|Protocol$)"
    r"|torch\.(device|dtype|Size)$|tensorflow\..*\.(EagerTensor|DType)$"
)
_BOOKKEEPING_CLASSES = re.compile(
    r"(logging|threading|multiprocessing|concurrent|asyncio|socket|weakref|tempfile|os|random"
    r"|tqdm|rich|loguru|structlog|IPython|ipykernel|sqlalchemy|requests|httpx|urllib3|botocore"
    r"|wandb|mlflow|neptune|comet_ml|clearml|aim|dvclive|tensorboard|tensorboardX|gpusched"
    r"|optuna|optuna_integration|datasets|tokenizers|accelerate|joblib|numba|triton|jax|jaxlib)\."
    r"|_io\.(TextIOWrapper|Buffered(Reader|Writer|Random)|FileIO)|_thread\.|numpy\.random\."
    r"|functools\._lru_cache_wrapper"
    r"|torch\.(_C\.Generator|_dynamo\.(?!.*OptimizedModule)|amp\.|cuda\.|utils\.tensorboard\.)"
    r"|torch\.utils\.data\.dataloader\.DataLoader$|lightgbm\.basic\.Dataset|xgboost\.core\.\w*DMatrix"
    r"|(_catboost|catboost\.core)\._?Pool|tensorflow\.python\.(data|eager|distribute|ops\.summary)"
    r"|transformers\.(trainer\.|training_args\.|tokenization)"
    r"|(lightning\.\w+|pytorch_lightning)\.(trainer\.|loggers\.|core\.datamodule\.)"
)
_KERAS_CLASSES = re.compile(r"(tf_)?keras\..*\.(Layer|BaseOptimizer|_BaseOptimizer)$")
_VARIABLE_CLASSES = re.compile(r"keras\..*\.(Keras)?Variable$|tensorflow\..*\.Variable$")
_LIBRARY_WRAPPERS = (partial, MethodType, staticmethod, classmethod, property, cached_property)
# These are libraries also where they are installed in editable mode.
_FRAMEWORKS = ("torch", "transformers", "lightning", "optuna", "sklearn", "jax", "keras")
_NATIVE_METHODS = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_DATA_ATTRIBUTES = ("dataset", "model", "__wrapped__")
_DEEPEST, _WIDEST = 3, 100  # as far as the callbacks of a Trainer, or the handlers of a logger
_HEAP_TYPE = 1 << 9


class Contents(NamedTuple):
    """A shallow copy of what an object holds."""

    items: Any  # a dict, a tuple or a frozenset; for some kinds, a fingerprint
    attributes: dict[str, Any]


def is_plain_key(key: object) -> bool:
    return type(key) in ATOMS or (type(key) is tuple and all(map(is_plain_key, key)))


def is_users(kind: type) -> bool:
    return kind.__module__ == "__main__" or _is_own(str(kind.__module__))


@cache
def _is_own(module: str) -> bool:
    return is_own(module) and module.partition(".")[0] not in _FRAMEWORKS


_is_library_file = cache(is_library_file)


def is_users_function(value: object) -> bool:
    return type(value) is FunctionType and not _is_library_file(value.__code__.co_filename)


@cache
def is_of_library(kind: type) -> bool:
    """Whether some of its code is an installed library's, which may change an instance unseen."""
    packages = (str(b.__module__).partition(".")[0] for b in kind.__mro__ if not is_users(b))
    return not sys.stdlib_module_names.issuperset(packages)


@cache
def derives_from(kind: type, pattern: str | re.Pattern[str]) -> bool:
    """Whether the pattern matches the start of a base's full name. Nothing has to be imported."""
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__ if not is_users(base))
    return any(re.match(pattern, name) for name in names)


def kind_of(value: Any) -> Kind:
    kind = type(value)
    if issubclass(kind, type):
        is_plain = is_users(value) and not issubclass(value, enum.Enum)
    elif issubclass(kind, ModuleType):
        name = str(object.__getattribute__(value, "__dict__").get("__name__"))
        is_plain = value is sys.modules["__main__"] or _is_own(name)
    elif kind is FunctionType:
        is_plain = is_users_function(value) or bool(value.__closure__)
    elif kind is BuiltinFunctionType:  # it may be a method, as in `log = runs.append`
        is_plain = kind_of(value.__self__) is not Kind.CONSTANT
    elif kind is io.TextIOWrapper:  # A compressed file keeps state that trials cannot share.
        is_file = type(value.buffer).__module__ == "_io" and type(value.buffer) is not io.BytesIO
        return Kind.BOOKKEEPING if is_file or value in (sys.stdout, sys.stderr) else Kind.NATIVE
    elif issubclass(kind, numpy.ndarray):
        is_numeric = not value.dtype.hasobject
        return Kind.ARRAY if is_numeric else Kind.PLAIN if value.dtype == object else Kind.NATIVE
    else:
        return _kind_of_instances(kind)
    return Kind.PLAIN if is_plain else Kind.CONSTANT


@cache
def _kind_of_instances(kind: type) -> Kind:
    if kind is object or issubclass(kind, _CONSTANTS) or derives_from(kind, _CONSTANT_CLASSES):
        return Kind.CONSTANT
    if derives_from(kind, r"torch\.Tensor$|cupy\.ndarray$") or is_weight(kind):
        return Kind.TENSOR
    if derives_from(kind, r"h5py\..*\.File$"):
        return Kind.NATIVE
    if derives_from(kind, r"pandas\.(.*\.)?(DataFrame|Series)$"):
        return Kind.FRAME
    if derives_from(kind, _BOOKKEEPING_CLASSES) or is_keras_object(kind):
        return Kind.BOOKKEEPING
    plain = (dict, list, tuple, set, frozenset, deque, SimpleNamespace, CellType, MappingProxyType)
    if issubclass(kind, (*plain, *_LIBRARY_WRAPPERS)):
        return Kind.PLAIN
    has_handle = derives_from(kind, r"(lightgbm|xgboost)\..*\.Booster$")
    return Kind.NATIVE if has_handle or any(map(_is_native, kind.__mro__[:-1])) else Kind.PLAIN


def _is_native(kind: type) -> bool:
    """Whether the class is written in C, where an instance can keep state out of sight."""
    own = [each for each in vars(kind).values() if type(each) in _NATIVE_METHODS]
    owners = (getattr(each, "__objclass__", None) or each.__self__ for each in own)
    return kind.__module__ != "typing" and (kind in owners or not kind.__flags__ & _HEAP_TYPE)


def is_keras_object(kind: type) -> bool:
    return derives_from(kind, _KERAS_CLASSES)


def is_weight(kind: type) -> bool:
    return derives_from(kind, _VARIABLE_CLASSES)


class Globals:
    """Stands for the module of functions whose globals belong to none."""


_globals: dict[int, Globals] = {}


def module_of(function: FunctionType) -> object:
    """The object whose attributes are the function's globals."""
    variables = function.__globals__
    module = sys.modules.get(variables.get("__name__", ""))
    if module is not None and vars(module) is variables:
        return module
    owner = _globals.setdefault(id(variables), Globals())
    owner.__dict__ = variables
    return owner


def is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType | Globals)


@cache
def _slots(kind: type) -> dict[str, Any]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: m for each in members for name, m in each if type(m) is MemberDescriptorType}


def attributes_of(value: Any) -> dict[str, Any]:
    kind, found = type(value), dict[str, Any]()
    if kind in (dict, list, tuple, set):
        return found
    if kind is CellType:
        with suppress(ValueError):
            found["cell_contents"] = value.cell_contents
        return found
    with suppress(AttributeError):
        stored = object.__getattribute__(value, "__dict__")
        found = {} if stored is value else stored.copy()
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    if is_module(value):  # an import binds a module anew in each process
        return {n: v for n, v in found.items() if not n.startswith(("__", "@"))}
    if issubclass(kind, type):
        return {n: v for n, v in found.items() if n[:2] != "__" or type(v) is FunctionType}
    return found


def items_of(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, dict):
        return dict(
            OrderedDict.items(value) if issubclass(kind, OrderedDict) else dict.items(value)
        )
    for base in (list, tuple, deque):
        if issubclass(kind, base):
            return tuple(base.__iter__(value))
    if issubclass(kind, set | frozenset):
        return frozenset(value)
    if issubclass(kind, numpy.ndarray):
        return tuple(value.flat)
    return dict(value) if kind is MappingProxyType else None


def fingerprint(value: Any) -> object:
    """Changes with the state of a native object. None where nothing shows that state."""
    if type(value) is GeneratorType:
        frame = value.gi_frame
        return (frame.f_lasti, [*map(id, frame.f_locals.values())]) if frame else "ended"
    if derives_from(type(value), r"sqlite3\.(Connection|Cursor)$"):
        with suppress(Exception):
            connection = getattr(value, "connection", value)
            is_on_disk = connection.execute("pragma database_list").fetchone()[2]
            # What is committed to a file is in no process.
            return connection.total_changes if connection.in_transaction or not is_on_disk else 0
    with suppress(ValueError, OSError):  # It may be closed.
        if type(value) is io.TextIOWrapper and value.writable():
            return value.tell()
        if derives_from(type(value), r"h5py\..*\.File$") and value.mode != "r":
            return object()  # Nothing shows what another process has written to it.
    if derives_from(type(value), r"itertools\.count$"):
        return repr(value)
    getattr(value, "__dict__", None)  # It is made on first use, which would show in the pickle.
    try:
        return hashlib.sha1(pickle.dumps(value, pickle.HIGHEST_PROTOCOL)).digest()
    except Exception:
        return None


def links_of(value: Any, kind: Kind) -> Iterator[tuple[str, object]]:
    """The parts that an object has besides its contents."""
    own = type(value)
    if own is FunctionType:
        if is_users_function(value):
            yield "globals", module_of(value)
            yield from [("defaults", value.__defaults__), ("keywords", value.__kwdefaults__)]
        yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    elif issubclass(own, (*_LIBRARY_WRAPPERS, BuiltinFunctionType)):
        for name in ("func", "args", "keywords", "__func__", "__self__", "fget", "fset"):
            yield name, getattr(value, name, None)
    elif kind is Kind.BOOKKEEPING:
        yield from _users_parts(value)
    elif kind is Kind.NATIVE:  # A csv writer holds its file's `write`, and a reader its file.
        for part in gc.get_referents(value):
            if type(part) in (BuiltinFunctionType, MethodType, FunctionType):
                yield part.__name__, part
            elif type(part) in (io.TextIOWrapper, io.BufferedReader):
                yield "file", part
    for index, base in enumerate((value if issubclass(own, type) else own).__mro__[:-1]):
        if base is not value and base.__module__ != "builtins" and is_users(base):
            yield f"class {index}", base


def _users_parts(value: Any) -> Iterator[tuple[str, object]]:
    """What belongs to the user in a library's object: code, data sets and learnt numbers."""
    if is_keras_object(type(value)):
        weights = getattr(value, "weights", None) or getattr(value, "variables", ())
        yield from ((f"weights[{n}]", each) for n, each in enumerate(weights))
        return
    attributes = attributes_of(value)
    if attributes.get("model_init"):  # a Trainer then makes its model anew for each trial
        attributes.pop("model", None)
        attributes.pop("model_wrapped", None)
    unread, seen = deque((name, part, 1) for name, part in attributes.items()), {id(value)}
    while unread:
        name, part, depth = unread.popleft()
        if type(part) in ATOMS or id(part) in seen:
            continue
        seen.add(id(part))
        owner = part.__self__ if type(part) is MethodType else part
        if is_users_function(part) or is_users(type(owner)) or name in _DATA_ATTRIBUTES:
            yield name, part
        elif depth < _DEEPEST and not (callable(part) or is_module(part)):
            inner = dict(enumerate(part)) if type(part) in (list, tuple) else attributes_of(part)
            for key, each in islice(inner.items(), _WIDEST):
                unread.append((f"{name}.{key}", each, depth + 1))


@cache
def attributes_set_by_user(kind: type) -> frozenset[str]:
    """The attributes that the user's subclass of a library's class assigns."""
    members = (each for base in filter(is_users, kind.__mro__) for each in vars(base).values())
    # Lightning calls a data module's `setup` anew wherever the data is needed.
    methods = (each for each in members if is_users_function(each) and each.__name__ != "setup")
    steps = (step for method in methods for step in dis.get_instructions(method))
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def put(owner: Any, step: Step, value: Any) -> None:
    """Sets an item or attribute as it is stored. MISSING removes it."""
    how, key = step
    kind = type(owner)
    if how == ITEM and issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        if value is not MISSING:
            base.__setitem__(owner, key, value)
        elif base.__contains__(owner, key):
            base.__delitem__(owner, key)
    elif how == ITEM:
        (owner.flat if issubclass(kind, numpy.ndarray) else owner)[key] = value
    elif issubclass(kind, type):
        _set_attribute(type, owner, key, value)
    elif kind is CellType or key in _slots(kind) or key in ("grad", "requires_grad"):
        _set_attribute(object, owner, key, value)
    elif value is MISSING:
        vars(owner).pop(key, None)
    else:
        object.__getattribute__(owner, "__dict__")[key] = value


def _set_attribute(base: Any, owner: object, name: str, value: object) -> None:
    if value is not MISSING:
        base.__setattr__(owner, name, value)
        return
    with suppress(AttributeError, ValueError):
        base.__delattr__(owner, name)


def part_at(contents: Contents, step: Step) -> Any:
    """The item or attribute, or MISSING."""
    how, key = step
    with suppress(LookupError, TypeError):
        return contents.attributes[key] if how == ATTRIBUTE else contents.items[key]
    return MISSING
