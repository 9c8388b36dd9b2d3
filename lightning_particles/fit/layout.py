"""Which particles form each island.

A species has a group of particles for each architecture, and a group has one island or more. Each is a range of
indices.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

from lightning_particles.data.folds import Folds
from lightning_particles.fit.result import Bests, IslandResult, fittest
from lightning_particles.population.shard import Shard, spread
from lightning_particles.population.teams import Teams


def island_name(species: str, number: int) -> str:
    return f"{species}_island_{number}"


def arrange(
    species: str,
    groups: Sequence[str],
    particles: int,
    islands: int,
    earlier: Sequence[IslandResult] = (),
    unit: int | None = None,
) -> list[IslandResult]:
    """Islands of equal size, and at least one for each group. The first of each group inherits its best so far.

    If there are enough particles, the sizes are multiples of `unit`, and as equal as that allows.
    """
    total = max(islands, len(groups))
    if total > particles:
        raise ValueError(
            f"particles={particles} is too few for the {total} architectures of {species!r}; use particles>={total}."
        )
    unit = unit if unit and particles % unit == 0 and particles // unit >= total else 1
    results: list[IslandResult] = []
    for number, rows in enumerate(spread(particles // unit, 0, total).rows_by_rank):
        group = groups[number * len(groups) // total]
        name = species if total == 1 else island_name(species, number)
        is_first = all(each.group != group for each in results)
        best = fittest(*(each.winner for each in earlier if each.group == group)) if is_first else None
        results.append(IslandResult(name, species, number, group, unit * len(rows), Bests(best)))
    return results


def in_folds(
    islands: list[IslandResult], folds: Folds | None, earlier: Sequence[IslandResult] = ()
) -> list[IslandResult]:
    """Each of these, which are of different groups, once for every fold. A best is inherited only within its fold."""
    if folds is None:
        return islands
    results: list[IslandResult] = []
    for island, fold in product(islands, range(folds.count)):
        best = fittest(*(each.winner for each in earlier if (each.group, each.fold) == (island.group, fold)))
        name = island_name(island.species, len(results))
        results.append(replace(island, name=name, number=len(results), bests=Bests(best), scores={}, fold=fold))
    return results


def is_arranged(results: Sequence[IslandResult], particles: int, islands: int) -> bool:
    """Whether these islands of one species are what the settings ask for."""
    live = [each for each in results if each.count and not each.fold]
    groups = {each.group for each in live}
    return sum(each.count for each in live) == particles and len(live) == max(islands, len(groups))


def island_shards(results: Sequence[IslandResult], by_species: Mapping[str, Shard]) -> dict[str, Teams]:
    """By name. A rank keeps its indices however they are grouped."""
    return _parts([(each.species, each.name, each.team_sizes) for each in results], by_species)


def group_shards(results: Sequence[IslandResult], by_species: Mapping[str, Shard]) -> dict[str, Teams]:
    return _parts([(each.species, each.group, each.team_sizes) for each in results], by_species)


def _parts(teams: Sequence[tuple[str, str, list[int]]], by_species: Mapping[str, Shard]) -> dict[str, Teams]:
    """Cut each species' shard into named parts, given the sizes of their teams. A name may come several times."""
    parts = {}
    for species, whole in by_species.items():
        by_name: dict[str, list[int]] = {}
        for owner, name, sizes in teams:
            if owner == species and sizes:
                by_name.setdefault(name, []).extend(sizes)
        start = 0
        for name, sizes in by_name.items():
            parts[name] = Teams.of(whole.part(start, sum(sizes)), sizes)
            start += sum(sizes)
    return parts
