"""What a script has set on its own modules, which importing them again would not bring back."""

import enum
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType

from gpusched._worker.modules import is_own


def names_in(source: CodeType | ModuleType) -> set[str]:
    """Every global, attribute and imported name that the code mentions."""
    if isinstance(source, ModuleType):
        with suppress(Exception):
            return names_in(source.__loader__.get_code(source.__name__))  # type: ignore[union-attr]
        return {name for f in vars(source).values() if type(f) is FunctionType for name in
                names_in(f.__code__)}  # fmt: skip
    inner = (names_in(constant) for constant in source.co_consts if isinstance(constant, CodeType))
    return set(source.co_names).union(*inner)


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
        home = (
            (value.__module__, value.__qualname__)
            if isinstance(value, type | FunctionType)
            else None
        )
        if home != (module.__name__, name):
            yield (name,), value
        elif isinstance(value, type) and not issubclass(value, enum.Enum):
            for attribute, setting in list(vars(value).items()):
                if not attribute.startswith("_") and _may_have_been_set(setting):
                    yield (name, attribute), setting


def _may_have_been_set(member: object) -> bool:
    if isinstance(member, FunctionType):
        return member.__module__ == "__main__"
    return not hasattr(type(member), "__get__") and type(member) is not object
