"""A sampler's random numbers. Optuna offers no way to set a seed once it is made."""

from collections.abc import Iterator
from typing import Any

from optuna.samplers import BaseSampler
from optuna.samplers._lazy_random_state import LazyRandomState


def _with_parts(sampler: BaseSampler) -> Iterator[Any]:
    yield sampler
    for part in vars(sampler).values():
        if isinstance(part, BaseSampler):
            yield from _with_parts(part)


def _generators(sampler: BaseSampler) -> list[Any]:
    parts = (part for each in _with_parts(sampler) for part in vars(each).values())
    return [part.rng for part in parts if isinstance(part, LazyRandomState)]


def seed_sampler(sampler: BaseSampler, seed: int) -> None:
    """As if it had been made with this seed."""
    for generator in _generators(sampler):
        generator.seed(seed)
    for each in _with_parts(sampler):
        if "_seed" in vars(each):
            each._seed = seed


def branch_off(sampler: BaseSampler, number: int) -> None:
    """Numbers that no other node's copy of it has, which still follow from the seed."""
    generators = _generators(sampler)
    seeds = [[*generator.bytes(8), number] for generator in generators]
    sampler.reseed_rng()  # for the generators of other people's samplers
    for generator, seed in zip(generators, seeds, strict=True):
        generator.seed(seed)
