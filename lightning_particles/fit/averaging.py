"""Sets an island's trained weights to their mean, between swarm steps and without waiting for the device."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lightning_particles.fit.island import Island
from lightning_particles.population.world import as_real, as_rows
from lightning_particles.rules.default_search import ways_from, within_reach
from lightning_particles.rules.pso import anchors

# Tensors up to this size are joined into one table, since a copy of them costs less than their own kernels would.
_SMALL = 1 << 14


@torch.no_grad()
def average(island: Island) -> None:
    """This is collective. A particle that stays out of the mean still gets it."""
    particles, world, shard = island.particles, island.world, island.shard
    if not (starts := anchors(island.memory)):  # the rule has yet to begin, or moves no trained weight
        return
    if not island.group.together:
        particles.storage.collect()
    stacks = {name: as_real(particles.storage.stacked[name][island.rows]) for name in starts}
    packs = _packs(starts)
    tables = [_joined([as_rows(stacks[name]) for name in pack]) for pack in packs]
    origins = [_joined([starts[name].reshape(-1) for name in pack]) for pack in packs]
    ways = torch.zeros(shard.total, dtype=torch.float32, device=world.device)
    ways[shard.span] = ways_from(origins, tables) + particles.nan_if_dead[island.rows]
    sound = within_reach(world.all_reduce(ways))
    means: dict[str, Tensor] = {}
    for pack, mean in zip(packs, world.mean(tables, sound[shard.span], shard.total), strict=True):
        means.update(zip(pack, mean.split([starts[name].numel() for name in pack]), strict=True))
    any_sound = sound.any()
    for rows, trained in _still_trained(island):
        for name in filter(trained.__contains__, stacks):
            own = stacks[name][rows]
            torch.where(any_sound, means[name].view(own.shape[1:]), own, out=own)
    particles.keep_in_bounds()


def _packs(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    packs: dict[torch.dtype | str, list[str]] = {}
    for name, tensor in tensors.items():
        packs.setdefault(tensor.dtype if tensor.numel() <= _SMALL else name, []).append(name)
    return list(packs.values())


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def _still_trained(island: Island) -> Iterator[tuple[slice, set[str]]]:
    """What the model has frozen since the last swarm step stays as it is."""
    particles, rows = island.particles, range(len(island.particles))[island.rows]
    together = island.group.together
    for place, row in enumerate(rows[: 1 if together else None]):
        trained = particles.optimizations[row].trained_names(particles.modules[row])
        yield slice(None) if together else slice(place, place + 1), trained
