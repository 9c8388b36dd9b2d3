"""Where PSO draws the searched values. A score after a few steps flatters timid settings, so it follows bold ones."""

import torch
from torch import Tensor

from lightning_particles.rules.view import SwarmView, lowest

# Where in the fitter half a setting of the optimizer aims. A decay that is too high takes many moves to show, so
# following the very highest would overshoot.
_QUANTILES = {"lr": 1.0, "weight_decay": 0.75}
# Other values aim this many times as far from the mean as the fitter half's mean lies. Aiming at a particle, the swarm
# would close in before it had left the middle of the range.
_REACH = 8.0


def boldest(swarm: SwarmView) -> Tensor:
    """The values of the particle with the highest rate that keeps up on any island or, with no rate, of the best."""
    if "lr" in swarm.settings:
        row = _all_values(swarm, swarm.settings["lr"]).masked_fill(~_keeping_up(swarm), -1).argmax()
    else:
        row = _all_costs(swarm).argmin()
    return torch.stack([_all_values(swarm, name)[row] for name in swarm.searched])


def target(swarm: SwarmView) -> Tensor:
    """A value for each name on its own, from all the particles that keep up on any island."""
    fit = _keeping_up(swarm)
    settings = {name: key.partition("#")[0] for key, name in swarm.settings.items()}

    def aim(name: str) -> Tensor:
        if name in settings:
            return _all_values(swarm, name)[fit].quantile(_QUANTILES.get(settings[name], 0.5))
        return beyond_the_mean(swarm, name, _REACH)

    return torch.stack([aim(name) for name in swarm.searched])


def beyond_the_mean(swarm: SwarmView, name: str, reach: float) -> Tensor:
    """The value `reach` times as far from the mean as that of the particles that keep up."""
    values = _all_values(swarm, name)
    healthy = _all_costs(swarm).isfinite()
    return values[healthy].mean().lerp(values[_keeping_up(swarm)].mean(), reach).clamp(0, 1)


def _all_costs(swarm: SwarmView) -> Tensor:
    return torch.cat([cost for cost, _ in swarm.peers])


def _all_values(swarm: SwarmView, name: str) -> Tensor:
    return torch.cat([searched[name] for _, searched in swarm.peers])


def _keeping_up(swarm: SwarmView) -> Tensor:
    """Each island's fitter half, since islands differ in more than their values. A lone particle ranks among all."""
    costs = [cost for cost, _ in swarm.peers]
    everyone = torch.cat(costs)
    overall = lowest(everyone, max(1, len(everyone) // 2)).split([len(cost) for cost in costs])
    return torch.cat(
        [lowest(own, len(own) // 2) if len(own) > 1 else among for own, among in zip(costs, overall, strict=True)]
    )
