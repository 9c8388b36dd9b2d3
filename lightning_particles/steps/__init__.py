"""Gradient steps for a group of particles, on whichever path is right."""
