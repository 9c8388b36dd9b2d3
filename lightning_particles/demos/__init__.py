"""Ordinary Lightning code for the sample configs. None of it knows that it runs in a swarm."""

from lightning_particles.demos.classifier import Classifier
from lightning_particles.demos.digits import DigitsDataModule
from lightning_particles.demos.rastrigin import Rastrigin

__all__ = ["Classifier", "DigitsDataModule", "Rastrigin"]
