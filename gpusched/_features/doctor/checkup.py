"""What `gpusched doctor` finds."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version
from importlib.util import find_spec

from gpusched._devices.allocation import current_allocation
from gpusched._devices.claims import holder_of
from gpusched._devices.discovery import within_mask
from gpusched._devices.mask import mps_is_running
from gpusched._devices.probe import NoDriver, Probe, ProbeError
from gpusched._devices.selection import places_in, why_unusable
from gpusched._model.assignment import MASK, ORDER
from gpusched._model.devices import Gpu
from gpusched._model.units import counted, show_size
from gpusched._placement.occupancy import on_idle
from gpusched._worker.thread_pools import usable_cpus

_FRAMEWORK_LIMIT = 120

_ANSWER = "print(); print(m.__version__, bool(built), seen)"
# Whether each was built for CUDA, and how many GPUs it sees.
_FRAMEWORKS = {
    "torch": "built, seen = m.version.cuda, m.cuda.device_count() * m.cuda.is_available()",
    "tensorflow": "built, seen = m.test.is_built_with_cuda(), "
    "len(m.config.list_physical_devices('GPU'))",
    "jax": "import importlib.util as u; built, seen = u.find_spec('jax_plugins'), "
    "sum(d.platform == 'gpu' for d in m.devices())",
}


def _other_users(gpu: Gpu) -> Iterator[str]:
    others = on_idle(gpu, os.getpid())
    if gpu.exclusive:
        yield "exclusive-process mode: one trial at a time"
    if holder := holder_of(gpu.uuid):
        yield f"held by {holder}"
    if others.text:
        yield f"{'busy' if others.busy else 'in light use'}: {others.text}"


class Checkup:
    def __init__(self) -> None:
        self.problems = 0
        self._usable = 0

    def lines(self) -> Iterator[str]:
        yield from self.machine()
        for name in _FRAMEWORKS:
            yield f"{name}: {self._framework(name) if find_spec(name) else 'not installed'}"

    def machine(self) -> Iterator[str]:
        yield f"gpusched {version('optuna-gpusched')}, Optuna {version('optuna')}"
        yield f"Interpreter for trials: {sys.executable} (Python {platform.python_version()})"
        yield f"System: {platform.platform()}"
        yield f"CPUs: {usable_cpus(current_allocation().cpus)} usable"
        for name in (MASK, ORDER):
            yield f"{name}: {os.environ[name]!r}" if name in os.environ else f"{name}: not set"
        with closing(Probe()) as probe:
            yield from self._gpus(probe)

    def _gpus(self, probe: Probe) -> Iterator[str]:
        try:
            inventory = probe.inventory()
        except NoDriver:
            yield "Driver: no NVIDIA driver is installed, so trials run on CPU slots"
            return
        except ProbeError as error:
            self.problems += 1
            yield f"Driver: {error}"
            return
        count = counted(sum(gpu.instance is None for gpu in inventory.gpus), "GPU")
        yield f"Driver: {inventory.driver or 'unknown version'}, {count}"
        visible, notices = within_mask(inventory, probe, current_allocation())
        yield from (f"Warning: {notice.text}" for notice in notices)
        for gpu in places_in(inventory.gpus):
            reason = why_unusable(gpu, visible, current_allocation().why_hidden())
            self._usable += reason is None
            memory = f"memory {show_size(gpu.total_memory)}, free {show_size(gpu.free_memory)}"
            facts = ", ".join(filter(None, [gpu.name, memory, gpu.uuid]))
            yield f"  {gpu.label}: {f'not usable: {reason}' if reason else 'usable'} ({facts})"
            yield from (f"    {line}" for line in ([] if reason else _other_users(gpu)))
        if mps_is_running():
            yield "MPS: a daemon is running, and trials will be its clients"
        self.problems += not self._usable

    def _framework(self, name: str) -> str:
        """Asks a framework what it sees, in a child, since that starts CUDA and may crash."""
        code = f"import {name} as m; {_FRAMEWORKS[name]}; {_ANSWER}"
        try:
            child = subprocess.run(
                [sys.executable, "-c", code],
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_FRAMEWORK_LIMIT,
                stdin=subprocess.DEVNULL,
                env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            )
        except subprocess.TimeoutExpired:
            self.problems += 1
            return f"gave no answer in {_FRAMEWORK_LIMIT} seconds"
        if child.returncode:
            self.problems += 1
            last = child.stderr.strip().rpartition("\n")[2]
            return f"fails to start: {last or f'exit status {child.returncode}'}"
        release, built, seen = child.stdout.splitlines()[-1].split()
        if int(seen):
            return f"{release} sees {counted(int(seen), 'GPU')}"
        why = (
            "it was built for CUDA, but cannot reach one" if built == "True" else "a CPU-only build"
        )
        return f"{release} sees no GPU: {why}"
