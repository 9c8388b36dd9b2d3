"""A resumed search whose ranges have new architectures. Those get particles from the ones that it has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from lightning_particles.fit import layout, saved
from lightning_particles.fit.result import Bests, IslandResult
from lightning_particles.fit.saved import Saved
from lightning_particles.fit.settings import Settings
from lightning_particles.search.distributions import Choice, Distribution, distinct


def new_values(old: Any, new: Distribution) -> list[Any]:
    """The choices that were added or, for a range, the middle of each part that was."""
    if not isinstance(old, Distribution):
        return []
    if isinstance(new, Choice):
        return [each for each in distinct(new.plain) if not old.holds(each)]
    values = distinct([new.at(place / 256) for place in range(257)])
    ends = old.plain if isinstance(old, Choice) else (old.at(0), old.at(1))
    parts = [each for each in values if each < min(ends)], [each for each in values if each > max(ends)]
    return [part[len(part) // 2] for part in parts if part]


def extended(
    population: Saved, results: Sequence[IslandResult], groups: Sequence[str], first: int, settings: Settings
) -> tuple[Saved, list[IslandResult]]:
    """The population and one species' islands, once those of the `groups` that it lacks have their share.

    The fitter particles stay. Those of the new groups are missing from the population, and start anew.

    Args:
        first: The index of the species' first particle.
    """
    species, live = results[0].species, [each for each in results if each.count]
    starts = {each: first + sum(other.count for other in live[:place]) for place, each in enumerate(live)}
    waiting = sorted(live, key=lambda each: getattr(each.winner, "cost", torch.inf))
    number, index = 1 + max(each.number for each in results), first
    others = population["particles"].items()
    particles = {key: each for key, each in others if not 0 <= key - first < settings.population[species]}
    entries, islands = dict(population["species"]), []
    places = layout.arrange(species, groups, settings.particles[species], settings.islands, unit=settings.team_size)
    for place in layout.in_folds(places, settings.folds):
        parent = next((each for each in waiting if (each.group, each.fold) == (place.group, place.fold)), None)
        if parent is None:
            teams = place.count // settings.team_size if settings.team_size else None
            island = replace(place, name=layout.island_name(species, number), number=number, bests=Bests(), teams=teams)
            number += 1
        else:
            waiting.remove(parent)
            island, rows = _shrunk(parent, place.count, settings.sign)
            for offset, row in enumerate(rows):
                whole = saved.whole(population, starts[parent] + row)
                particles[index + offset] = {key: each for key, each in whole.items() if key != "team"}
            entries[place.group] = _renamed(entries[place.group], parent.name, island.name)
        islands.append(island)
        index += place.count
    gone = [each.pruned() for each in results if not each.count or each in waiting]
    return population | {"particles": particles, "species": entries}, islands + gone


def _shrunk(island: IslandResult, count: int, sign: float) -> tuple[IslandResult, list[int]]:
    """The island with that many particles, and the one of its own that each of those is a copy of."""
    sizes = island.team_sizes
    leads = [sum(sizes[:place]) for place in range(len(sizes))]
    is_pooled = len(sizes) < island.count
    kept = min(len(sizes), count)
    if island.ranking is not None and len(island.ranking) == island.count:
        costs = (sign * island.ranking[leads]).nan_to_num(torch.inf)
        leads = sorted(leads[place] for place in costs.argsort(stable=True)[:kept].tolist())
    name = layout.island_name(island.species, island.number)
    new = replace(island, name=name, count=count, teams=kept if is_pooled or kept < count else None)
    rows = [lead for lead, size in zip(leads, new.team_sizes, strict=False) for _ in range(size)]
    new.parents = [island.parents[row] for row in rows] if island.parents else island.parents
    return new, rows


def _renamed(entry: Mapping[str, Any], old: str, new: str) -> Saved:
    islands = entry.get("islands")
    return (
        dict(entry) if not islands or old not in islands else dict(entry) | {"islands": islands | {new: islands[old]}}
    )
