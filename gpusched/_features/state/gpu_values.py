"""Brings values back to the device that a trial had them on.

Until the trials have ended, the script's process must take no GPU memory. A value that a callback
needs before then has a stand-in in the host's memory.
"""

import os
import pickle
import sys
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy

from gpusched._model.assignment import assignment
from gpusched._worker.objects import kinds
from gpusched._worker.pickling import dumps

_CONSTRUCTORS = {
    r"cupy\.ndarray$": ("cupy", "asarray"),
    r"jaxlib\..*ArrayImpl": ("jax.numpy", "asarray"),
    r"tensorflow\..*\.EagerTensor$": ("tensorflow", "constant"),
}
_CHUNK = 2**22  # cells that are summed at once

_uses_stand_ins = False
# By their ids: the tensors that trials had on a GPU, and the stand-ins for other values.
_tensors: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_stand_ins: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def is_dense_tensor(value: Any) -> bool:
    is_tensor = kinds.derives_from(type(value), r"torch\.Tensor$")
    return is_tensor and str(getattr(value, "layout", "")) == "torch.strided" and not value.is_meta


def checksum(value: Any) -> object:
    """Of a tensor on a GPU, where it is computed, or of a framework's variable."""
    if is_dense_tensor(value) and not value.is_quantized:
        torch, total = sys.modules["torch"], 0
        kind = {1: torch.uint8, 2: torch.int16}.get(value.element_size(), torch.int32)
        for part in value.detach().reshape(-1).contiguous().view(kind).split(_CHUNK):
            weights = torch.arange(1, len(part) + 1, device=part.device) * 0x2545F4914F6CDD1D
            total = total * 31 + (part * ((weights ^ (weights >> 29)) | 1)).sum()
        return int(total)
    if kinds.derives_from(type(value), r"torch\.Tensor$"):
        return value._version
    return zlib.crc32(on_host(value).tobytes())


def on_host(value: Any) -> Any:
    """The numbers of a CuPy array or a framework's variable, as a NumPy array."""
    return numpy.asarray(value.get() if hasattr(value, "get") else value.numpy())


def overwrite(tensor: Any, value: Any) -> None:
    """Gives a tensor or variable the other's numbers, and its device."""
    if kinds.is_weight(type(tensor)):
        tensor.assign(value)
    elif isinstance(value, numpy.ndarray):
        tensor.set(value)
    elif all(getattr(tensor, n) == getattr(value, n) for n in ("shape", "dtype", "device")):
        tensor.data.copy_(value)
    else:
        tensor.data = value.data
    if id(value) in _tensors:
        _tensors[id(tensor)] = tensor


def reduce(value: Any) -> Any:
    """How a value is pickled so that loading it need not start CUDA. NotImplemented for others."""
    kind = type(value)
    if kinds.derives_from(kind, r"torch\.Tensor$"):
        return _reduce_tensor(value)
    for pattern, constructor in _CONSTRUCTORS.items():
        if kinds.derives_from(kind, pattern):
            array = value.get() if constructor[0] == "cupy" else numpy.asarray(value)
            return _load_array, (array, constructor)
    if kind is HostArray and value.constructor:
        return _load_array, (numpy.asarray(value), value.constructor)
    if kinds.is_keras_object(kind) or kinds.is_weight(kind):
        return _load_model, (dumps(value),)
    return (_load_model, (value.pickled,)) if kind is UnloadedModel else NotImplemented


def _reduce_tensor(tensor: Any) -> Any:
    torch: Any = sys.modules["torch"]
    on_gpu = tensor.device.type == "cuda" or id(tensor) in _tensors
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    data = tensor.detach().cpu()
    if is_dense_tensor(data) and type(data) is torch.Tensor and not data.is_quantized:
        # torch's own pickle holds an address, so equal tensors would not look equal.
        cells = data.reshape(-1).contiguous().clone().view(torch.uint8).numpy()
        data = cells, data.dtype, tuple(data.shape)
    elif not on_gpu and tensor.is_leaf:
        return NotImplemented
    kind = type(tensor) if is_parameter else None
    return _load_tensor, (data, kind, getattr(tensor, "requires_grad", False), on_gpu)


def _load_tensor(data: Any, kind: Any, requires_grad: bool, on_gpu: bool) -> Any:
    torch: Any = import_module("torch")
    if isinstance(data, tuple):
        cells, dtype, shape = data
        data = torch.empty(shape, dtype=dtype, device="cpu")
        data.reshape(-1).view(torch.uint8).copy_(torch.from_numpy(cells))
    if on_gpu and not _uses_stand_ins:
        data = data.to(_device())
    tensor = kind(data, requires_grad) if kind else data.requires_grad_() if requires_grad else data
    if on_gpu:
        _tensors[id(tensor)] = tensor
    return tensor


def _device() -> str:
    given = assignment()
    if given and not given.gpus:
        return "cpu"
    return f"cuda:{os.environ.get('LOCAL_RANK', 0) if given else 0}"


class HostArray(numpy.ndarray):  # type: ignore[type-arg,unused-ignore]
    """Stands in for an array of CuPy, JAX or TensorFlow."""

    constructor: tuple[str, str] | None = None

    def load(self) -> Any:
        assert self.constructor
        module, function = self.constructor
        return getattr(import_module(module), function)(numpy.asarray(self))


def _load_array(array: Any, constructor: tuple[str, str]) -> Any:
    stand_in = array.view(HostArray)
    stand_in.constructor = constructor
    return _stand_in_or_value(stand_in)


class UnloadedModel:
    """Stands in for a Keras model. Using it loads the model."""

    __slots__ = ("__weakref__", "_model", "pickled")

    def __init__(self, pickled: bytes) -> None:
        self.pickled, self._model = pickled, None

    def load(self) -> Any:
        if self._model is None:
            self._model = pickle.loads(self.pickled)
        return self._model

    def __getattr__(self, name: str) -> Any:
        return getattr(self.load(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.load()(*args, **kwargs)

    def __reduce__(self) -> Any:
        return pickle.loads, (self.pickled,)


def _load_model(pickled: bytes) -> Any:
    return _stand_in_or_value(UnloadedModel(pickled))


def _stand_in_or_value(stand_in: HostArray | UnloadedModel) -> Any:
    if not _uses_stand_ins:
        return stand_in.load()
    _stand_ins[id(stand_in)] = stand_in
    return stand_in


@contextmanager
def loading_stand_ins(is_wanted: bool) -> Iterator[None]:
    global _uses_stand_ins
    _uses_stand_ins = is_wanted
    try:
        yield
    finally:
        _uses_stand_ins = False


def stand_ins() -> list[Any]:
    return [*_stand_ins.values()] if _stand_ins else []


def tensors_from_gpus() -> list[Any]:
    return [*_tensors.values()]


def note_tensors(tensors: list[Any]) -> None:
    """Tells a new interpreter which of the tensors that it was sent belong on a GPU."""
    _tensors.update((id(tensor), tensor) for tensor in tensors)


def move_to_gpu(tensors: list[Any]) -> None:
    for tensor in tensors:
        if tensor.device.type == "cpu":
            tensor.data = tensor.data.to(_device())


def leave_gpu() -> None:
    """Before a further search, frees the GPU memory that the results of earlier ones take."""
    if on_gpu := [tensor for tensor in _tensors.values() if tensor.device.type == "cuda"]:
        for tensor in on_gpu:
            tensor.data = tensor.data.cpu()
        getattr(getattr(sys.modules["torch"], "cuda", None), "empty_cache", int)()
