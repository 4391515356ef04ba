"""Carries an objective's exception to the script's process, as one of the script's own classes."""

import builtins
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpusched._model.errors import one_line

_MOST_BYTES = 2**20


def pack(error: BaseException) -> bytes:
    """Pickles an exception, with its classes by name: a copy would not match an `except`."""
    names = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__]
    text = pickle.dumps(((one_line(error).partition(": ")[2],), {}))
    arguments = error.args
    if isinstance(error, OSError) and error.filename:
        arguments = error.errno, error.strerror, error.filename
    return pickle.dumps((names, _small_pickle((arguments, vars(error))) or text, text))


def _small_pickle(value: object) -> bytes | None:
    with suppress(Exception):
        return data if len(data := pickle.dumps(value)) <= _MOST_BYTES else None
    return None


def unpack(packed: bytes, also: type[Exception] | None = None) -> Exception | None:
    """Rebuilds an exception as the nearest loaded class, and as `also`. None if it cannot.

    Arguments and attributes that cannot be carried give way to the exception's text.
    """
    names, *versions = pickle.loads(packed)
    loaded = {(kind.__module__, kind.__qualname__): kind for kind in _subclasses(Exception)}
    if (kind := next(filter(None, map(loaded.get, names)), None)) is None:
        return None
    for version in versions:
        with suppress(Exception):
            return _make(kind, also, *pickle.loads(version))
    return None


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    if not getattr(kind, "_is_blend", False):
        yield kind
        for subclass in kind.__subclasses__():
            yield from _subclasses(subclass)


def _make(
    kind: type[Exception], also: type[Exception] | None, arguments: Any, attributes: Any
) -> Exception:
    if also and not issubclass(kind, also):
        bases = (also,) if issubclass(also, kind) else (kind, also)
        kind = type(kind.__name__, bases, {"__module__": kind.__module__, "_is_blend": True})
    # The class's own __init__ may take other arguments than those that it has passed on.
    builtin = next(base for base in kind.__mro__ if getattr(builtins, base.__name__, None) is base)
    error: Exception = builtin.__new__(kind, *arguments)
    builtin.__init__(error, *arguments)
    vars(error).update(attributes)
    return error
