"""Callbacks that show what a swarm does. They only observe."""

from lightning_particles.callbacks.monitor import SwarmMonitor
from lightning_particles.callbacks.replay import ScheduleReplay
from lightning_particles.callbacks.species_config import SpeciesConfigLogger

__all__ = ["ScheduleReplay", "SpeciesConfigLogger", "SwarmMonitor"]
