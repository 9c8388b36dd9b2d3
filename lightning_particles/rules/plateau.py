"""Where the scores tie, no pull has a direction, and particles without gradients would close in on an arbitrary one."""

import warnings

import torch
from torch import Tensor

from lightning_particles.rules.view import Block, SwarmView

# Jumps in a box are between all of it and this many halvings of that.
_HALVINGS = 7
# Without a box, the longest jump doubles every few moves, up to this many times.
_MOVES_TO_DOUBLE, _DOUBLINGS = 3, 12


def note_start(swarm: SwarmView) -> None:
    """Entries that the start left equal while it spread the others, such as a padding row, are not explored."""
    if swarm.step == 0 and (blocks := _swarm_only(swarm)):
        mean = swarm.mean()
        for block in blocks:
            still = block.of(mean) == block.of(swarm.best_particle)
            if still.any() and not still.all():
                swarm.memory[f"still/{block.name}"] = still


def explore(swarm: SwarmView) -> list[tuple[Block, Tensor]]:
    """On a plateau, send those that tie with the best particle to random points near it and far from it.

    Returns the blocks that were changed, each with a mask of the local particles that jumped.
    """
    blocks = _swarm_only(swarm)
    tied = _on_plateau(swarm)
    if not blocks or tied is None:
        return []
    moves = _count_move(swarm)
    tied[swarm.cost.argmin()] = False
    draws = swarm.uniform("jump")
    explorers = tied[swarm.rows].to(draws.device)
    for block in blocks:
        centre = block.of(swarm.best_particle).to(torch.promote_types(block.position.dtype, torch.float32))
        low, high = block.config.bounds or (-torch.inf, torch.inf)
        if high - low < torch.inf:
            size = high - low
            powers = -(_HALVINGS * (2 * draws - 1)).clamp(min=0).ceil()
        else:
            longest = min(1 + moves // _MOVES_TO_DOUBLE, _DOUBLINGS)
            size = float(centre.abs().mean()) or 1.0
            powers = (draws * (longest + 4)).floor() - 3
        radius = (size * torch.exp2(powers)).view(-1, *[1] * centre.dim())
        left, right = (centre - radius).clamp(min=low), (centre + radius).clamp(max=high)
        points = left + (right - left) * swarm.uniform(f"jump/{block.name}", centre.shape)
        still = swarm.memory.get(f"still/{block.name}")
        if still is not None:
            points = points.where(~still.to(points.device), centre)
        block.position[explorers] = points[explorers].to(block.position.dtype)
    return [(block, explorers) for block in blocks]


def warn_if_stuck(swarm: SwarmView, rule: str) -> None:
    """For a rule that only pulls. Later in a fit, equal scores are how it ends."""
    untrained = bool(_swarm_only(swarm)) and not any(block.trained for block in swarm.blocks)
    first = swarm.step == 0 and swarm.rows.start == 0 < swarm.rows.stop
    if untrained and first and len(swarm.cost) > 1 and (swarm.cost == swarm.cost[0]).all():
        warnings.warn(
            f"All particles start with the same fitness, and {rule} cannot leave such a plateau; use rule=PSO(), which "
            "explores it, or spread the start with init='uniform' and bounds.",
            stacklevel=1,
        )


def _swarm_only(swarm: SwarmView) -> list[Block]:
    return [block for block in swarm.blocks if not (block.trained or block.searched)]


def _on_plateau(swarm: SwarmView) -> Tensor | None:
    """The particles that tie for the lead, if they are so many that the scores give no direction."""
    tied = swarm.cost == swarm.cost.min()
    count = int(tied.sum())
    healthy = int(swarm.cost.isfinite().sum())
    if any(block.trained for block in swarm.blocks):
        flat = count == healthy
    else:  # a better point from earlier is a direction too
        flat = 2 * count > healthy and swarm.best_particle.cost <= swarm.best.cost
    return tied if flat and count > 1 else None


def _count_move(swarm: SwarmView) -> int:
    """How many moves have explored at this cost before."""
    cost = swarm.best_particle.cost
    earlier = swarm.memory.get("plateau")
    moves = int(earlier[1]) + 1 if earlier is not None and float(earlier[0]) == cost else 0
    swarm.memory["plateau"] = torch.tensor([cost, moves], dtype=torch.float64)
    return moves
