"""Which particles form each island.

A species has a group of particles for each architecture, and a group has one island or more. Each is a range of
indices.
"""

from collections.abc import Mapping, Sequence

from lightning_particles.fit.result import Bests, IslandResult, fittest
from lightning_particles.population.shard import Shard, spread


def island_name(species: str, number: int) -> str:
    return f"{species}_island_{number}"


def arrange(
    species: str, groups: Sequence[str], particles: int, islands: int, earlier: Sequence[IslandResult] = ()
) -> list[IslandResult]:
    """Islands of equal size, and at least one for each group. The first of each group inherits its best so far."""
    total = max(islands, len(groups))
    if total > particles:
        raise ValueError(
            f"particles={particles} is too few for the {total} architectures of {species!r}; use particles>={total}."
        )
    results: list[IslandResult] = []
    for number, rows in enumerate(spread(particles, 0, total).rows_by_rank):
        group = groups[number * len(groups) // total]
        name = species if total == 1 else island_name(species, number)
        is_first = all(each.group != group for each in results)
        best = fittest(*(each.winner for each in earlier if each.group == group)) if is_first else None
        results.append(IslandResult(name, species, number, group, len(rows), Bests(best)))
    return results


def is_arranged(results: Sequence[IslandResult], particles: int, islands: int) -> bool:
    """Whether these islands of one species are what the settings ask for."""
    live = [each for each in results if each.count]
    groups = {each.group for each in live}
    return sum(each.count for each in live) == particles and len(live) == max(islands, len(groups))


def island_shards(results: Sequence[IslandResult], by_species: Mapping[str, Shard]) -> dict[str, Shard]:
    """By name. A rank keeps its indices however they are grouped."""
    return _parts([(each.species, each.name, each.count) for each in results], by_species)


def group_shards(results: Sequence[IslandResult], by_species: Mapping[str, Shard]) -> dict[str, Shard]:
    return _parts([(each.species, each.group, each.count) for each in results], by_species)


def _parts(sizes: Sequence[tuple[str, str, int]], by_species: Mapping[str, Shard]) -> dict[str, Shard]:
    """Cut each species' shard into named parts. Sizes under one name add up."""
    parts = {}
    for species, whole in by_species.items():
        counts: dict[str, int] = {}
        for owner, name, count in sizes:
            if owner == species and count:
                counts[name] = counts.get(name, 0) + count
        start = 0
        for name, count in counts.items():
            parts[name] = whole.part(start, count)
            start += count
    return parts
