"""What particular frameworks need in a trial. Nothing here imports one, or starts CUDA."""

import gc
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

_DEVICE_CACHES = ("_setup_devices", "__cached__setup_devices")  # the second in transformers 4

noted_arguments: list[Any] = []


def cpu_only_builds() -> tuple[str, ...]:
    found = []
    with suppress(KeyError, AttributeError):
        torch = sys.modules["torch"]
        if torch.version.cuda is None:
            found.append(f"PyTorch {torch.__version__}")
    with suppress(KeyError, AttributeError):
        tensorflow = sys.modules["tensorflow"]
        if not tensorflow.test.is_built_with_cuda():
            found.append(f"TensorFlow {tensorflow.__version__}")
    with suppress(KeyError, AttributeError):
        jax = sys.modules["jax"]
        if not find_spec("jax_plugins"):
            found.append(f"JAX {jax.__version__}")
    return tuple(found)


def cpu_only_warning(build: str) -> str:
    return (
        f"{build} is a CPU-only build, so trials will not compute on the GPUs that they are "
        "given. Install its CUDA build, or use --cpu-slots."
    )


def foreseeable_imports(names: set[str]) -> list[str]:
    """Names what to preload: PyTorch's optimizers import some 800 modules on first use."""
    if "torch" not in sys.modules:
        return []
    may_set_variables = not names.isdisjoint(("environ", "putenv", "load_dotenv"))
    return ["torch._dynamo"] if "optim" in names and not may_set_variables else []


def forget_gpu_count() -> None:
    """Clears the GPU count that an older PyTorch has cached under another mask."""
    with suppress(KeyError, AttributeError):
        sys.modules["torch"].cuda.device_count.cache_clear()


def note_arguments(arguments: list[Any]) -> None:
    noted_arguments[:] = arguments


def training_arguments() -> list[Any]:
    """Hugging Face's TrainingArguments keep the devices of the process that made them.

    They multiply the batch by that number of GPUs, and do not look for other ranks again.
    """
    kind = getattr(sys.modules.get("transformers.training_args"), "TrainingArguments", None)
    if kind is None:
        return []
    gc.unfreeze()  # frozen objects are not listed
    made = (value for value in gc.get_objects() if issubclass(type(value), kind))
    return [arguments for arguments in made if "_n_gpu" in vars(arguments)]


def fit_arguments_to_trial(gpus: list[str], ddp: bool) -> None:
    for arguments in noted_arguments:
        if ddp or (arguments._n_gpu and not gpus):
            for name in _DEVICE_CACHES:
                vars(arguments).pop(name, None)
        if arguments._n_gpu:
            arguments._n_gpu = len(gpus[:1] if ddp else gpus)
