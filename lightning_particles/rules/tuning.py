"""Where PSO draws the searched values. A score after a few steps flatters timid settings, so it follows bold ones."""

import torch
from torch import Tensor

from lightning_particles.rules.view import SwarmView, lowest

# A decay that is too high takes many moves to show, so following the very highest would overshoot.
_DECAY_QUANTILE = 0.75


def target(swarm: SwarmView) -> Tensor:
    """The highest rate that keeps up on any island, with that particle's other values and a high decay that does."""
    peers = swarm.peers or [(swarm.cost, swarm.searched)]
    costs = [cost for cost, _ in peers]
    fit = _keeping_up(costs)
    values = {name: torch.cat([searched[name] for _, searched in peers])[fit] for name in swarm.searched}
    # A view that was given no settings has them under the optimizer's own names.
    rate, decay = (swarm.settings.get(key, key) for key in ("lr", "weight_decay"))
    row = values[rate].argmax() if rate in values else torch.cat(costs)[fit].argmin()
    return torch.stack(
        [each.quantile(_DECAY_QUANTILE) if name == decay else each[row] for name, each in values.items()]
    )


def _keeping_up(costs: list[Tensor]) -> Tensor:
    """Each island's fitter half, since islands differ in more than their values. A lone particle ranks among all."""
    everyone = torch.cat(costs)
    overall = lowest(everyone, max(1, len(everyone) // 2)).split([len(cost) for cost in costs])
    return torch.cat(
        [lowest(own, len(own) // 2) if len(own) > 1 else among for own, among in zip(costs, overall, strict=True)]
    )
