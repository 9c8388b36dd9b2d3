"""How much memory a fit needs on this rank, and what it does where that is short.

The copies of the weights that are counted here are those that `benchmarks/memory` finds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import optim

from lightning_particles.fit import auto, layout
from lightning_particles.fit.feed import Feed
from lightning_particles.fit.result import IslandResult
from lightning_particles.fit.settings import AUTO, Settings
from lightning_particles.population import memory
from lightning_particles.population.roles import Role
from lightning_particles.population.teams import Teams
from lightning_particles.replica.main_model import MainModel
from lightning_particles.rules import PSO, Halving, PullToMean
from lightning_particles.runtime.process import console, ranks_on_device
from lightning_particles.steps.group import Group

# The Python objects of one layer of one particle, measured roughly.
_LAYER_BYTES = 3000
# The trial compares the weights and gradients of two pairs of particles.
_TRIAL_COPIES = 12
# MPS lets a process go this far beyond the recommended size.
_MPS_SLACK = 1.7


@dataclass(frozen=True)
class Sizes:
    """The bytes of one model.

    Attributes:
        own: The parameters and buffers of which each team has a copy.
        common: Frozen parameters, and those that the species trains once, with their gradients and optimizer state.
        moved: The parameters that a rule may move, and `averaged` those of them that are trained too.
    """

    whole: int
    own: int
    common: int
    gradients: int
    moments: int
    moved: int
    averaged: int
    objects: int

    @classmethod
    def of(cls, main: MainModel, roles: Mapping[str, Role]) -> "Sizes":
        counts = {
            id(parameter): _moments(optimizer, group)
            for optimizer in main.optimization.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        whole = own = sum(each.nbytes for each in main.module.buffers())
        common = gradients = moments = moved = averaged = 0
        for (name, parameter), config in zip(main.module.named_parameters(), main.table.configs, strict=True):
            size, is_trained = parameter.nbytes, parameter.requires_grad and id(parameter) in counts
            state = counts[id(parameter)] * size if is_trained else 0
            whole += size
            gradients += size if is_trained else 0
            if roles[name] is Role.SHARED:
                common += size + state
            elif roles[name] is Role.OWN:
                own, moments = own + size, moments + state
                moved += size if config.operational else 0
                averaged += size if config.operational and is_trained else 0
        return cls(
            whole, own, common, gradients, moments, moved, averaged, _LAYER_BYTES * len([*main.module.modules()])
        )


@dataclass(frozen=True)
class Footprint:
    """The bytes that one group adds on this rank to its main model, without activations.

    Attributes:
        training: Weights, gradients and optimizer state.
        passing: What a step, a scoring or the trial holds for a while.
        kept: The bests and the rule's state, which can wait on the host.
        candidates: What a swarm step adds to those.
    """

    training: int
    passing: int
    kept: int
    candidates: int


def footprint(sizes: Sizes, rule: Any, shard: Teams, teams: Sequence[int], group: Group | None = None) -> Footprint:
    """For a group with that many teams in each island. Without the `group` itself, it is the least on any backend."""
    members, islands = len(shard.indices), len(teams)
    rows = min(len(shard.rows), -(-len(shard.rows) * sum(teams) // shard.total))
    is_looped, is_pooled = group is not None and not group.together, sum(teams) < shard.members.total
    training = sizes.common + rows * (sizes.own + sizes.moments) + (members if is_looped else rows) * sizes.gradients
    kept, candidates, passing = islands * sizes.own, sizes.own, sizes.own
    several = [count for count in teams if count > 1]
    if isinstance(rule, Halving):
        training += rows * sizes.averaged
        kept += len(several) * sizes.averaged if rule.teams > 1 else 0
    elif isinstance(rule, PSO) and several:
        kept += 2 * rows * sizes.moved + (0 if rule.textbook else 2 * len(several) * sizes.averaged)
    has_mean = isinstance(rule, PSO | PullToMean) or (isinstance(rule, Halving) and rule.teams > 1)
    if has_mean and sizes.averaged:
        candidates += len(several) * sizes.own
    if group is not None and sizes.gradients:
        if not is_looped:
            training += rows * sizes.averaged if group.particles.searched.settings else 0
            # A step keeps the last one's gradients until it has succeeded, and one of several teams has a row for each.
            passing = (rows + (2 * members if is_pooled and rows > 1 else 0)) * sizes.gradients
            passing = max(passing, (_TRIAL_COPIES + rows) * sizes.own - training)
        elif is_pooled and group.particles.reduction != "buckets":
            passing = (1 + (members // max(1, rows) if group.particles.reduction == "exact" else 0)) * sizes.gradients
    return Footprint(training + members * sizes.objects, passing, kept, candidates)


class Budget:
    """The memory that was free before a fit took any. Every method is collective."""

    def __init__(self, settings: Settings, feed: Feed) -> None:
        self._settings, self._feed, self._device = settings, feed, feed.world.device
        self._free = memory.share_of(self._device, ranks_on_device(feed.trainer))

    def shortage(
        self, mains: Mapping[str, MainModel], roles: Mapping[str, Mapping[str, Role]], results: Sequence[IslandResult]
    ) -> str | None:
        """Why these islands cannot fit on some rank, whatever the backend, and whatever `rule="auto"` picks."""
        least = 0
        for name, shard in layout.group_shards(results, self._feed.shards).items():
            own, sizes = (
                [each for each in results if each.group == name and each.count],
                Sizes.of(mains[name], roles[name]),
            )
            rule = self._settings.rule[own[0].species]
            teams = [1 if rule == AUTO else len(each.team_sizes) for each in own]
            at_first = len(shard.rows) * sizes.own + len(shard.indices) * sizes.objects
            least += max(at_first, self._least(footprint(sizes, rule, shard, teams)))
        return self._refusal(least)

    def settle(self, groups: Sequence[Group], results: Sequence[IslandResult], rules: Mapping[str, Any]) -> None:
        """Once the rules are known: choose where the bests and their state wait, and announce the size."""
        settings, world, on_cpu = self._settings, self._feed.world, self._device.type == "cpu"
        least = held = fixed = movable = 0
        for group in groups:
            own = [each for each in results if each.group == group.name and each.count]
            sizes, rule = Sizes.of(group.main, group.particles.storage.roles), rules[own[0].species]
            most = auto.first_teams(rule, group, settings, own[0].species) or group.shard.total
            teams = [min(most, len(each.team_sizes)) for each in own]
            least += self._least(footprint(sizes, rule, group.shard, teams))
            found = footprint(sizes, rule, group.shard, teams, group)
            held += sizes.whole * (2 if on_cpu else 1)  # the main model, and the one that the user passed
            fixed += found.training + found.passing
            movable += found.kept + max(0, found.candidates - found.passing)
        if problem := self._refusal(least):
            raise MemoryError(problem)
        # With gradients, half is left for activations. Without, every step would have to fetch the state back.
        is_short = self._free is not None and fixed + movable > self._free // (2 if settings.gradient else 1)
        on_host = bool(world.maximum(is_short)) and not on_cpu
        needed = fixed if on_host else fixed + movable
        for group in groups:
            group.home = torch.device("cpu") if on_host else self._device
            group.execution.room = None if self._free is None else max(0, self._free - needed)
        if world.rank == 0:
            kinds = {
                each.species: group.main.module for group in groups for each in results if each.group == group.name
            }
            counts = ", ".join(f"{settings.population[name]} of {type(each).__name__}" for name, each in kinds.items())
            line = f"Population: {counts}; about {memory.format_bytes(held + needed)} a rank, without activations."
            if on_host:
                line += f" The bests and the rule's state, {memory.format_bytes(movable)} more, wait on the host."
            console.info(line)

    def _least(self, found: Footprint) -> int:
        return found.training + found.passing + (found.kept if self._device.type == "cpu" else 0)

    def _refusal(self, least: int) -> str | None:
        problem, free, particles = None, self._free, sum(self._settings.population.values())
        if free is not None and least > free * (_MPS_SLACK if self._device.type == "mps" else 1):
            fewer = particles * free // least
            remedy = f"at most about {fewer} particles, more devices" if fewer else "larger devices"
            problem = (
                f"particles={particles} needs {memory.format_bytes(least)} on each rank for weights, gradients, "
                f"optimizer and rule state, but {memory.format_bytes(free)} is free on {self._device}; use {remedy}, "
                "or freeze part of the model."
            )
        return next(filter(None, self._feed.world.gather_objects(problem)), None)


def _moments(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> int:
    """The tensors that it keeps for each parameter. For an optimizer of another library, the least is assumed."""
    if isinstance(optimizer, optim.Adam | optim.NAdam | optim.RAdam | optim.Adamax | optim.Adadelta | optim.Rprop):
        return 2 + bool(group.get("amsgrad"))
    keeps_one = isinstance(optimizer, optim.RMSprop | optim.Adagrad | optim.ASGD)
    return keeps_one + bool(group.get("momentum")) + bool(group.get("centered"))
