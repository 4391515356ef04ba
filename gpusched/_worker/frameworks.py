"""Questions to frameworks that are already loaded. None of them starts CUDA."""

import sys
from contextlib import suppress
from importlib.util import find_spec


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
