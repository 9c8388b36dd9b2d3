"""Chooses the architectures that a population tries, and the searched values with which its particles start."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_particles.population.keys import derive
from lightning_particles.search.distributions import Choice, Distribution, IntUniform, distinct
from lightning_particles.search.starts import Start, position_for

_ATTEMPTS = 32
Values = dict[str, Any]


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


def design(search: Mapping[str, Distribution], teams: int, key: int, count: int | None = None) -> list[Values]:
    """All combinations if there are at most `count`. Otherwise that many, which cover each name evenly.

    Each architecture is a stack of its own, so by default their number grows only with the root of the teams'.
    """
    root = math.isqrt(teams)
    room = count or max(min(teams, 4), min(teams // 2, 2 * root))
    if combinations(search) <= room:
        return [dict(zip(search, each, strict=True)) for each in itertools.product(*map(_all, search.values()))]
    longest = max((int(each.size) for each in search.values() if isinstance(each, Choice)), default=0)
    size = count or max(min(longest, room), min(teams // 2, max(4, root)), min(teams, 2))
    attempts = [_draw(search, size, derive(key, attempt)) for attempt in range(_ATTEMPTS)]
    found = max(attempts, key=lambda architectures: (_coverage(architectures), len(architectures)))
    return found + list(itertools.islice(spares(search, key, found), count - len(found))) if count else found


def spares(search: Mapping[str, Distribution], key: int, taken: Sequence[Values]) -> Iterator[Values]:
    """Further combinations, in a random order."""
    drawn = _draw(search, _ATTEMPTS * len(taken), derive(key, "spares")) if search else []
    seen = set(map(repr, taken))
    return (each for each in drawn if repr(each) not in seen)


def with_those_of(
    starts: Sequence[Start], designed: list[Values], search: Mapping[str, Distribution], most: int
) -> tuple[list[Values], list[tuple[Values, Start]]]:
    """The architectures once each start has taken the place of the nearest, and the architecture of each start.

    When none is left to replace, there may be up to `most`.
    """
    found = list(designed)
    homes: list[tuple[Values, Start]] = []
    for start in starts:
        own = {name: start.values[name] for name in search if name in start.values}

        def distance(values: Values, own: Values = own) -> float:
            return sum(abs(position_for(search[n], own[n]) - position_for(search[n], values[n])) for n in own)

        free = [each for each in found if all(each is not home for home, _ in homes)]
        home = next((each for each in (*free, *found) if repr(each | own) == repr(each)), None)
        if home is None and free:
            home = (nearest := min(free, key=distance)) | own
            found[next(place for place, each in enumerate(found) if each is nearest)] = home
        elif home is None and start.is_explicit:
            if len(found) == most:
                raise ValueError(f"start has more than {most} architectures; raise architectures or particles.")
            found.append(home := found[0] | own)
        if home is not None:
            homes.append((home, start))
    return found, homes


def _all(values: Distribution) -> list[Any]:
    if isinstance(values, IntUniform):
        return list(range(values.low, values.high + 1))
    assert isinstance(values, Choice)
    return distinct(values.plain)


def _draw(search: Mapping[str, Distribution], count: int, key: int) -> list[Values]:
    rows = hypercube(list(search), count, key).tolist()
    return distinct([{name: search[name].at(at) for name, at in zip(search, row, strict=True)} for row in rows])


def _coverage(architectures: list[Values]) -> int:
    """How many different values they try, over all names."""
    return sum(len(distinct([each[name] for each in architectures])) for name in architectures[0])
