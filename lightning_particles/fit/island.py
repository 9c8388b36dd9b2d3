"""The particles that one rule moves toward one best."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.fit.champion import Champion, fittest
from lightning_particles.fit.settings import Settings
from lightning_particles.fitness.scorer import Scorer
from lightning_particles.particles.config import ParamConfig
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.keys import derive
from lightning_particles.population.shard import Shard, spread
from lightning_particles.population.storage import named_tensors
from lightning_particles.population.world import as_real
from lightning_particles.replica import attributes
from lightning_particles.replica.state import State
from lightning_particles.rules.view import SEARCH, Block, SwarmView
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.steps.stepper import Stepper

_UNIT_BOX = ParamConfig(bounds=(0.0, 1.0))


class Island:
    """A range of a group's particles. Every method that agrees, moves or restarts is collective.

    Attributes:
        rows: Where this rank's part of it is in the group.
        fitness: Every particle's fitness at the latest scoring; NaN for a dead one.
        view: What the rule sees after that scoring, or None if no particle was alive.
        moves: The swarm steps so far.
        restarts: The dead particles restarted so far.
        rule_state: What the rule keeps for each local particle.
        memory: What the rule keeps for the island.
    """

    def __init__(self, stepper: Stepper, shard: Shard, scorer: Scorer, champion: Champion, settings: Settings) -> None:
        self.stepper, self.shard, self.scorer, self.champion = stepper, shard, scorer, champion
        self.name, self.group, self.space, self.world = stepper.name, stepper.group, stepper.space, stepper.world
        self.face, self.rule, self.sign = self.group.face, settings.rule[stepper.name], settings.sign
        start = shard.indices.start - self.group.indices.start
        self.rows = slice(start, start + len(shard.rows))
        self.fitness = torch.full((shard.total,), torch.nan, dtype=torch.float64)
        self.view: SwarmView | None = None
        self.moves = self.restarts = 0
        self.rule_state: dict[str, Tensor] = {}
        self.memory: dict[str, Tensor] = {}
        self._key = derive(self.group.seed, "rule", shard.first_index)

    def score(self) -> Tensor:
        """Score this rank's particles, with no effect on anything. A dead one gets NaN."""
        group, rows, storage = self.group, self.rows, self.group.storage
        if not self.stepper.together:
            storage.collect()
        modules = group.modules[rows]
        shared = {name: tensor.expand(len(modules), *tensor.shape) for name, tensor in storage.shared.items()}
        searched = [group.tuning.attributes_of(row) for row in range(len(group))[rows]]
        scores = self.scorer.score(modules, self._stacked() | shared, searched, self.stepper.together)
        return scores.where((storage.healthy() & group.sick.isfinite().cpu())[rows] & scores.isfinite(), torch.nan)

    @torch.no_grad()
    def agree(self, own: Tensor, scheduled: bool) -> None:
        """Agree on everyone's fitness, on the rule's proposals, on the leader and on the best."""
        self.fitness = self.world.gather_rows(own, self.shard)
        cost, champion = self.cost(self.fitness), self.champion
        if not cost.isfinite().any():
            self.view = champion.leader = None
            return
        first = self._particle(int(cost.argmin()), float(cost.min()))
        best = fittest(self._on_device(champion.best), first)
        positions = self.world.gather_rows(self._stacked()[SEARCH], self.shard).unbind(1) if self.space.search else ()
        self.view = view = SwarmView(
            self.moves, cost, self.blocks(), first, first, best, dict(zip(self.space.search, positions, strict=True)),
            self.memory, self.shard, self._key, self.rule_state, self._mean, self._replace,
        )  # fmt: skip
        view.proposals = self._scored(self.rule.propose(view) if self.rule else [])
        champion.leader = view.leader = fittest(first, *view.proposals)
        view.best = fittest(best, view.leader)
        if scheduled:
            champion.best = view.best

    @torch.no_grad()
    def move(self) -> None:
        """Restart the dead, and apply the rule."""
        dead = self.fitness.isnan()
        self.restarts += int(dead.sum())
        if self.view is None:
            rank_zero_warn(f"All particles of {self.name!r} died; they restart from that species' best so far.")
            self._revive_all()
        else:
            self._replace(dead)
            if self.rule:
                self.rule.move(self.view)
        self.moves += 1

    def cost(self, fitness: Tensor) -> Tensor:
        """Signed so that lower is better, with all that is not finite last."""
        return (self.sign * fitness).nan_to_num(*[torch.inf] * 3)

    def blocks(self) -> list[Block]:
        table, stacked, trained = self.face.table, self._stacked(), self.face.trained_names()
        blocks = [
            Block(name, config, as_real(stacked[name]), name in trained)
            for name, config in zip(table.names, table.configs, strict=True)
            if config.operational
        ]
        return [*blocks, Block(SEARCH, _UNIT_BOX, stacked[SEARCH], False)] if SEARCH in stacked else blocks

    def rescore(self) -> None:
        """An earlier best was measured on other batches or by another fitness, so its score no longer compares."""
        self.rule_state.clear()
        if (earlier := self.champion.result) is None:
            return
        # Since then the configs may have changed which tensors a candidate holds. Missing ones are the face's.
        named = named_tensors(self.face.module)
        tensors = {name: each.detach().clone() for name, each in named if name not in self.group.frozen}
        if self.space.search:
            tensors[SEARCH] = torch.full((len(self.space.search),), 0.5, device=self.world.device)
        for name, own in tensors.items():
            if name in earlier.tensors and earlier.tensors[name].shape == own.shape:
                tensors[name] = earlier.tensors[name].to(own)
        self.champion.best, self.champion.leader = self._scored([replace(earlier, tensors=tensors)])[0], None

    def read(self, row: int, accumulating: bool = False) -> dict[str, Any]:
        """One local particle, with its rule state. Call this inside `Stepper.as_particles`."""
        rule = on_cpu({name: values[row] for name, values in self.rule_state.items()})
        return self.group.read(self.rows.start + row, accumulating) | {"rule": rule}

    def write_rule_state(self, row: int, saved: Mapping[str, Tensor]) -> None:
        for name, value in saved.items():
            if name not in self.rule_state:
                self.rule_state[name] = value.new_zeros(len(self.shard.rows), *value.shape)
            self.rule_state[name][row] = value

    def _stacked(self) -> dict[str, Tensor]:
        return {name: stack[self.rows] for name, stack in self.group.storage.stacked.items()}

    def _scored(self, candidates: list[Candidate]) -> list[Candidate]:
        """The ranks share out the work."""
        if not candidates:
            return []
        ready = []
        for candidate in candidates:
            self.face.table.clamp(tensors := dict(candidate.tensors), in_place=False)
            ready.append(self._with_search(replace(candidate, tensors=tensors)))
        share = spread(len(ready), self.world.rank, self.world.size)
        own = ready[share.span]
        stacked = {name: torch.stack([each.tensors[name] for each in own]) for name in (own[0].tensors if own else ())}
        changes = [self.face.attributes_for(each.attributes) for each in own]
        together = self.stepper.together and len(own) > 1
        scores = self.scorer.score([self.face.module] * len(own), stacked, changes, together)
        costs = self.cost(self.world.gather_rows(scores, share)).tolist()
        return [replace(candidate, cost=cost) for candidate, cost in zip(ready, costs, strict=True)]

    def _particle(self, row: int, cost: float) -> Candidate:
        """One particle, on every rank."""
        owner, stacked, changes = self.shard.owner(row), self._stacked(), None
        tensors = {name: stack.new_zeros(stack.shape[1:]) for name, stack in stacked.items()}
        if owner == self.world.rank:
            local = row - self.shard.rows.start
            for name, tensor in tensors.items():
                tensor.copy_(stacked[name][local])
            changes = State.difference(self.group.modules[self.rows][local], self.face.start()).attributes
        self.world.share(list(tensors.values()), owner)
        tensors |= {name: tensor.clone() for name, tensor in self.group.storage.shared.items()}
        changes = attributes.without_modes(self.world.share_object(changes, owner))
        return self._with_search(Candidate(tensors, f"particle {self.shard.first_index + row}", cost, changes))

    def _mean(self, mask: Tensor) -> Candidate:
        assert self.view is not None
        first, stacked = self.view.best_particle, self._stacked()
        if not mask.any():
            return first
        names = [*self.group.storage.finite_names, *([SEARCH] if self.space.search else [])]
        means = self.world.mean([stacked[name] for name in names], mask[self.shard.span], self.shard.total)
        return Candidate(first.tensors | dict(zip(names, means, strict=True)), "mean", math.inf, first.attributes)

    def _replace(self, mask: Tensor) -> None:
        assert self.view is not None
        if not mask.any():
            return
        row = int(self.view.cost.argmin())
        owner, state = self.shard.owner(row), None
        with self.stepper.as_particles():
            if owner == self.world.rank:
                state = on_cpu(self.read(row - self.shard.rows.start) | {"tensors": {}}, copy=True)
            saved = self.world.share_object(state, owner) | {"tensors": self.view.leader.tensors}
            for local in mask[self.shard.span].nonzero().flatten().tolist():
                self.group.write(self.rows.start + local, saved)
                self.write_rule_state(local, saved["rule"])

    def _revive_all(self) -> None:
        """All died while another island lives, so they start again from their best, with no optimizer state."""
        if (best := self._on_device(self.champion.best)) is None:
            return
        with self.stepper.as_particles():
            for name, tensor in (self._stacked() | self.group.storage.shared).items():
                tensor.copy_(best.tensors[name])
            for optimization in self.group.optimizations[self.rows]:
                for optimizer in optimization.optimizers:
                    optimizer.state.clear()
        self.group.sick[self.rows] = 0
        self.rule_state.clear()
        self.memory.clear()

    def _with_search(self, candidate: Candidate) -> Candidate:
        if SEARCH not in candidate.tensors or not self.space.search:
            return candidate
        position = candidate.tensors[SEARCH]
        changes = candidate.attributes | self.space.tuning(position[None]).attributes_of(0)
        return replace(candidate, attributes=changes, hyperparameters=self.space.values(position))

    def _on_device(self, candidate: Candidate | None) -> Candidate | None:
        device = self.world.device
        if candidate is None or all(each.device == device for each in candidate.tensors.values()):
            return candidate
        return replace(candidate, tensors={name: each.to(device) for name, each in candidate.tensors.items()})
