"""Elastic averaging (Zhang et al., 2015). At full strength it is local SGD."""

from dataclasses import dataclass

from lightning_particles.population.candidate import Candidate
from lightning_particles.rules import plateau
from lightning_particles.rules.base import SwarmRule
from lightning_particles.rules.schedule import Coefficient, check_coefficient
from lightning_particles.rules.view import SwarmView


@dataclass(frozen=True)
class PullToMean(SwarmRule):
    """Each particle covers `strength` of its distance to the mean of the healthy particles, which is scored too."""

    strength: Coefficient = 0.5

    def __post_init__(self) -> None:
        check_coefficient("strength", self.strength, 1)

    def propose(self, swarm: SwarmView) -> list[Candidate]:
        return [swarm.mean()]

    def move(self, swarm: SwarmView) -> None:
        plateau.warn_if_stuck(swarm, type(self).__name__)
        strength = swarm.coefficient(self.strength)
        for block in swarm.blocks:
            block.position.mul_(1 - strength).add_(strength * block.of(swarm.proposals[0]))
