"""Particles, species and per-parameter configs. This subpackage needs PyTorch only."""

from lightning_particles.particles.config import ParamConfig
from lightning_particles.particles.copying import copy_module
from lightning_particles.particles.particle import Particle
from lightning_particles.particles.species import Species, share_table

__all__ = ["ParamConfig", "Particle", "Species", "copy_module", "share_table"]
