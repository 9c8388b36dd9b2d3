"""Successive halving (Jamieson and Talwalkar, 2016) in which the losers' particles join the winners' teams."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_particles.population.candidate import Candidate
from lightning_particles.population.world import as_rows
from lightning_particles.rules import averaging, default_search, plateau
from lightning_particles.rules.base import SwarmRule
from lightning_particles.rules.default_search import AveragingPSO
from lightning_particles.rules.pso import PSO, set_anchors
from lightning_particles.rules.schedule import Coefficient
from lightning_particles.rules.view import AVERAGE, SEARCH, UNSCALED, Block, Clock, IslandBetweenSteps, SwarmView

# A team with a sixteenth of the final team's samples steps at half its rate.
_RATE_EXPONENT = 0.25
_WARM_UP_STAIRS = 16
# The decay lets a weight forget in this many epochs (Wang and Aitchison, 2024). Early scores cannot judge a decay.
_MEMORY_IN_EPOCHS = 10
# On a small data set that is too short to learn anything. So it is at least this many steps, and this many horizons
# of the moving average.
_FEWEST_STEPS, _FEWEST_HORIZONS = 250, 8
# Optimizer steps between averages of the teams that are left, and the most before a scoring.
_EVERY, _APART = 2, 15


@dataclass(frozen=True)
class Halving(SwarmRule):
    """At each swarm step the worse half of an island's teams join the better half, until `teams` are left.

    Teams are ranked by a moving average of their weights, which is a candidate for the best too. A searched learning
    rate is warmed up, and lowered while the teams are small. A searched weight decay is set from that rate. The teams
    that are left are averaged every few steps, and PSO moves what still differs between them.

    Args:
        teams: How many teams each island ends with.

    Example:
        `SwarmModule(model, particles=16, rule=Halving(), search={"lr": LogUniform(1e-4, 1e-1)})`
    """

    teams: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.teams, bool) or not isinstance(self.teams, numbers.Integral):
            raise TypeError(f"teams must be a whole number, got {self.teams!r}.")
        if self.teams < 1:
            raise ValueError(f"teams={self.teams} is too few; use teams>=1.")

    def begin(self, swarm: SwarmView) -> None:
        if len(swarm.cost) <= self.teams:
            _BETWEEN_TEAMS.begin(swarm)
        else:  # no mean is needed yet
            plateau.note_start(swarm)

    def propose(self, swarm: SwarmView) -> list[Candidate]:
        """A mean of teams with very different rates is no good model."""
        return _BETWEEN_TEAMS.propose(swarm) if len(swarm.cost) <= self.teams else []

    def move(self, swarm: SwarmView) -> None:
        if len(swarm.cost) <= self.teams:
            if len(swarm.cost) > 1:
                _BETWEEN_TEAMS.move(swarm)
            return
        if self.teams > 1:
            set_anchors(swarm, [block for block in swarm.blocks if block.trained], swarm.best_particle)
            for block in swarm.blocks:
                if block.searched:
                    default_search.redraw(swarm, block)
        if swarm_only := [block for block in swarm.blocks if not block.trained and not block.searched]:
            PSO().move(replace(swarm, blocks=swarm_only, best=swarm.best_particle))

    def survivors(self, cost: Tensor) -> list[int] | None:
        if len(cost) <= self.teams:
            return None
        count = max(self.teams, math.ceil(len(cost) / 2))
        return sorted(cost.argsort(stable=True)[:count].tolist())

    def scores_averages(self) -> bool:
        return True

    @torch.no_grad()
    def between_steps(self, island: IslandBetweenSteps, clock: Clock) -> bool:
        if clock.step == clock.earlier_step or not island.admits_proposals:
            return False
        is_due = 1 < island.shard.total <= self.teams and clock.passed(_EVERY) and not _is_apart(island, clock)
        if island.world.is_member:
            if is_due:
                averaging.average(island)
            _update_moving_averages(island, min(1.0, 1 / clock.pace.horizon))
        return is_due

    @torch.no_grad()
    def schedule(self, island: IslandBetweenSteps, clock: Clock) -> bool:
        if "lr" not in island.space.settings:
            return False
        smallness = max(1.0, island.shard.total / self.teams) ** _RATE_EXPONENT
        stairs = min(_WARM_UP_STAIRS, clock.pace.warm_up)
        warmth = min(1.0, (clock.step * stairs // clock.pace.warm_up + 1) / stairs)
        if island.rate_factor != warmth / smallness:
            island.rate_factor = warmth / smallness
            if island.world.is_member:
                if UNSCALED not in island.rule_state:
                    _set_decay(island, clock)
                    island.rule_state[UNSCALED] = island.current_stacks()[SEARCH].clone()
                elif island.moves == 1 and island.shard.total == 2 and clock.passed(clock.pace.interval):
                    _close_in(island, clock)
                _scale(island, {"lr": island.rate_factor, "weight_decay": smallness})
            return True
        pso_has_moved = island.rate_factor == 1 and island.shard.total > 1 and clock.passed(clock.pace.interval)
        if pso_has_moved and island.world.is_member:
            _set_decay(island, clock)
        return pso_has_moved


@dataclass(frozen=True)
class _BetweenTeams(AveragingPSO):
    """The teams that are left have been averaged, so all of them count in the mean.

    For the same reason a velocity or an own best of their weights would hold only the noise of a few steps. They have
    neither, which saves two copies of the weights.
    """

    momentum: Coefficient | None = 0.0

    def _in_mean(self, swarm: SwarmView) -> Tensor | None:
        return None

    def _move_trained(
        self, swarm: SwarmView, block: Block, improved: Tensor, target: Tensor, drift: tuple[Tensor, Tensor]
    ) -> None:
        positions = as_rows(block.position).add_(drift[1].reshape(-1))
        pulls = swarm.uniform("pull", (1,)).to(positions.dtype) * swarm.coefficient(self.social)
        positions.add_((target.reshape(-1) - positions).mul_(pulls))


_BETWEEN_TEAMS = _BetweenTeams()


def _is_apart(island: IslandBetweenSteps, clock: Clock) -> bool:
    """The steps before a scoring have no average, so that each team's own searched values show in its score."""
    interval = clock.pace.interval
    apart = min(_APART, interval // 2) if island.space.search else 0
    return clock.passed(interval) or clock.step % interval > interval - apart


def _update_moving_averages(island: IslandBetweenSteps, weight: float) -> None:
    stacks, state = island.current_stacks(), island.rule_state
    for name in island.averaged_names(island.trained):
        average, stack = state.get(AVERAGE + name), stacks[name]
        state[AVERAGE + name] = stack.clone() if average is None else average.to(stack.device).lerp_(stack, weight)


def _scale(island: IslandBetweenSteps, factors: Mapping[str, float]) -> None:
    """Multiply the searched settings with which each team started."""
    positions, space = island.current_stacks()[SEARCH], island.space
    unscaled = space.columns(island.rule_state[UNSCALED])
    for setting, name in space.settings.items():
        if factor := factors.get(setting.partition("#")[0]):
            space.write(positions, name, [factor * each for each in unscaled[name]])


def _close_in(island: IslandBetweenSteps, clock: Clock) -> None:
    """The last two of three or four rates are far apart, and the best may lie between them. Halve their distance."""
    positions, column = island.current_stacks()[SEARCH], list(island.space.search).index(island.space.settings["lr"])
    positions.copy_(island.rule_state[UNSCALED])
    middle = float(island.world.gather_rows(positions[:, column], island.shard).mean())
    positions[:, column] = (positions[:, column] + middle) / 2
    _set_decay(island, clock)
    island.rule_state[UNSCALED] = positions.clone()


def _set_decay(island: IslandBetweenSteps, clock: Clock) -> None:
    """In each step a weight loses `rate * decay` of itself, or more under SGD's momentum."""
    settings, options = island.space.settings, island.optimizer_settings()
    is_sgd = "nesterov" in options
    if "weight_decay" not in settings or not clock.pace.epoch or not (is_sgd or options.get("decoupled_weight_decay")):
        return
    gain = 1 / max(0.01, 1 - options["momentum"]) if is_sgd else 1.0
    epoch = clock.pace.epoch / island.shard.members.total
    memory = max(_MEMORY_IN_EPOCHS * epoch, _FEWEST_STEPS, _FEWEST_HORIZONS * clock.pace.horizon)
    positions = island.current_stacks()[SEARCH]
    values, name = island.space.columns(positions), settings["weight_decay"]
    decays = [
        own if island.space.was_asked_for(name, own) else 1 / max(1e-30, gain * rate * memory)
        for rate, own in zip(values[settings["lr"]], values[name], strict=True)
    ]
    island.space.write(positions, name, decays)
