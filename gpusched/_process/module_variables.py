"""What a script has set on modules outside site-packages, which a new import would not bring back.

All variables of the modules beside the script are sent to a new interpreter. An installed package
may be a library, whose inner objects do not survive a pickle. So of such a package, only what
differs from an import in a new interpreter is sent.
"""

import enum
import hashlib
import json
import os
import pickle
import subprocess
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from urllib.parse import unquote, urlparse

from gpusched._model.interpreter import python_command
from gpusched._model.text import is_plain
from gpusched._worker.modules import file_of, is_in_target_folder, is_own
from gpusched._worker.objects.snapshot import words_in
from gpusched._worker.process_tree import anonymous_file

LARGE = 200  # loaded modules: more than a script's own project has

Assignments = Iterator[tuple[tuple[str, ...], object]]
_IMPORT_LIMIT = 300.0

ModuleDigests = dict[str, dict[tuple[str, ...], bytes]]  # by module, then by the variable's path


def names_in_module(module: ModuleType) -> set[str]:
    with suppress(Exception):
        return set(words_in(module.__loader__.get_code(module.__name__)))  # type: ignore[union-attr]
    functions = (value for value in vars(module).values() if type(value) is FunctionType)
    return set().union(*(words_in(function.__code__) for function in functions))


def modules_named_by(names: set[str]) -> list[str]:
    """The user's modules that code with these names may import when it runs."""
    last_parts = {name.rpartition(".")[2] for name in names}
    return [
        name for name in list(sys.modules) if name.rpartition(".")[2] in last_parts and is_own(name)
    ]


def assignments(module: ModuleType) -> Iterator[tuple[tuple[str, ...], object]]:
    """The module's variables, and those of the classes that it defines."""
    for name, value in list(vars(module).items()):
        # A bare object() is a sentinel: default arguments compare it by identity.
        if name.startswith(("__", "@")) or type(value) is object:
            continue
        is_definition = isinstance(value, type | FunctionType)
        if not is_definition or (value.__module__, value.__qualname__) != (module.__name__, name):
            yield (name,), value
        elif isinstance(value, type) and not issubclass(value, enum.Enum):
            for attribute, setting in list(vars(value).items()):
                if not attribute.startswith("_") and _may_have_been_set(setting):
                    yield (name, attribute), setting


def _may_have_been_set(member: object) -> bool:
    if isinstance(member, FunctionType):
        return member.__module__ == "__main__"
    return not hasattr(type(member), "__get__") and type(member) is not object


def _editable_projects() -> Iterator[Path]:
    for distribution in distributions():
        with suppress(OSError, ValueError, KeyError):
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
            if origin["dir_info"]["editable"]:
                yield Path(unquote(urlparse(origin["url"]).path)).resolve()
    for entry in sys.path:  # as `setup.py develop` leaves it
        if any((folder := Path(entry).resolve()).glob("*.egg-info")):
            yield folder.parent if folder.name == "src" else folder


def installed_packages() -> dict[str, list[str]]:
    """The loaded modules of each package that is installed in editable mode or by `--target`."""
    main, packages = sys.modules["__main__"], dict[str, list[str]]()
    for name, module in list(sys.modules.items()):
        file = file_of(module)
        if is_own(name) or (file and module is not main and is_in_target_folder(file)):
            packages.setdefault(name.partition(".")[0], []).append(name)
    script = Path(file_of(main) or os.getcwd()).resolve()
    projects = set(_editable_projects()) if packages else set()

    def is_installed(names: list[str]) -> bool:
        homes = projects.intersection(Path(str(file_of(sys.modules[names[0]]))).resolve().parents)
        is_apart = len(names) >= LARGE or not any(map(script.is_relative_to, homes))
        return not is_own(names[0]) or bool(homes and is_apart)

    return {package: names for package, names in packages.items() if is_installed(names)}


class _Digests:
    """Equal for values of equal state, also in two processes and where a pickle would fail."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, bytes]] = {}  # the value is kept, and so is its id

    def of(self, value: Any) -> bytes:
        if id(value) not in self._known:
            self._known[id(value)] = value, b"cycle"
            digest = hashlib.sha256(type(value).__qualname__.encode())
            with suppress(Exception):  # an object that cannot be looked into
                for part in self._parts(value):
                    digest.update(part)
            self._known[id(value)] = value, digest.digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[bytes]:
        kind: Any = type(value)
        if is_plain(value):
            yield ascii(value).encode()
        elif kind in (bytes, bytearray):
            yield value
        elif issubclass(kind, ModuleType):
            yield self.of(object.__getattribute__(value, "__name__"))
        elif issubclass(kind, type | FunctionType):
            yield self.of((value.__module__, value.__qualname__))
            yield from (self.of(c.cell_contents) for c in getattr(value, "__closure__", None) or ())
        elif issubclass(kind, set | frozenset):
            yield from sorted(map(self.of, value))
        else:
            if issubclass(kind, dict):  # as stored: a subclass may load its values when asked
                items = OrderedDict.items if issubclass(kind, OrderedDict) else dict.items
                yield from map(self.of, list(items(value)))
            elif issubclass(kind, list | tuple | deque):
                yield from map(self.of, list(value))
            else:
                with suppress(Exception):  # for slots and native state
                    reduced = kind.__reduce_ex__(value, 4)
                    yield self.of(reduced if isinstance(reduced, str) else reduced[1:3])
                    return
            yield self.of(object.__getattribute__(value, "__dict__"))


def digests_here(modules: Iterable[str]) -> ModuleDigests:
    digests = _Digests()
    return {
        name: {path: digests.of(value) for path, value in assignments(sys.modules[name])}
        for name in modules
    }


def digests_after_fresh_import(modules: list[str]) -> ModuleDigests:
    """From a new interpreter. The modules that it could not import are left out."""
    with (
        open(anonymous_file(), "r+b") as answer,
        suppress(OSError, subprocess.TimeoutExpired, EOFError),
    ):
        subprocess.run(
            python_command(__name__, str(answer.fileno())),
            input=pickle.dumps((sys.path, sys.argv, modules)),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[answer.fileno()],
            timeout=_IMPORT_LIMIT,
        )
        answer.seek(0)
        return dict(pickle.load(answer))
    return {}


def main() -> None:
    with open(int(sys.argv[1]), "wb") as answer:
        sys.path[:], sys.argv[:], modules = pickle.load(sys.stdin.buffer)
        for name in modules:
            with suppress(BaseException):
                import_module(name)
        pickle.dump(digests_here(name for name in modules if name in sys.modules), answer)
    os._exit(0)  # a package's threads and exit hooks are not for this process
