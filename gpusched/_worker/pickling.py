"""Users' values on their way through a trial's pipe."""

import io
import pickle
import sys
from functools import cache
from typing import Any

from gpusched._worker.annotations import settle_annotations


def unwrap_scalars(value: Any, depth: int = 8) -> Any:
    """Tensor and NumPy scalars as Python numbers, so the scheduler needs no framework for them."""
    if depth and type(value) in (list, tuple):
        return type(value)(unwrap_scalars(item, depth - 1) for item in value)
    if depth and type(value) is dict:
        return {key: unwrap_scalars(item, depth - 1) for key, item in value.items()}
    package = type(value).__module__.partition(".")[0]
    if package in ("numpy", "torch", "tensorflow", "jax", "jaxlib", "cupy", "keras"):
        shape = getattr(value, "shape", None)
        if shape is not None and not callable(shape) and len(shape) == 0:
            return value.item() if hasattr(value, "item") else unwrap_scalars(value.numpy())
    return value


def _identity(value: object) -> object:
    return value


def off_the_gpu(value: Any) -> Any:
    """Reduces a GPU array to a CPU copy, since unpickling it would start CUDA in the scheduler."""
    package, name = type(value).__module__.partition(".")[0], type(value).__name__
    torch: Any = sys.modules.get("torch")
    if getattr(torch, "Tensor", None) in type(value).__mro__:
        if value.device.type == "cuda" or not value.is_leaf:
            copy = value.detach().cpu()
            is_parameter = isinstance(value, torch.nn.Parameter)
            return _identity, (type(value)(copy, value.requires_grad) if is_parameter else copy,)
    elif package == "cupy" and name == "ndarray":
        return _identity, (value.get(),)
    elif package in ("tensorflow", "jaxlib") and name in ("EagerTensor", "ArrayImpl"):
        return _identity, (value.__array__(),)
    return NotImplemented


class _ByName(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return off_the_gpu(value)


@cache
def _by_value() -> Any:
    import cloudpickle  # few runs need it

    class ByValue(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            settle_annotations(value)
            reduced = off_the_gpu(value)
            return super().reducer_override(value) if reduced is NotImplemented else reduced

    return ByValue


def dumps(value: object) -> bytes:
    """Pickles classes by name where that works, so that the script's stay the same classes."""
    buffer = io.BytesIO()
    try:
        _ByName(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError):
        buffer = io.BytesIO()
        _by_value()(buffer).dump(value)
    return buffer.getvalue()
