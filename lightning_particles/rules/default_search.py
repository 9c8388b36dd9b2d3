"""What the default rule becomes in a search: the rate closes in early, and the particles then train nearly as one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_particles.rules import averaging, targets
from lightning_particles.rules.base import SwarmRule
from lightning_particles.rules.pso import PSO, anchors, fly
from lightning_particles.rules.schedule import Coefficient
from lightning_particles.rules.view import Block, Clock, IslandBetweenSteps, SwarmView

# The swarm steps in which the optimizer's settings close in. Averaged weights would hide which of them are good.
_OPENING = 3
# Optimizer steps between averages, and before a scoring. Those last ones let each particle's values show in its score.
_EVERY, _APART = 5, 15
_SHORTEST_INTERVAL = _APART + 2 * _EVERY
# Inertia, cognitive and social for the optimizer's settings. They reach rates that only averaged weights can bear.
_COEFFICIENTS = (0.2, 0.2, 0.7)
# Other values are drawn around a point twice as far from the mean as the fitter half's mean is. They lie within a
# width of it that has halved after this many swarm steps, and goes on to a third, a quarter and so on.
_REACH, _WIDTH, _NARROWING = 2.0, 0.5, 6
_DEFAULT = PSO()


@dataclass(frozen=True)
class SearchPSO(PSO):
    """The mean is over fewer particles, and others at each move, so its course is averaged for longer."""

    momentum: Coefficient | None = 0.7

    def _in_mean(self, swarm: SwarmView) -> Tensor | None:
        """A small island spares only its worst."""
        size = len(swarm.cost)
        return swarm.fittest(max(1, size // 2, min(size - 1, 3)))

    def _search_target(self, swarm: SwarmView) -> Tensor:
        return targets.target(swarm)


@dataclass(frozen=True)
class AveragingPSO(SearchPSO):
    """Its state is that of `SearchPSO`, so either may follow the other."""

    def move(self, swarm: SwarmView) -> None:
        if swarm.step >= _OPENING - 1:
            # Given only the mean's weights, their optimizer state would throw them off again.
            swarm.replace(_astray(swarm))
        super().move(swarm)

    def between_steps(self, island: IslandBetweenSteps, clock: Clock) -> bool:
        interval = clock.pace.interval
        since, before = clock.step % interval, clock.earlier_step % interval
        is_due = island.moves >= _OPENING and since // _EVERY > before // _EVERY and since <= interval - _APART
        is_due = is_due and not clock.passed(interval)
        if is_due and island.world.is_member:
            averaging.average(island)
        return is_due

    def _in_mean(self, swarm: SwarmView) -> Tensor | None:
        return super()._in_mean(swarm) if swarm.step < _OPENING else ~_astray(swarm)

    def _move_searched(self, swarm: SwarmView, block: Block, improved: Tensor) -> None:
        """Values outside the optimizer are drawn anew. Flying, they would close in while the rate hides them."""
        fly(swarm, block, improved, _COEFFICIENTS, self._search_target(swarm).to(block.position))
        redraw(swarm, block)


def redraw(swarm: SwarmView, block: Block) -> None:
    """Draw the searched values that are no settings of the optimizer anew, toward those of the fitter half."""
    width = _WIDTH / (1 + swarm.step / _NARROWING)
    for column, name in enumerate(swarm.searched):
        if name not in swarm.settings.values():
            offsets = (2 * swarm.uniform(f"around/{name}") - 1).to(block.position) * width
            block.position[:, column] = offsets + float(targets.beyond_the_mean(swarm, name, _REACH))
            swarm.state(f"velocity/{block.name}", block.position, 0)[:, column] = 0


def for_search(rule: SwarmRule | None, interval: int, can_average: bool) -> SwarmRule | None:
    """Any other arguments keep their meaning. A short interval has no room for averages."""
    if rule != _DEFAULT:
        return rule
    return AveragingPSO() if can_average and interval >= _SHORTEST_INTERVAL else SearchPSO()


def _astray(swarm: SwarmView) -> Tensor:
    """The particles that have gone far for nothing."""
    starts = anchors(swarm.memory)
    blocks = [block for block in swarm.blocks if block.trained and block.name in starts]
    if not blocks:
        return torch.zeros(len(swarm.cost), dtype=torch.bool)
    distances = averaging.distances_from([starts[each.name] for each in blocks], [each.position for each in blocks])
    return ~averaging.within_reach(swarm._gather(distances)) & ~swarm.fittest((len(swarm.cost) + 1) // 2)
