"""Whether the swarm gives better models than the same budget without it. Run `python -m benchmarks.quality`."""
