"""Turns what each fold scored into the mean over the folds.

The islands of a group are its folds, and the same row of each is one setting. They all see the same numbers, and draw
the same random ones, so their rules make the same choices. Without folds, these functions change nothing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from lightning_particles.fit.candidates import SPREAD
from lightning_particles.fit.island import Island
from lightning_particles.population.candidate import Candidate


def mean_tables(tables: Mapping[Island, Tensor]) -> dict[Island, Tensor]:
    """For the scorer's rows of all teams. A last column is added, with the standard deviation of the first."""
    found = dict(tables)
    for folds in by_group(tables):
        stack = torch.stack([tables[island] for island in folds])
        mean = stack.mean(0)
        spread = (stack - mean)[:, :, :1].square().mean(0).sqrt()
        found |= dict.fromkeys(folds, torch.cat([mean, spread], 1))
    return found


def mean_candidates(scored: Mapping[Island, list[Candidate]]) -> dict[Island, list[Candidate]]:
    """The same place in each fold's list is one setting. An island within another rank has none. This is collective."""
    found = dict(scored)
    for folds in by_group(scored):
        rows = {each.name: [[one.cost, *one.logged.values()] for one in scored[each]] for each in folds if each.is_here}
        if any(island.owner_rank is not None for island in folds):
            rows = {name: own for told in folds[0].group.world.gather_objects(rows) for name, own in told.items()}
        found |= {island: [] for island in folds}
        counts = {len(own) for own in rows.values()}
        if len(counts) > 1 or 0 in counts:  # a rule of the user's may propose in some folds only
            continue
        means = mean_tables({each: torch.tensor(rows[each.name], dtype=torch.float64) for each in folds})
        for island in folds:
            for candidate, (cost, *logged) in zip(scored[island], means[island].tolist(), strict=False):
                names = *candidate.logged, SPREAD
                found[island].append(replace(candidate, cost=cost, logged=dict(zip(names, logged, strict=True))))
    return found


def by_group(islands: Iterable[Island]) -> list[list[Island]]:
    """The folds of each group."""
    groups: dict[str, list[Island]] = {}
    for island in islands:
        if island.result.fold is not None:
            groups.setdefault(island.result.group, []).append(island)
    return list(groups.values())
