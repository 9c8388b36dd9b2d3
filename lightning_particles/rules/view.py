"""What a rule sees of one island at a swarm step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_particles.particles import ParamConfig
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.keys import derive, uniform_rows
from lightning_particles.population.shard import Shard
from lightning_particles.population.teams import Teams
from lightning_particles.population.world import World, as_real
from lightning_particles.rules.schedule import Schedule

# The name of the block, and of the stacked tensor, that holds the searched values.
SEARCH = "(search)"
# Begins the names, in a rule's state, of the moving averages of weights.
AVERAGE = "moving average/"
# The name there of the searched values as they were before a rule's schedule scaled them.
UNSCALED = "unscaled"


@dataclass(frozen=True)
class Block:
    """One operational parameter, or the searched hyperparameters, of this rank's particles.

    Attributes:
        position: A `[local particles, ...]` view of the storage. Complex numbers appear as pairs.
        trained: Whether gradient steps move it as well.
    """

    name: str
    config: ParamConfig
    position: Tensor
    trained: bool

    @property
    def searched(self) -> bool:
        """Whether this holds the searched hyperparameters, each mapped onto the range from 0 to 1."""
        return self.name == SEARCH

    def of(self, candidate: Candidate) -> Tensor:
        """A candidate's value for this block, on the block's device. It may be a view."""
        return as_real(candidate.tensors[self.name]).to(self.position.device)


@dataclass(frozen=True)
class Pace:
    """The times of a fit, in optimizer steps. A checkpoint holds them, so that a longer resumed fit keeps them.

    Attributes:
        interval: Between swarm steps.
        warm_up: Of a searched rate under `Halving`.
        horizon: Of that rule's moving average.
        epoch: Until one particle has seen the data, if that is known.
    """

    interval: int
    warm_up: int = 1
    horizon: float = 1.0
    epoch: float | None = None


@dataclass(frozen=True)
class Clock:
    """A batch has taken the optimizer from `earlier_step` to `step`."""

    earlier_step: int
    step: int
    pace: Pace

    def passed(self, period: int) -> bool:
        """Whether it reached or crossed a multiple of the period."""
        return self.step // period > self.earlier_step // period


class IslandBetweenSteps(Protocol):
    """What the package's own rules get between swarm steps, when nothing is scored. `fit/island.py` describes it."""

    shard: Teams
    world: World
    space: Any
    moves: int
    trained: set[str]
    rate_factor: float | None
    memory: dict[str, Tensor]
    rule_state: dict[str, Tensor]

    @property
    def admits_proposals(self) -> bool: ...
    @property
    def is_exact(self) -> bool: ...
    def averaged_names(self, trained: set[str]) -> list[str]: ...
    def optimizer_settings(self) -> dict[str, Any]: ...
    def current_stacks(self) -> dict[str, Tensor]: ...
    def nan_if_dead(self) -> Tensor: ...
    def trained_by_rows(self) -> Iterator[tuple[slice, set[str]]]: ...
    def keep_in_bounds(self) -> None: ...


@dataclass
class SwarmView:
    """One island at one swarm step. Tensors over all particles are on the CPU, and equal on every rank.

    A team counts as one particle here.

    Attributes:
        step: How many moves came before this one.
        cost: Every particle's fitness, signed so that lower is better. NaN has become infinity.
        blocks: What the rule may move.
        best_particle: The particle with the lowest cost now.
        proposals: What `propose` returned, with costs. Empty while `propose` runs.
        leader: The best of `best_particle` and the proposals.
        best: The best candidate of the fit so far.
        searched: For each searched name, every particle's value on the range from 0 to 1.
        memory: Tensors that the rule keeps for the island. Every rank must store the same.
        peers: The `cost` and `searched` of each island of the species, this one included.
        settings: The searched name that sets each setting of the optimizer, such as `{"lr": "learning_rate"}`.
    """

    step: int
    cost: Tensor
    blocks: list[Block]
    best_particle: Candidate
    leader: Candidate
    best: Candidate
    searched: dict[str, Tensor]
    memory: dict[str, Tensor]
    _shard: Shard
    _key: int
    _state: dict[str, Tensor]
    _mean: Callable[[Tensor], Candidate]
    _replace: Callable[[Tensor], None]
    _gather: Callable[[Tensor], Tensor]
    proposals: list[Candidate] = field(default_factory=list)
    peers: list[tuple[Tensor, dict[str, Tensor]]] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    _on_host: bool = False

    @property
    def rows(self) -> slice:
        """Where this rank's particles are in `cost`."""
        return self._shard.span

    def coefficient(self, value: float | Schedule) -> float:
        return value.at(self.step) if isinstance(value, Schedule) else value

    def state(self, name: str, like: Tensor, fill: float | None = None) -> Tensor:
        """A `[local particles, ...]` tensor that the rule keeps between steps and edits in place.

        It has the shape and device of `like`, and begins as a copy of it unless `fill` is given.
        """
        if name not in self._state:
            self._state[name] = (
                like.new_empty(like.shape).copy_(like) if fill is None else like.new_full(like.shape, fill)
            )
        self._state[name] = self._state[name].to(like.device)  # a checkpoint restores it on the CPU
        return self._state[name]

    def _put_away(self, *names: str) -> None:
        """Move this state to the host until its next use, if the device is short of memory."""
        if self._on_host:
            self._state.update({name: self._state[name].cpu() for name in names if name in self._state})

    def uniform(self, purpose: str, shape: Sequence[int] = (), rows: slice = slice(None)) -> Tensor:
        """`[local particles, *shape]` numbers in [0, 1). They depend on the seed, step, purpose and particle alone."""
        device = self.blocks[0].position.device if self.blocks else torch.device("cpu")
        key = derive(self._key, purpose, self.step)
        return uniform_rows(key, self._shard.rows[rows], self._shard.total, shape, device)

    def fittest(self, count: int) -> Tensor:
        """A mask of that many of the best particles. Ties go to the lowest index."""
        return lowest(self.cost, count)

    def mean(self, mask: Tensor | None = None) -> Candidate:
        """The mean of the healthy particles in the mask, over all ranks. Integer tensors are the best particle's."""
        healthy = self.cost.isfinite()
        return self._mean(healthy if mask is None else mask & healthy)

    def moved(self, candidate: Candidate, values: dict[str, Tensor], label: str) -> Candidate:
        """A new candidate that has these values for the named blocks."""
        tensors = {name: in_form_of(candidate, name, value) for name, value in values.items()}
        return replace(candidate, tensors=candidate.tensors | tensors, label=label)

    def replace(self, mask: Tensor) -> None:
        """Make the particles in the mask copies of the leader, with the best particle's optimizer and rule state."""
        self._replace(mask)


def in_form_of(candidate: Candidate, name: str, value: Tensor) -> Tensor:
    """A block has pairs where a candidate has complex numbers."""
    return torch.view_as_complex(value) if candidate.tensors[name].is_complex() else value


def lowest(cost: Tensor, count: int) -> Tensor:
    """A mask of that many of the lowest costs, without those that are not finite."""
    mask = torch.zeros(len(cost), dtype=torch.bool)
    mask[cost.argsort(stable=True)[:count]] = True
    return mask & cost.isfinite()
