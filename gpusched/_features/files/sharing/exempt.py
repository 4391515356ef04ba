"""The places that libraries choose for their caches and records, and share safely by themselves.

A library that is missing here costs only time: its files are treated as the script's own.
"""

import os
import re
from collections.abc import Iterable, Mapping

from gpusched._tracing.views import is_within

# Each place is given with the variable that moves it, and with what that stands for if unset.
_CACHE_HOME = {"XDG_CACHE_HOME": "~/.cache"}
_HOMES = {
    "HF_HOME": "{XDG_CACHE_HOME}/huggingface",
    "TORCH_HOME": "{XDG_CACHE_HOME}/torch",
    "KERAS_HOME": "~/.keras",
    "TRITON_HOME": "~",
}
_IN_HOMES = {
    "XDG_CACHE_HOME": "fontconfig matplotlib pip torch_extensions uv vllm flashinfer wandb",
    "HF_HOME": "assets datasets evaluate hub metrics modules xet",
    "TORCH_HOME": "hub kernels",
    "KERAS_HOME": "datasets keras.json models",
    "TRITON_HOME": ".triton",
}
_VARIABLES = (
    *("CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "HF_DATASETS_CACHE", "HF_HUB_CACHE", "MPLCONFIGDIR"),
    *("JAX_COMPILATION_CACHE_DIR", "NUMBA_CACHE_DIR", "PYTHONPYCACHEPREFIX", "WANDB_CACHE_DIR"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
)
_FIXED = ("/proc", "/sys", "~/.nv", "~/.cupy", "~/.config/wandb", "~/.config/mlflow")
# Layouts that only one library makes, wherever it is told to keep them.
_LAYOUTS = re.compile(
    r"""/__pycache__ (/[^/]+\.(pyc|nbi|nbc)[^/]*)? $
    | ^/dev/(?!shm/)  # each user of CUDA tries to make the links in /dev/char anew
    | /torchinductor_[^/]+/ | /gpusched-runs/\.gitignore$
    | /(models|datasets)--[^/]+/(blobs|refs|snapshots|\.no_exist)/ | /cache-[0-9a-f]{16}\.arrow$
    | /joblib/.+/(func_code\.py|output\.pkl|metadata\.json)[^/]*$
    | /wandb/(latest-run|debug[^/]*\.log|(offline-)?run-\d{8}_\d{6}-|sweep-)
    | /mlruns/(\d+|\.trash|models)(/|$)""",
    re.VERBOSE,
)


def library_folders(environment: Mapping[str, str]) -> list[str]:
    homes: dict[str, str] = {}
    for name, default in (_CACHE_HOME | _HOMES).items():
        homes[name] = environment.get(name) or default.format_map(homes)
    inside = (f"{homes[home]}/{name}" for home in _IN_HOMES for name in _IN_HOMES[home].split())
    named = filter(None, map(environment.get, _VARIABLES))
    return [os.path.realpath(os.path.expanduser(path)) for path in (*_FIXED, *inside, *named)]


class Exemptions:
    """The paths whose writes are not observed."""

    def __init__(self, given: Iterable[str], cwd: str, environment: Mapping[str, str]) -> None:
        """`given`: those of the run itself, and those that the user has named."""
        libraries = (path for path in library_folders(environment) if not is_within(cwd, path))
        self.paths = [*given, *libraries]
        self._prefixes = tuple(path.rstrip("/") + "/" for path in self.paths)

    def cover(self, path: str) -> bool:
        return f"{path}/".startswith(self._prefixes) or bool(_LAYOUTS.search(path))
