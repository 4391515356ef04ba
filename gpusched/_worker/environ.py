"""Intercepts what Python code does with a few environment variables."""

import ctypes
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from gpusched._model.assignment import MASK, ORDER
from gpusched._model.errors import GpuschedError
from gpusched._worker.modules import is_library, is_library_file

_REMEDY = (
    'Remove that line, use the device "cuda", and choose the GPUs of the run with --gpus (gpus=).'
)
CHANGED = "GPUSCHED_ENVIRONMENT_CHANGED"  # An earlier trial has set a variable.
_PER_TRIAL = (MASK, "MASTER_PORT")
_READ_AGAIN_LATER = ("torch", "tensorflow", "jax")
_getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.pythonapi))


def caller_of_environ(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc", __name__):
        frame = frame.f_back
    return frame


def is_set_by_user(frame: FrameType) -> bool:
    frame = caller_of_environ(frame)
    from_file = frame.f_globals.get("__name__", "").startswith("dotenv")
    return from_file or not is_library_file(frame.f_code.co_filename)


class Interceptor:
    """Once installed, its methods stand in for os.environ and os.putenv, for these names."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._passing = names, False

    def read(self, name: str, value: str | None, frame: FrameType) -> str | None:
        return value

    def write(self, name: str, value: str | None, frame: FrameType) -> None:
        """None deletes."""
        raise NotImplementedError

    def put(self, variables: dict[str, Any]) -> None:
        """Really sets them."""
        self._passing = True
        try:
            for name, value in variables.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
        finally:
            self._passing = False

    def install(self) -> None:
        global _installed
        self._replaced, _installed = (type(os.environ), os.putenv, _installed), self
        os.environ.__class__, os.putenv = _Environ, self._putenv

    def remove(self) -> None:
        global _installed
        os.environ.__class__, os.putenv, _installed = self._replaced
        self._names = ()

    def takes(self, name: object) -> bool:
        return name in self._names and not self._passing

    def _putenv(self, name: Any, value: Any) -> None:
        if self.takes(os.fsdecode(name)):
            self.write(os.fsdecode(name), os.fsdecode(value), sys._getframe(1))
        else:
            self._replaced[1](name, value)


_installed = Interceptor(())
observers: list[Callable[[str, FrameType | None], None]] = []
"""They are told each name before it is read or written, and the frame that writes."""


class _Environ(os._Environ):  # type: ignore[type-arg]
    """One class for all interceptors: making a class would cost each trial many copied pages."""

    def __getitem__(self, name: str) -> Any:
        for observe in observers:
            observe(name, None)
        if not _installed.takes(name):
            return super().__getitem__(name)
        stored = vars(self)["_data"].get(os.fsencode(name))
        value = None if stored is None else os.fsdecode(stored)
        if (value := _installed.read(name, value, sys._getframe(1))) is None:
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        for observe in observers:
            observe(name, sys._getframe(1))
        if _installed.takes(name) and isinstance(value, str):
            _installed.write(name, value, sys._getframe(1))
        else:
            super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        for observe in observers:
            observe(name, sys._getframe(1))
        if _installed.takes(name) and name in self:
            _installed.write(name, None, sys._getframe(1))
        else:
            super().__delitem__(name)

    def clear(self) -> None:
        """What clears the environment puts it back afterwards, as mock.patch.dict does."""
        _installed.put(dict.fromkeys(self))


def stays_within(value: str | None, given: str) -> bool:
    """Whether a mask shows only some of the given GPUs, or none."""
    if value is None:
        return False
    entries = {entry.strip() for entry in value.split(",")}
    return entries <= {*given.split(","), "", "-1"}


class MaskGuard(Interceptor):
    """Keeps a Python trial on the GPUs that it was given.

    On a CPU slot the trial has its way, since it may be choosing among GPUs by itself.
    """

    def __init__(self) -> None:
        self._given = self._allowed = os.environ.get(MASK, "")
        super().__init__([MASK, ORDER] if self._given[:1].isdigit() else [MASK])
        self._said: set[str] = set()

    def write(self, name: str, value: str | None, frame: FrameType) -> None:
        stays = stays_within(value, self._given) if name == MASK else value == os.environ.get(name)
        if name == MASK and (stays or not self._given):
            self.put({MASK: value})
            self._allowed = value or ""
        if not stays:
            caller = caller_of_environ(frame)
            change = f"removes {name}" if value is None else f"sets {name}={value}"
            effect = (
                "That was ignored, so that trials stay on their own GPUs."
                if self._given
                else "So trials on CPU slots can use GPUs that the run does not hold."
            )
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            self._say(f"A trial {change} at {place}. {effect} {_REMEDY}", place)

    def look_for_native_change(self) -> None:
        value = os.fsdecode(_getenv(MASK.encode()) or b"")
        if value != self._allowed and not stays_within(value, self._given):
            self._say(
                f"A trial set {MASK}={value} without os.environ, so it may have left its own GPUs "
                f"for those. {_REMEDY}",
                "native",
            )

    def _say(self, text: str, place: str) -> None:
        from gpusched._worker.client import remark  # most children of a trial never need it

        if place not in self._said:
            self._said.add(place)
            with suppress(GpuschedError):  # a child may outlive its trial
                remark(text, topic=f"{MASK} {place}")


@contextmanager
def noting_reads_of_trial_variables() -> Iterator[list[str]]:
    """A library that reads one as it loads would keep the template's value in every trial."""
    reads: list[str] = []
    plain = type(os.environ)

    def read(environment: Any, name: str) -> Any:
        if name in _PER_TRIAL:
            frame = caller_of_environ(sys._getframe(1))
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if name in frame.f_code.co_consts and package not in _READ_AGAIN_LATER:
                reads.append(name)
        return plain.__getitem__(environment, name)

    os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": read})
    try:
        yield reads
    finally:
        os.environ.__class__ = plain


class LateImports:
    """Notes the libraries that a trial imports, so that the template can load them for later ones.

    It stops once the user's code sets a variable, which the next import may depend on.
    """

    def __init__(self) -> None:
        self._last_before = next(reversed(sys.modules))
        self._noted: list[str] | None = [] if CHANGED in os.environ else None
        self._putenv = os.putenv
        os.putenv = self._watched_putenv

    def names(self) -> tuple[str, ...]:
        return tuple(filter(is_library, self._so_far() if self._noted is None else self._noted))

    def _so_far(self) -> list[str]:
        # From the end: touching every name would copy pages that are shared with the template.
        newest_first = reversed(sys.modules)
        return list(itertools.takewhile(self._last_before.__ne__, newest_first))[::-1]

    def _watched_putenv(self, name: Any, value: Any) -> None:
        changed = os.environb.get(os.fsencode(name)) != os.fsencode(value)
        if changed and self._noted is None and is_set_by_user(sys._getframe(1)):
            self._noted = self._so_far()
        self._putenv(name, value)
