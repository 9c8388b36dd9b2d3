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
        self.steps = steps
        self.offset = offset
        self.positions = torch.zeros(rows, len(steps), names, dtype=torch.float32)

    def record(self, step: int, positions: Tensor) -> None:
        step += self.offset
        kept = len(self.steps)
        if kept and self.steps[-1] == step:  # the new entry replaces the last
            kept -= 1
        earlier = slice(0, kept, 2 if kept >= _LONGEST else 1)
        self.steps = (*self.steps[earlier], step)
        self.positions = torch.cat([self.positions[:, earlier], positions.to("cpu", torch.float32)[:, None]], 1)


def signature(search: Mapping[str, Distribution]) -> str:
    return f"{derive(repr(dict(search))):x}"


def schedule(
    history: Mapping[str, Any], values: Mapping[str, Any], search: Mapping[str, Distribution]
) -> list[tuple[int, dict[str, Any]]]:
    """A candidate's history as values. `values` are its last ones, which include those that never change."""
    pairs: list[tuple[int, dict[str, Any]]] = []
    last_step = 0
    # Positions from other ranges would stand for other values.
    if history and history["ranges"] == signature({name: search[name] for name in history["names"] if name in search}):
        *earlier_steps, last_step = history["steps"]
        for step, positions in zip(earlier_steps, history["positions"].tolist(), strict=False):
            then = {name: search[name].at(position) for name, position in zip(history["names"], positions, strict=True)}
            pairs.append((step, dict(values) | then))
    pairs.append((last_step, dict(values)))
    changes: list[tuple[int, dict[str, Any]]] = []
    for step, then in pairs:
        if then and (not changes or then != changes[-1][1]):
            changes.append((step, then))
    return changes
