"""Particle swarm optimization (Kennedy and Eberhart, 1995), with changes that suit weights under gradient descent."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_particles.population.candidate import Candidate, is_worth_deferring
from lightning_particles.population.world import as_real, as_rows
from lightning_particles.rules import plateau, targets
from lightning_particles.rules.base import SwarmRule
from lightning_particles.rules.schedule import Coefficient, Coefficients, check_coefficient
from lightning_particles.rules.view import Block, SwarmView, in_form_of
from lightning_particles.runtime.code import FRAMEWORKS
from lightning_particles.runtime.trees import as_python

# How far ahead of the mean the proposals lie, in units of its momentum.
_REACHES = (0.0, 0.5, 1.0)
_MOMENTUM = 0.5
# The numbers moved at a time: on a CPU, few enough to stay in the cache.
_TILE_ON_CPU, _TILE_ELSEWHERE = 1 << 17, 1 << 24
# From this width on, a CPU tile is one row.
_WIDE = 1 << 14


@dataclass(frozen=True)
class PSO(SwarmRule):
    """Each particle has a velocity, and is drawn to its own best position and to the global best:

        velocity = inertia * velocity + cognitive * r1 * (own best - x) + social * r2 * (global best - x)

    Textbook PSO harms a network, so for trained weights three things differ. The global best is the population's mean,
    pushed ahead along its own momentum as far as it stays at least as fit as the median particle. The whole swarm
    follows that push. Personal bests travel with the mean, so that they do not drag particles back behind the
    gradient's progress.

    With all its defaults, it adapts to a search, and there averages the weights between swarm steps too.

    Args:
        inertia: The share of the velocity that remains.
        cognitive: The pull to the particle's own best.
        social: The pull to the global best.
        momentum: The share of the mean's earlier movement that remains. None is 0.5.
        explore: Inertia, cognitive and social for parameters that only the swarm moves.
        textbook: Use the plain algorithm, with the first three coefficients, for everything. See `classic`.
    """

    inertia: Coefficient = 0.3
    cognitive: Coefficient = 0.3
    social: Coefficient = 0.3
    momentum: Coefficient | None = None
    explore: Coefficients = (0.6, 1.49, 1.49)
    textbook: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.explore, Sequence) or len(self.explore) != 3:
            raise TypeError(f"explore must be (inertia, cognitive, social), got {self.explore!r}.")
        object.__setattr__(self, "explore", tuple(as_python(self.explore)))
        for name, high in (("inertia", 1), ("cognitive", torch.inf), ("social", torch.inf)):
            check_coefficient(name, getattr(self, name), high)
        if self.momentum is not None:
            check_coefficient("momentum", self.momentum, 1)
        for value in self.explore:
            check_coefficient("explore", value)

    @classmethod
    def classic(cls, inertia: Coefficient = 0.729, cognitive: Coefficient = 1.49, social: Coefficient = 1.49) -> PSO:
        """Textbook global-best PSO, with a draw for each coordinate. It is for rugged losses, not for networks."""
        return cls(inertia, cognitive, social, textbook=True)

    def begin(self, swarm: SwarmView) -> None:
        if swarm.proposals and self._is_stock():  # the first is the mean
            set_anchors(swarm, self._weights(swarm), swarm.proposals[0])
        else:
            self._anchor(swarm)
        plateau.note_start(swarm)

    def propose(self, swarm: SwarmView) -> list[Candidate]:
        blocks = self._weights(swarm)
        if not blocks or len(swarm.cost) == 1:
            return []
        centre, memory, kept = swarm.mean(self._in_mean(swarm)), swarm.memory, self._kept(swarm)
        if not memory.keys() & {f"{kind}/{each.name}" for kind in ("anchor", "momentum") for each in blocks}:
            return [centre]  # it has not travelled, so the points ahead are the same
        large = [block for block in blocks if is_worth_deferring(block.position)]
        small = [block for block in blocks if not is_worth_deferring(block.position)]
        momenta = [_travel(memory, kept, block, centre)[1] for block in small]

        def pushed(block: Block, reach: float) -> Tensor:
            return in_form_of(
                centre, block.name, _travel(memory, kept, block, centre)[1].mul_(reach).add_(block.of(centre))
            )

        def ahead(reach: float) -> Candidate:
            values = {each.name: each.of(centre) + reach * way for each, way in zip(small, momenta, strict=True)}
            makers = {each.name: partial(pushed, each, reach) for each in large}
            return swarm.moved(centre, values, "mean ahead").deferring(makers)

        return [centre, *map(ahead, _REACHES[1:])]

    def move(self, swarm: SwarmView) -> None:
        self._fly_all(swarm)
        if swarm.proposals:
            if self._is_stock():  # a subclass may still want them
                swarm.proposals.clear()
            self._anchor(swarm)
        for block, explorers in plateau.explore(swarm):
            swarm.state(f"velocity/{block.name}", block.position, 0)[explorers] = 0

    def _is_stock(self) -> bool:
        return type(self).__module__.startswith(FRAMEWORKS)

    def _fly_all(self, swarm: SwarmView) -> None:
        cost = swarm.cost[swarm.rows]
        own_cost = swarm.state("best cost", cost, torch.inf)
        improved = cost < own_cost
        torch.minimum(own_cost, cost, out=own_cost)
        mild = (self.inertia, self.cognitive, self.social)
        leader, reach = _boldest(swarm)
        for block in swarm.blocks:
            if self.textbook:
                fly(swarm, block, improved, mild, block.of(swarm.best))
            elif block.searched:
                self._move_searched(swarm, block, improved)
            elif not block.trained:
                # While weights train, what was best for older weights is stale.
                guide = swarm.best_particle if self._weights(swarm) else swarm.best
                fly(swarm, block, improved, self.explore, block.of(guide))
            elif swarm.proposals:
                centre = swarm.proposals[0]
                travel, momentum = _travel(swarm.memory, self._kept(swarm), block, centre)
                self._move_trained(swarm, block, improved, block.of(leader), (travel, reach * momentum))
                if self.momentum != 0:
                    swarm.memory[f"momentum/{block.name}"] = momentum.to(centre.tensors[block.name].device)

    def _anchor(self, swarm: SwarmView) -> None:
        """Note where the mean is. Guessing it would save a collective, but let the pulls leak into the momentum."""
        blocks = self._weights(swarm)
        if blocks and len(swarm.cost) > 1:
            mask = self._in_mean(swarm)
            for block in blocks:
                swarm.memory.pop(f"anchor/{block.name}", None)
            set_anchors(swarm, blocks, swarm.mean(mask))

    def _weights(self, swarm: SwarmView) -> list[Block]:
        return [] if self.textbook else [block for block in swarm.blocks if block.trained]

    def _kept(self, swarm: SwarmView) -> float:
        return _MOMENTUM if self.momentum is None else swarm.coefficient(self.momentum)

    def _in_mean(self, swarm: SwarmView) -> Tensor | None:
        """A mask, or None for all. In a search, hopeless values would spoil the mean, so it takes the fitter half."""
        return swarm.fittest(max(1, len(swarm.cost) // 2)) if swarm.searched else None

    def _move_trained(
        self, swarm: SwarmView, block: Block, improved: Tensor, target: Tensor, drift: tuple[Tensor, Tensor]
    ) -> None:
        travel, push = drift
        fly(swarm, block, improved, (self.inertia, self.cognitive, self.social), target, (travel + push, push))

    def _move_searched(self, swarm: SwarmView, block: Block, improved: Tensor) -> None:
        mild = (self.inertia, self.cognitive, self.social)
        fly(swarm, block, improved, mild, self._search_target(swarm).to(block.position))

    def _search_target(self, swarm: SwarmView) -> Tensor:
        return targets.boldest(swarm)


class auto(PSO):
    """A config parser that gets a rule's arguments without a class takes the default, "auto", for its name.

    So this is what `--model.rule.social 0.5` builds under a stock LightningCLI.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return PSO(*args, **kwargs)


def anchors(memory: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Where the mean of each trained weight was after the latest move that had it."""
    keys = sorted(key for key in memory if key.startswith("anchor/") and memory[key].numel())
    return {key.removeprefix("anchor/"): memory[key] for key in keys}


def set_anchors(swarm: SwarmView, blocks: Sequence[Block], candidate: Candidate) -> None:
    for block in blocks:
        swarm.memory[f"anchor/{block.name}"] = as_real(candidate.tensors[block.name])


def _travel(memory: Mapping[str, Tensor], kept: float, block: Block, centre: Candidate) -> tuple[Tensor, Tensor]:
    """How far the mean went since the last move, and its momentum with that added."""
    now = block.of(centre)
    travel = now - memory.get(f"anchor/{block.name}", now).to(now.device)
    earlier = memory.get(f"momentum/{block.name}")
    return travel, travel if earlier is None else kept * earlier.to(now.device) + travel


def _boldest(swarm: SwarmView) -> tuple[Candidate, float]:
    """The furthest proposal that is acceptable. Taking the fittest one is too timid to gain anything."""
    if swarm.proposals:
        healthy = swarm.cost[swarm.cost.isfinite()].sort().values
        bar = max(float(healthy[len(healthy) // 2]), min(proposal.cost for proposal in swarm.proposals))
        # A mean that has not travelled stands for the points ahead of it too.
        proposals = swarm.proposals if len(swarm.proposals) > 1 else swarm.proposals * len(_REACHES)
        for proposal, reach in reversed(list(zip(proposals, _REACHES, strict=True))):
            if reach and proposal.cost <= bar and proposal.cost < torch.inf:
                return proposal, reach
    return min([swarm.best_particle, *swarm.proposals[:1]], key=lambda candidate: candidate.cost), 0.0


def fly(
    swarm: SwarmView,
    block: Block,
    improved: Tensor,
    coefficients: tuple[Coefficient, ...],
    target: Tensor,
    drift: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Move one block. `drift` is added to personal bests and to positions; with it, a particle has one draw in all."""
    inertia, cognitive, social = map(swarm.coefficient, coefficients)
    positions = as_rows(block.position)
    velocities = as_rows(swarm.state(f"velocity/{block.name}", block.position, 0))
    bests = as_rows(swarm.state(f"best/{block.name}", block.position))
    flags, on_device = improved.tolist(), improved.to(positions.device)[:, None]
    pulls = None if drift is None else swarm.uniform("pull", (2, 1)).to(positions.dtype)
    target, shifts = target.reshape(-1), [each.reshape(-1) for each in drift or ()]
    spare = positions.new_empty(0)
    for rows, columns in _tiles(positions):
        x, velocity, best = positions[rows, columns], velocities[rows, columns], bests[rows, columns]
        gap = spare.resize_(x.shape)
        if pulls is None:
            own, common = swarm.uniform(f"{block.name}/{columns.start}", (2, x.shape[1]), rows).unbind(1)
        else:
            own, common = pulls[rows].unbind(1)
            x.add_(shifts[1][columns])
        velocity.mul_(inertia)
        if all(flags[rows]):
            best.copy_(x)
        else:
            if shifts:
                best.add_(shifts[0][columns])
            if any(flags[rows]):
                torch.where(on_device[rows], x, best, out=best)
            _pull(velocity, torch.sub(best, x, out=gap), own, cognitive)
        _pull(velocity, torch.sub(target[columns], x, out=gap), common, social)
        x.add_(velocity)
        if block.config.bounds:
            # A particle that hits a wall stops there, or its velocity would keep it pressed against it.
            velocity.masked_fill_(torch.clamp(x, *block.config.bounds, out=gap) != x, 0)
    swarm._put_away(f"velocity/{block.name}", f"best/{block.name}")


def _pull(velocity: Tensor, gap: Tensor, draws: Tensor, strength: float) -> None:
    # A fused multiply-add rounds by an element's place in the tile. That place is fixed only in a tile of one row.
    if gap.shape[1] >= _WIDE:
        velocity.addcmul_(gap, draws.to(gap.dtype), value=strength)
    else:
        velocity.add_(gap.mul_(draws * strength))


def _tiles(table: Tensor) -> Iterator[tuple[slice, slice]]:
    """The columns key the random draws, so their split must not depend on the number of rows."""
    size = _TILE_ON_CPU if table.is_cpu else _TILE_ELSEWHERE
    for left in range(0, table.shape[1], size):
        width = min(size, table.shape[1] - left)
        height = 1 if table.is_cpu and width >= _WIDE else size // width
        for top in range(0, len(table), height):
            yield slice(top, top + height), slice(left, left + size)
