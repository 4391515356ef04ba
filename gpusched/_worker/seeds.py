"""Gives each trial its own random numbers, which follow from the script's seeds if it set any."""

import hashlib
import pickle
import random
import sys
from typing import Any

import numpy.random

from gpusched._worker.objects.snapshot import Snapshot
from gpusched._worker.patches import on_import

_LIBRARIES = ("random", "numpy", "torch", "tensorflow")
_generators: list[object] = []


def _digest(*parts: object) -> int:
    data = b"".join(part if isinstance(part, bytes) else repr(part).encode() for part in parts)
    return int.from_bytes(hashlib.sha256(data).digest()[:4], "big")


def run_seeds(seed: int | None) -> dict[str, int]:
    """One seed per library, from the state that the script has left it in."""
    if seed is not None:
        return {"random": seed}
    seeds = {
        "random": _digest(random.getstate()),
        "numpy": _digest(pickle.dumps(numpy.random.get_state(legacy=False))),
    }
    if torch := sys.modules.get("torch"):
        seeds["torch"] = _digest(torch.get_rng_state().numpy().tobytes())
    context = sys.modules.get("tensorflow.python.eager.context")
    if context and context.global_seed() is not None:
        seeds["tensorflow"] = _digest(context.global_seed())
    return seeds


def trial_seeds(seeds: dict[str, int], number: int) -> dict[str, int]:
    if "all" in seeds:  # the trial was given its seed
        return dict.fromkeys((*_LIBRARIES, "number"), seeds["all"])
    return {
        library: _digest(library, seeds.get(library, seeds["random"]), number)
        for library in _LIBRARIES
    } | {"number": number}


def apply_seeds(seeds: dict[str, int]) -> None:
    random.seed(seeds["random"])
    numpy.random.seed(seeds["numpy"])
    on_import("torch", lambda torch: torch.manual_seed(seeds["torch"]))
    on_import("tensorflow", lambda tensorflow: tensorflow.random.set_seed(seeds["tensorflow"]))
    for generator in _generators:
        _reseed(generator, seeds["number"])


def note_generators(generators: list[object]) -> None:
    _generators[:] = generators


def generators_of(snapshot: Snapshot) -> list[object]:
    """The generator objects within its reach."""
    kinds = {random.Random, numpy.random.RandomState, numpy.random.Generator}
    kinds.add(getattr(sys.modules.get("torch"), "Generator", random.Random))
    return [value for value in snapshot.objects.values() if type(value) in kinds]


def _reseed(generator: Any, number: int) -> None:
    """Reseeds a generator of the script's, which would give every trial the same numbers."""
    kind = type(generator)
    if kind is random.Random:
        generator.seed(_digest(generator.getstate(), number))
    elif kind is numpy.random.RandomState:
        generator.seed(_digest(generator.bytes(16), number))
    elif kind is numpy.random.Generator:
        bits = generator.bit_generator
        bits.state = type(bits)(_digest(generator.bytes(16), number)).state
    else:
        generator.manual_seed(_digest(generator.initial_seed(), number))
