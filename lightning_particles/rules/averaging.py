"""Sets an island's trained weights to their mean, between swarm steps and without waiting for the device."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_particles.population.world import as_real, as_rows
from lightning_particles.rules.pso import anchors
from lightning_particles.rules.view import IslandBetweenSteps

# Tensors up to this size are joined into one table, since a copy of them costs less than their own kernels would.
_SMALL = 1 << 14
# A particle that has gone this many times as far as the median one may be blowing up, and would take the others along.
_TOO_FAR = 4.0


@torch.no_grad()
def average(island: IslandBetweenSteps) -> None:
    """This is collective. A particle that stays out of the mean still gets it."""
    world, shard, starts = island.world, island.shard, anchors(island.memory)
    if not starts:  # the rule has yet to begin, or moves no trained weight
        return
    stacks = {name: as_real(stack) for name, stack in island.current_stacks().items() if name in starts}
    packs = _packs(starts)
    tables = [_joined([as_rows(stacks[name]) for name in pack]) for pack in packs]
    origins = [_joined([starts[name].reshape(-1) for name in pack]) for pack in packs]
    distances = torch.zeros(shard.total, dtype=torch.float32, device=world.device)
    own = distances_from(origins, tables) + island.nan_if_dead()
    distances[shard.span][shard.replicas :] = own[shard.replicas :]
    sound = within_reach(world.all_reduce(distances))
    any_sound, trained_by_rows = sound.any(), list(island.trained_by_rows())
    means = world.means(tables, shard.owned(sound[shard.span]), shard.total, island.is_exact)
    for pack, joined in zip(packs, means, strict=True):
        for name, mean in zip(pack, joined.split([starts[name].numel() for name in pack]), strict=True):
            for own in (stacks[name][rows] for rows, trained in trained_by_rows if name in trained):
                if not own.is_cpu:
                    torch.where(any_sound, mean.view(own.shape[1:]), own, out=own)
                elif any_sound:
                    own.copy_(mean.view(own.shape[1:]))
    island.keep_in_bounds()


def distances_from(starts: Sequence[Tensor], stacks: Sequence[Tensor]) -> Tensor:
    """Each row's largest change of a weight. Unlike a sum, it has the same bits on any shard."""
    pairs = zip(starts, stacks, strict=True)
    changes = ((as_rows(stack) - start.reshape(-1).to(stack.device)).abs_() for start, stack in pairs)
    return torch.stack([each.amax(1).float() for each in changes]).amax(0)


def within_reach(distances: Tensor) -> Tensor:
    distances = distances.nan_to_num(torch.inf, torch.inf)
    return distances.isfinite() & (distances <= _TOO_FAR * distances.sort().values[len(distances) // 2])


def _packs(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    packs: dict[torch.dtype | str, list[str]] = {}
    for name, tensor in tensors.items():
        packs.setdefault(tensor.dtype if tensor.numel() <= _SMALL else name, []).append(name)
    return list(packs.values())


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]
