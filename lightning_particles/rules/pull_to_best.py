"""Leader SGD (Teng et al., 2019): every particle moves toward the one that leads."""

from dataclasses import dataclass

from lightning_particles.rules import plateau
from lightning_particles.rules.base import SwarmRule
from lightning_particles.rules.schedule import Coefficient, check_coefficient
from lightning_particles.rules.view import SwarmView


@dataclass(frozen=True)
class PullToBest(SwarmRule):
    """Each particle covers `strength` of its distance to the best particle."""

    strength: Coefficient = 0.5

    def __post_init__(self) -> None:
        check_coefficient("strength", self.strength, 1)

    def move(self, swarm: SwarmView) -> None:
        plateau.warn_if_stuck(swarm, type(self).__name__)
        strength = swarm.coefficient(self.strength)
        for block in swarm.blocks:
            block.position.mul_(1 - strength).add_(strength * block.of(swarm.best_particle))
