"""Has TensorFlow and JAX take GPU memory as they need it."""

import os

# What stops TensorFlow and JAX from taking a whole GPU, and the user's settings that overrule it.
_ON_DEMAND = {
    "TF_FORCE_GPU_ALLOW_GROWTH": ("true", ()),
    "XLA_PYTHON_CLIENT_PREALLOCATE": (
        "false",
        ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"),
    ),
}
GROWTH_NAMES = [each for name, (_, rivals) in _ON_DEMAND.items() for each in (name, *rivals)]


def without_preallocation() -> dict[str, str]:
    users = {name for name in GROWTH_NAMES if os.environ.get(name) != script_growth.ours.get(name)}
    return {
        name: value
        for name, (value, rivals) in _ON_DEMAND.items()
        if users.isdisjoint((name, *rivals))
    }


class _ScriptGrowth:
    """Sets these variables in the script's process, and tells them from the user's own."""

    def __init__(self) -> None:
        self.ours: dict[str, str] = {}

    def apply(self) -> None:
        self.ours = without_preallocation()
        os.environ.update(self.ours)

    def withdraw(self) -> None:
        for name, _ in self.ours.items() & os.environ.items():
            del os.environ[name]
        self.ours = {}


script_growth = _ScriptGrowth()
