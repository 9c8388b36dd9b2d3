"""The speed, memory and traffic of a swarm, beside its peers: `python -m benchmarks.speed`."""
