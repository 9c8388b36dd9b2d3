"""Hybrid gradient and swarm training for PyTorch Lightning. Importing it registers the strategy "particle_ddp"."""

from lightning_particles.callbacks import ScheduleReplay, SpeciesConfigLogger, SwarmMonitor
from lightning_particles.checkpoint.best import load_best
from lightning_particles.particles import ParamConfig, Particle
from lightning_particles.rules import PBT, PSO, Halving, PullToBest, PullToMean, Schedule, SwarmRule
from lightning_particles.search.distributions import Choice, IntUniform, LogUniform, Uniform
from lightning_particles.swarm.module import SwarmModule
from lightning_particles.swarm.strategy import ParticleDDPStrategy

__all__ = [
    "PBT",
    "PSO",
    "Choice",
    "Halving",
    "IntUniform",
    "LogUniform",
    "ParamConfig",
    "Particle",
    "ParticleDDPStrategy",
    "PullToBest",
    "PullToMean",
    "Schedule",
    "ScheduleReplay",
    "SpeciesConfigLogger",
    "SwarmModule",
    "SwarmMonitor",
    "SwarmRule",
    "Uniform",
    "load_best",
]
