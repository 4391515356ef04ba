"""Pickles changes for other processes. An object that both have is named, and not copied."""

import copy
import logging
import marshal
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import PosixPath
from types import CellType, FunctionType
from typing import IO, Any

import cloudpickle

from gpusched._features.state import gpu_values
from gpusched._model.text import known_secrets
from gpusched._record.relocation import Move
from gpusched._worker import remote
from gpusched._worker.objects import kinds
from gpusched._worker.objects.kinds import ATOMS, Kind
from gpusched._worker.objects.snapshot import ROOT, Address, loaded_module

# A pickle of these would load, and give something that only looks like the original.
_BOUND_TO_PROCESS = r"tempfile\.|_io\.TextIOWrapper|(wandb|mlflow|neptune|aim)\..*Run$"
_PLAIN_PACKAGES = ("builtins", "collections", "numpy", "gpusched", "argparse", "types", "pathlib")
_PATH = "path"


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], address_of: Callable[[object], Address | None]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.copied: dict[int, object] = {}  # the objects that can change, by their ids
        self.roots: set[Any] = set()  # of the addresses that it has written
        self.is_plain, self.has_secret = True, False
        self._secrets = [*known_secrets().placeholders]
        self._address_of = address_of

    def persistent_id(self, value: Any) -> Address | None:
        kind = type(value)
        if kind is str and self._secrets:
            self.has_secret |= any(secret in value for secret in self._secrets)
        if kind in (str, PosixPath) and str(value).startswith("/"):  # The project may be moved.
            return ((_PATH, str(value).encode(errors="surrogatepass")), (_PATH, kind is str))
        if kind in ATOMS or kind is tuple or kind is frozenset or _is_importable(value):
            return None
        if (address := self._address_of(value)) is not None:
            self.roots.update([address[0][1]] if address[0][0] == ROOT else [])
        elif kinds.kind_of(value) is not Kind.CONSTANT:
            self.copied[id(value)] = value
        return address

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        package = str((value if issubclass(kind, type) else kind).__module__).partition(".")[0]
        self.is_plain &= package in _PLAIN_PACKAGES or kinds.is_users(kind)
        if _is_importable(value):
            return NotImplemented  # a copy of a class would replace its methods on arrival
        if kind is FunctionType and value.__globals__.get("__name__") in sys.modules:
            return self._local_function(value)
        if kind is remote.Trial:  # it has ended by then
            return copy.copy, (remote.stored_trial(value),)
        has_handlers = issubclass(kind, logging.Logger) and value.handlers
        if has_handlers or kinds.derives_from(kind, _BOUND_TO_PROCESS):
            raise pickle.PicklingError(f"a {kind.__name__} belongs to its process")
        if kind is LeftBehind:
            return LeftBehind, (object.__getattribute__(value, "message"),)
        reduced = gpu_values.reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced

    def _local_function(self, function: FunctionType) -> Any:
        """cloudpickle would give it globals of its own, which go stale."""
        closure, values = function.__closure__ or (), dict[int, Any]()
        cells = [cell if self._address_of(cell) else None for cell in closure]
        for index, cell in enumerate(closure):
            with suppress(ValueError):
                values |= {} if cells[index] else {index: cell.cell_contents}
        names = ("__defaults__", "__kwdefaults__", "__dict__", "__name__", "__qualname__")
        state = values, {name: getattr(function, name) for name in names}
        made_from = marshal.dumps(function.__code__), function.__globals__["__name__"], cells
        return _function, made_from, state, None, None, _fill_function


def _function(code: bytes, module: str, cells: list[CellType | None]) -> FunctionType:
    closure = tuple(CellType() if cell is None else cell for cell in cells)
    return FunctionType(marshal.loads(code), vars(loaded_module(module)), closure=closure)


def _fill_function(function: Any, state: tuple[dict[int, Any], dict[str, Any]]) -> None:
    for index, value in state[0].items():
        function.__closure__[index].cell_contents = value
    for name, value in state[1].items():
        setattr(function, name, value)


def _is_importable(value: Any) -> bool:
    if not (type(value) is FunctionType or issubclass(type(value), type)):
        return False
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def load(file: IO[bytes], find: Callable[[Address], Any], moves: Sequence[Move]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, address: Address) -> Any:
            if address[0][0] != _PATH:
                return find(address)
            path = address[0][1].decode(errors="surrogatepass")
            for move in moves:
                path = move.path(path)
            return path if address[1][1] else PosixPath(path)

    return Unpickler(file).load()


class LeftBehind:
    """Takes the place of a value that cannot leave its process. Any use of it raises."""

    __slots__ = ("message",)

    def __init__(self, message: str) -> None:
        self.message = message

    def _refuse(self, *args: object, **kwargs: object) -> Any:
        raise RuntimeError(self.message)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self.message)

    __bool__ = __call__ = __iter__ = __len__ = __getitem__ = __enter__ = _refuse
    __str__ = __repr__ = __eq__ = __reduce_ex__ = _refuse
    __hash__ = object.__hash__
