"""What a scoring found. It is a value: nothing changes until the islands accept it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lightning_particles.population.candidate import Candidate


@dataclass(frozen=True)
class IslandScores:
    """One island's part. Tensors are over all its teams, each of which counts as a particle, and on the CPU.

    Attributes:
        fitness: NaN for a dead particle.
        cost: The fitness, signed so that lower is better, and infinite in place of NaN.
        values: Every particle's value of each searched name.
        positions: Those of the names that evolve, on the range from 0 to 1.
        histories: `[particles, steps, names]`, the positions with which their ancestries trained.
        trained: The parameters that the best particle trains.
        step: The optimizer step, counted on over earlier fits.
        logged: Every particle's value of each name that its validation logged.
        best_particle: None if all are dead.
        proposals: The points that the rule wanted scored beside the particles.
        average_cost: That of each moving average of the weights, if the rule keeps those.
        leader: The best of `best_particle`, the proposals and those averages.
        best: The best of the leader and the scheduled scorings before.
        peers: The `cost` and `positions` of each island of the species.
    """

    fitness: Tensor
    cost: Tensor
    values: dict[str, list[Any]]
    positions: dict[str, Tensor]
    histories: Tensor
    trained: set[str]
    step: int
    logged: dict[str, list[float]]
    best_particle: Candidate | None = None
    proposals: tuple[Candidate, ...] = ()
    average_cost: Tensor | None = None
    leader: Candidate | None = None
    best: Candidate | None = None
    peers: tuple[tuple[Tensor, dict[str, Tensor]], ...] = ()

    @property
    def leading(self) -> int:
        """The row of the best particle."""
        return int(self.cost.argmin())

    @property
    def ranking_cost(self) -> Tensor:
        """A moving average hides the noise of the latest steps, which would count against a high rate."""
        return self.cost if self.average_cost is None else self.average_cost

    def without_weights(self) -> "IslandScores":
        """A candidate that stands in two places stays one object."""
        lean = {each: each and replace(each, tensors={}) for each in (self.best_particle, self.leader, self.best)}
        first, leader, best = lean[self.best_particle], lean[self.leader], lean[self.best]
        return replace(self, best_particle=first, proposals=(), leader=leader, best=best)

    def of(self, rows: Sequence[int]) -> "IslandScores":
        """The scores of teams that have taken over from these."""
        taken = list(rows)
        return replace(
            self,
            fitness=self.fitness[taken],
            cost=self.cost[taken],
            values={name: [column[row] for row in rows] for name, column in self.values.items()},
            logged={name: [column[row] for row in rows] for name, column in self.logged.items()},
            positions={name: column[taken] for name, column in self.positions.items()},
            histories=self.histories[taken] if len(self.histories) else self.histories,
            average_cost=None,
        )


@dataclass(frozen=True)
class Scoring:
    """The scores of all islands, by name. `version` is that of the particles that were scored."""

    version: int
    islands: Mapping[str, IslandScores]
