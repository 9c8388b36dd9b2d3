"""The searched values that each particle's ancestry trained with."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_particles.population.keys import derive
from lightning_particles.search.distributions import Distribution

# Beyond this many entries every second one goes, so that a swarm step does not get slower as a fit goes on.
_LONGEST = 1024


class History:
    """A particle's row travels with the rest of its state, so a copy has the past of the one that it was made from.

    Attributes:
        steps: The optimizer steps from which on each entry held. They count on over a second fit.
        positions: `[local particles, steps, names]`.
        offset: The steps of earlier fits that the Trainer does not count.
    """

    def __init__(self, rows: int, names: int, steps: tuple[int, ...] = (), offset: int = 0) -> None:
        self.steps, self.offset = steps, offset
        self.positions = torch.zeros(rows, len(steps), names, dtype=torch.float32)

    def record(self, step: int, positions: Tensor) -> None:
        step += self.offset
        kept = len(self.steps) - (self.steps[-1:] == (step,))
        earlier = slice(0, kept, 2 if kept >= _LONGEST else 1)
        self.steps = (*self.steps[earlier], step)
        self.positions = torch.cat([self.positions[:, earlier], positions.to("cpu", torch.float32)[:, None]], 1)


def signature(search: Mapping[str, Distribution]) -> str:
    return f"{derive(repr(dict(search))):x}"


def schedule(
    trail: Mapping[str, Any], values: Mapping[str, Any], search: Mapping[str, Distribution]
) -> list[tuple[int, dict[str, Any]]]:
    """A candidate's trail as values. `values` are its last ones, which include those that never change."""
    pairs: list[tuple[int, dict[str, Any]]] = []
    if trail and trail["ranges"] != signature({name: search[name] for name in trail["names"] if name in search}):
        trail = {}
    for step, positions in zip(trail["steps"][:-1], trail["positions"].tolist(), strict=False) if trail else ():
        own = {name: search[name].at(position) for name, position in zip(trail["names"], positions, strict=True)}
        pairs.append((step, dict(values) | own))
    pairs.append((trail["steps"][-1] if trail else 0, dict(values)))
    return [pair for place, pair in enumerate(pairs) if pair[1] and (not place or pair[1] != pairs[place - 1][1])]
