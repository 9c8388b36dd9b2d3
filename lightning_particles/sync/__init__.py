"""Keeps each main model and its particles in step."""
