"""How a swarm step moves the particles. This subpackage needs PyTorch only."""

from lightning_particles.population.candidate import Candidate
from lightning_particles.rules.base import SwarmRule
from lightning_particles.rules.halving import Halving
from lightning_particles.rules.pbt import PBT
from lightning_particles.rules.pso import PSO
from lightning_particles.rules.pull_to_best import PullToBest
from lightning_particles.rules.pull_to_mean import PullToMean
from lightning_particles.rules.schedule import Schedule
from lightning_particles.rules.view import Block, SwarmView

__all__ = [
    "PBT",
    "PSO",
    "Block",
    "Candidate",
    "Halving",
    "PullToBest",
    "PullToMean",
    "Schedule",
    "SwarmRule",
    "SwarmView",
]
