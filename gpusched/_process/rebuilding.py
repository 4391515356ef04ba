"""Reduces the objects that pickle cannot send, but that a new interpreter can make anew."""

import pickle
from functools import _lru_cache_wrapper, cached_property
from types import FunctionType
from typing import Any

from gpusched._worker.objects.kinds import derives_from
from gpusched._worker.start.payload import with_cache

# What these let go of, they open or start again when they are next used.
_ATTRIBUTES_TO_CLEAR = {
    r"(torch|tensorboardX)\..*\.SummaryWriter$": ("file_writer", "all_writers", "purge_step"),
    r"torch\.utils\.data\.dataloader\.DataLoader$": ("_iterator",),
}


def rebuilt(value: Any) -> Any:
    """Returns None for an object that needs no such help."""
    if type(value) is cached_property:  # It holds a lock before Python 3.12.
        return cached_property, (value.func,), {"attrname": value.attrname}
    if type(value) is _lru_cache_wrapper:
        return _cached_anew(value)
    for pattern, names in _ATTRIBUTES_TO_CLEAR.items():
        if derives_from(type(value), pattern):
            return object.__new__, (type(value),), vars(value) | dict.fromkeys(names)
    return None


def _cached_anew(cached: Any) -> Any:
    """Pickle sends only its name, by which a new interpreter cannot find one of the script's."""
    if cached.__module__ != "__main__" and "<locals>" not in cached.__qualname__:
        return None
    if cached.cache_info().currsize:  # Another call may give another result.
        raise pickle.PicklingError(
            f"`{cached.__name__}` has cached results. Keep them in variables, or call "
            f"{cached.__name__}.cache_clear() before the search"
        )
    return with_cache, (cached.__wrapped__, cached.cache_parameters())


def compiled_anew(value: object) -> Any:
    """Reduces a function from `torch.compile` to that call, as PyTorch does with a model."""
    if isinstance(value, FunctionType) and "_torchdynamo_orig_callable" in vars(value):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        if value.__globals__["__name__"] == "torch._dynamo.eval_frame" and "self" in cells:
            return cells["self"].cell_contents, (vars(value)["_torchdynamo_orig_callable"],)
    return None
