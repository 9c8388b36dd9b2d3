"""Population based training (Jaderberg et al., 2017), with the best particle as the only parent."""

from dataclasses import dataclass

import torch

from lightning_particles.rules import plateau
from lightning_particles.rules.base import SwarmRule
from lightning_particles.rules.schedule import Coefficient, check_coefficient
from lightning_particles.rules.view import SwarmView


@dataclass(frozen=True)
class PBT(SwarmRule):
    """The worst particles become copies of the best, optimizer state included, and then mutate.

    Args:
        fraction: The share that is replaced; at least one particle if it is above 0.
        mutation: The largest change to a searched value or a swarm-only parameter, as a share of its range. Without
            bounds, the range is the parameter's mean size.
    """

    fraction: Coefficient = 0.25
    mutation: Coefficient = 0.1

    def __post_init__(self) -> None:
        check_coefficient("fraction", self.fraction, 1)
        check_coefficient("mutation", self.mutation)

    def begin(self, swarm: SwarmView) -> None:
        plateau.note_start(swarm)

    def move(self, swarm: SwarmView) -> None:
        size = len(swarm.cost)
        fraction = swarm.coefficient(self.fraction)
        replaced = max(1, int(fraction * size)) if fraction > 0 else 0
        losers = ~swarm.fittest(max(1, size - replaced))
        swarm.replace(losers)
        for block in swarm.blocks:
            if not block.trained:
                low, high = block.config.bounds or (0.0, torch.inf)
                span = high - low
                if span == torch.inf:
                    span = float(block.of(swarm.leader).abs().mean()) or 1.0
                noise = 2 * swarm.uniform(block.name, block.position.shape[1:]) - 1
                noise[~losers[swarm.rows]] = 0
                block.position.add_(noise * (span * swarm.coefficient(self.mutation)))
        plateau.explore(swarm)
