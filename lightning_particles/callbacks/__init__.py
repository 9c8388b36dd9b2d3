"""Callbacks that show what a swarm does. They only observe."""

from lightning_particles.callbacks.monitor import SwarmMonitor
from lightning_particles.callbacks.species_config import SpeciesConfigLogger
from lightning_particles.swarm.replay import ScheduleReplay

__all__ = ["ScheduleReplay", "SpeciesConfigLogger", "SwarmMonitor"]
