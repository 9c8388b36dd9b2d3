"""Chooses the architectures that a population tries, and the searched values with which its particles start."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_particles.population.keys import derive
from lightning_particles.search.distributions import Choice, Distribution, IntUniform, distinct

_ATTEMPTS = 32


def hypercube(names: list[str], total: int, key: int) -> Tensor:
    """`[total, names]` positions that cover each range evenly."""
    columns = []
    for name in names:
        generator = torch.Generator().manual_seed(derive(key, name))
        strata = torch.randperm(total, generator=generator)
        columns.append((strata + torch.rand(total, generator=generator, dtype=torch.float32)) / total)
    return torch.stack(columns, dim=1)


def sliced_hypercube(names: list[str], sizes: Sequence[int], key: int) -> Tensor:
    """A `hypercube` in which each run of rows covers the ranges too, so that all islands start level."""
    runs = [hypercube(names, size, derive(key, place) if place else key) for place, size in enumerate(sizes)]
    ranks = torch.cat(runs).argsort(dim=0, stable=True).argsort(0)
    return hypercube(names, sum(sizes), key).sort(0).values.gather(0, ranks)


def combinations(search: Mapping[str, Distribution]) -> float:
    return math.prod(each.size for each in search.values())


def design(search: Mapping[str, Distribution], particles: int, key: int) -> list[dict[str, Any]]:
    """All combinations if they are few. Otherwise some that cover each name evenly.

    Each architecture is a stack of its own, so their number grows only with the root of the population's size.
    """
    root = math.isqrt(particles)
    room = max(min(particles, 4), min(particles // 2, 2 * root))
    if combinations(search) <= room:
        return [dict(zip(search, each, strict=True)) for each in itertools.product(*map(_all, search.values()))]
    longest = max((int(each.size) for each in search.values() if isinstance(each, Choice)), default=0)
    count = max(min(longest, room), min(particles // 2, max(4, root)), min(particles, 2))
    attempts = [_draw(search, count, derive(key, attempt)) for attempt in range(_ATTEMPTS)]
    return max(attempts, key=lambda architectures: (_coverage(architectures), len(architectures)))


def _all(values: Distribution) -> list[Any]:
    if isinstance(values, IntUniform):
        return list(range(values.low, values.high + 1))
    assert isinstance(values, Choice)
    return distinct(values.values)


def _draw(search: Mapping[str, Distribution], count: int, key: int) -> list[dict[str, Any]]:
    rows = hypercube(list(search), count, key).tolist()
    return distinct([{name: search[name].at(at) for name, at in zip(search, row, strict=True)} for row in rows])


def _coverage(architectures: list[dict[str, Any]]) -> int:
    """How many different values they try, over all names."""
    return sum(len(distinct([each[name] for each in architectures])) for name in architectures[0])
