"""Trace a step once, know what it depends on, and compile it."""
