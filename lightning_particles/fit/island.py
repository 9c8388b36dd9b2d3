"""The swarm side of one species: score the particles, agree on the best, and let the rule move them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.fit.face import Lineage
from lightning_particles.fitness.judge import Judge
from lightning_particles.particles import ParamConfig
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.keys import derive
from lightning_particles.population.roles import Role, check_roles
from lightning_particles.population.shard import Shard, spread
from lightning_particles.population.storage import checksums, named_tensors
from lightning_particles.population.world import World, as_real
from lightning_particles.replica import attributes
from lightning_particles.replica.state import export_particle, import_particle, on_cpu
from lightning_particles.rules import Block, SwarmRule, SwarmView
from lightning_particles.rules.view import SEARCH
from lightning_particles.search.space import SearchSpace
from lightning_particles.steps.stepper import Colony

_UNIT_BOX = ParamConfig(bounds=(0.0, 1.0))


class Evolution:
    """Every method that scores, moves or restarts is collective.

    Attributes:
        fitness: Every particle's fitness at the latest scoring; NaN for a dead one.
        view: What the rule sees after that scoring, or None if no particle was alive.
        moves: The swarm steps so far.
        restarts: The dead particles restarted so far.
        rule_state: What the rule keeps for each local particle.
        memory: What the rule keeps for the species.
    """

    def __init__(
        self, lineage: Lineage, colony: Colony, shard: Shard, world: World, rule: SwarmRule | None, space: SearchSpace
    ) -> None:
        self.lineage, self.colony, self.shard, self.world = lineage, colony, shard, world
        self.rule, self.space, self.storage = rule, space, colony.cohort.storage
        self.judge: Judge
        self.fitness = torch.full((shard.total,), torch.nan, dtype=torch.float64)
        self.view: SwarmView | None = None
        self.moves = self.restarts = 0
        self.rule_state: dict[str, Tensor] = {}
        self.memory: dict[str, Tensor] = {}
        self._key = derive(colony.cohort.seed, "rule", shard.first_index)
        self._frozen = [name for name, role in self.storage.roles.items() if role is Role.FROZEN]
        self.note_frozen()
        if space.search:
            self.storage.stacked[SEARCH] = space.starts(shard.total, self._key)[shard.span].to(world.device)

    @property
    def name(self) -> str:
        return self.lineage.name

    @property
    def deaths(self) -> int:
        """Between a scoring and its move: the restarts so far, and those that the move will make."""
        return self.restarts + int(self.fitness.isnan().sum())

    def trained_names(self) -> set[str]:
        """The parameters that gradient steps move."""
        optimized = {id(each) for group in self.colony.shown.groups for each in group["params"]}
        named = self.lineage.face.named_parameters()
        return {name for name, each in named if id(each) in optimized and each.requires_grad}

    def blocks(self) -> list[Block]:
        table, stacked, trained = self.lineage.table, self.storage.stacked, self.trained_names()
        blocks = [
            Block(name, config, as_real(stacked[name]), name in trained)
            for name, config in zip(table.names, table.configs, strict=True)
            if config.operational
        ]
        return [*blocks, Block(SEARCH, _UNIT_BOX, stacked[SEARCH], False)] if SEARCH in stacked else blocks

    def measure(self) -> Tensor:
        """Score this rank's particles, with no effect on anything. A dead one gets NaN."""
        if self.colony.reason:
            self.storage.collect()
        scores = self.judge.particles()
        return scores.where(self.storage.healthy() & self.colony.sick.isfinite().cpu() & scores.isfinite(), torch.nan)

    @torch.no_grad()
    def assess(self, local: Tensor, scheduled: bool) -> None:
        """Agree on everyone's fitness and on the leader."""
        self.check_storage()
        self.colony.agree_on_path()
        self.fitness = self.world.gather_rows(local, self.shard)
        cost = self.judge.cost(self.fitness)
        if not cost.isfinite().any():
            self.view = self.lineage.leader = None
            return
        first = self._particle(int(cost.argmin()), float(cost.min()))
        best = min(filter(None, (self._on_device(self.lineage.best), first)), key=_cost)
        searched = dict(zip(self.space.search, self.search_positions().unbind(1), strict=True))
        self.view = view = SwarmView(
            self.moves, cost, self.blocks(), first, first, best, searched, self.memory,
            self.shard, self._key, self.rule_state, self._mean, self._replace,
        )  # fmt: skip
        view.proposals = self.scored(self.rule.propose(view) if self.rule else [])
        self.lineage.leader = view.leader = min([first, *view.proposals], key=_cost)
        view.best = min(best, view.leader, key=_cost)
        if scheduled:
            self.lineage.best = view.best

    @torch.no_grad()
    def move(self) -> None:
        """Restart the dead, and apply the rule."""
        dead = self.fitness.isnan()
        self.restarts += int(dead.sum())
        if self.view is None:
            self._revive_all()
        else:
            self._replace(dead)
            if self.rule:
                self.rule.move(self.view)
        self.moves += 1
        self.settle()

    def settle(self) -> None:
        """Enforce the bounds and apply the searched values, after positions changed."""
        self.keep_in_bounds()
        if SEARCH in self.storage.stacked:
            self.colony.tune(self.space.tuning(self.storage.stacked[SEARCH].clamp_(0, 1)))

    def keep_in_bounds(self) -> None:
        self._clamp(self.storage.stacked | self.storage.shared)

    def search_positions(self) -> Tensor:
        """`[all particles, searched names]`"""
        if SEARCH not in self.storage.stacked:
            return torch.zeros(self.shard.total, 0)
        return self.world.gather_rows(self.storage.stacked[SEARCH], self.shard)

    def scored(self, candidates: list[Candidate]) -> list[Candidate]:
        if not candidates:
            return []
        ready = []
        for candidate in candidates:
            tensors = dict(candidate.tensors)
            self._clamp(tensors, in_place=False)
            ready.append(self._with_search(replace(candidate, tensors=tensors)))
        share = spread(len(ready), self.world.rank, self.world.size)
        costs = self.judge.cost(self.world.gather_rows(self.judge.candidates(ready[share.span]), share)).tolist()
        return [replace(candidate, cost=cost) for candidate, cost in zip(ready, costs, strict=True)]

    def completed(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Exactly the tensors that a candidate of this fit holds. Missing ones are the face's."""
        known = {
            name: each.detach().clone() for name, each in named_tensors(self.lineage.face) if name not in self._frozen
        }
        if self.space.search:
            known[SEARCH] = torch.full((len(self.space.search),), 0.5, device=self.world.device)
        return {
            name: tensors[name].to(own) if name in tensors and tensors[name].shape == own.shape else own
            for name, own in known.items()
        }

    def note_frozen(self) -> None:
        self._frozen_sums = checksums(self.lineage.face, self._frozen)

    def check_storage(self) -> None:
        check_roles(self.lineage.table, self.storage.roles)
        changed = (checksums(self.lineage.face, self._frozen) != self._frozen_sums).nonzero()
        if len(changed):
            name = self._frozen[int(changed[0])]
            raise RuntimeError(
                f"The model changed {name!r}, which all particles share because it is frozen; give each its own with "
                f"param_config={{{name!r}: {{'clone': True}}}}, or a glob for its whole submodule."
            )

    def export(self, row: int, accumulating: bool) -> dict[str, Any]:
        """One local particle. Call this inside `colony.as_particles()`."""
        state = export_particle(self.colony, row, self.lineage.start_state(), accumulating)
        return on_cpu(state | {"rule": {name: values[row] for name, values in self.rule_state.items()}})

    def restore(self, row: int, state: Mapping[str, Any], with_optimizers: bool = True) -> None:
        """Call this inside `colony.as_particles()`."""
        import_particle(self.colony, row, state, with_optimizers)
        for name, value in state["rule"].items() if with_optimizers else ():
            if name not in self.rule_state:
                self.rule_state[name] = value.new_zeros(len(self.shard.rows), *value.shape)
            self.rule_state[name][row] = value

    def _particle(self, row: int, cost: float) -> Candidate:
        """One particle, on every rank."""
        owner, changes = self.shard.owner(row), None
        tensors = {name: stack.new_zeros(stack.shape[1:]) for name, stack in self.storage.stacked.items()}
        if owner == self.world.rank:
            local = row - self.shard.rows.start
            for name, tensor in tensors.items():
                tensor.copy_(self.storage.stacked[name][local])
            changes = attributes.changes(self.storage.modules[local], self.lineage.start_state())
        self.world.share(list(tensors.values()), owner)
        tensors |= {name: tensor.clone() for name, tensor in self.storage.shared.items()}
        changes = attributes.without_modes(self.world.share_object(changes, owner))
        return self._with_search(Candidate(tensors, f"particle {self.shard.first_index + row}", cost, changes))

    def _mean(self, mask: Tensor) -> Candidate:
        assert self.view is not None
        first = self.view.best_particle
        if not mask.any():
            return first
        names = [*self.storage.finite_names, *([SEARCH] if self.space.search else [])]
        stacks = [self.storage.stacked[name] for name in names]
        means = self.world.mean(stacks, mask[self.shard.span], self.shard.total)
        return Candidate(first.tensors | dict(zip(names, means, strict=True)), "mean", math.inf, first.attributes)

    def _replace(self, mask: Tensor) -> None:
        assert self.view is not None
        if not mask.any():
            return
        row = int(self.view.cost.argmin())
        owner = self.shard.owner(row)
        with self.colony.as_particles():
            state = None
            if owner == self.world.rank:
                state = on_cpu(self.export(row - self.shard.rows.start, False) | {"tensors": {}}, copy=True)
            state = self.world.share_object(state, owner) | {"tensors": self.view.leader.tensors}
            for local in mask[self.shard.span].nonzero().flatten().tolist():
                self.restore(local, state)

    def _revive_all(self) -> None:
        """The whole species died while another lives, so it starts again from its best, with no optimizer state."""
        best = self._on_device(self.lineage.best)
        if best is None:
            return
        with self.colony.as_particles():
            for name, tensor in (self.storage.stacked | self.storage.shared).items():
                tensor.copy_(best.tensors[name])
            for optimization in self.colony.cohort.optimizations:
                for optimizer in optimization.optimizers:
                    optimizer.state.clear()
        self.colony.sick.zero_()
        self.rule_state.clear()
        self.memory.clear()

    def _with_search(self, candidate: Candidate) -> Candidate:
        if SEARCH not in candidate.tensors or not self.space.search:
            return candidate
        position = candidate.tensors[SEARCH]
        changes = candidate.attributes | self.space.tuning(position[None]).attributes_of(0)
        return replace(candidate, attributes=changes, hyperparameters=self.space.values(position))

    def _clamp(self, tensors: dict[str, Tensor], in_place: bool = True) -> None:
        table = self.lineage.table
        for name, config in zip(table.names, table.configs, strict=True):
            if config.bounds and name in tensors:
                tensors[name] = tensors[name] if in_place else tensors[name].clone()
                as_real(tensors[name]).clamp_(*config.bounds)

    def _on_device(self, candidate: Candidate | None) -> Candidate | None:
        if candidate is None or all(each.device == self.world.device for each in candidate.tensors.values()):
            return candidate
        return replace(
            candidate, tensors={name: each.to(self.world.device) for name, each in candidate.tensors.items()}
        )


def _cost(candidate: Candidate) -> float:
    return candidate.cost
