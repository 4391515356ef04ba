"""Applies the patches of `table.py`, each when its library is loaded.

Every Python that a trial starts runs this module first. So it imports nothing that Python has not
loaded already, and it must be valid in Python 3.7.
"""

from __future__ import annotations

import os
import sys

from gpusched._worker.patches.table import AT_START, PATCHES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

OFF_SWITCH = "GPUSCHED_NO_PATCHES"
_IN_CHILDREN = "GPUSCHED_PATCHES"  # the groups that a new Python enables
_SITE_FOLDER = os.path.join(os.path.dirname(__file__), "site")

_enabled: set[str] = set()
_waiting: dict[str, list[Callable[[Any], None]]] = {}  # by the name of the module


def enable(group: str) -> None:
    """Apply a group's patches in this process, and in the Pythons that it starts."""
    enable_here(group)
    enable_in_children(group)


def enable_here(group: str) -> None:
    if group in _enabled or _is_off():
        return
    _enabled.add(group)
    for library, function in PATCHES[group].items():
        if library == AT_START:
            _patch_with(function)(None)
        else:
            on_import(library, _patch_with(function))


def enable_in_children(group: str) -> None:
    if _is_off():
        return
    path = [*filter(None, [os.environ.get("PYTHONPATH")])]
    if _SITE_FOLDER not in "".join(path).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join([_SITE_FOLDER, *path])
    groups = os.environ.get(_IN_CHILDREN, "").split()
    if group not in groups:
        os.environ[_IN_CHILDREN] = " ".join([*groups, group])


def enable_inherited() -> None:
    """Enable what the parent process has asked for. `sitecustomize` calls this."""
    groups = ["child", *os.environ.get(_IN_CHILDREN, "").split()]
    if "script" in groups and os.environ.get("LOCAL_RANK", "0") != "0":
        groups.insert(0, "rank")
    for group in groups:
        enable_here(group)


def _is_off() -> bool:
    return os.environ.get(OFF_SWITCH, "") not in ("", "0")


def load(name: str) -> Any:
    """Import a module of gpusched. `sitecustomize` replaces this where gpusched is missing."""
    __import__(name)
    return sys.modules[name]


def _patch_with(function: str) -> Callable[[Any], None]:
    module_name, _, function_name = function.partition(":")

    def patch(library: Any) -> None:
        module = load(f"gpusched.{module_name}")
        if module is None:  # This Python is too old for it.
            return
        if library is None:
            getattr(module, function_name)()
            return
        try:
            getattr(module, function_name)(library)
        except AttributeError as error:  # The import itself must succeed.
            print(f"gpusched cannot patch this {library.__name__}: {error}", file=sys.stderr)

    return patch


def on_import(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with the module: now if it is loaded, or else as soon as it has been."""
    module = sys.modules.get(name)
    if module is not None:
        action(module)
        return
    _waiting.setdefault(name, []).append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Lets the other finders find a module that is waited for, and wraps its loader."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                # A plain folder of that name, such as the one with wandb's runs, has no origin.
                if spec.origin and hasattr(spec.loader, "exec_module"):
                    spec.loader = _ActingLoader(spec)
                return spec
        return None


class _ActingLoader:
    """Runs the actions that wait for a module, once the real loader has executed it."""

    def __init__(self, spec: Any) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for action in _waiting.pop(self._spec.name, ()):
            action(sys.modules.get(self._spec.name, module))  # A module may replace itself.
        if not _waiting and _FINDER in sys.meta_path:
            sys.meta_path.remove(_FINDER)


_FINDER = _Finder()
