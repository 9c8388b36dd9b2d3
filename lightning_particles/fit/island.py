"""The particles that one rule moves toward one best."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_particles.fit.layout import Record
from lightning_particles.fit.result import Champion, fittest
from lightning_particles.fit.settings import Settings
from lightning_particles.fitness.scorer import Scorer
from lightning_particles.particles.config import ParamConfig
from lightning_particles.population.candidate import Candidate
from lightning_particles.population.keys import derive
from lightning_particles.population.roles import unconfigured
from lightning_particles.population.shard import Shard, spread
from lightning_particles.population.storage import named_tensors
from lightning_particles.population.world import as_real
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.packing import ABSENT
from lightning_particles.rules.base import SwarmRule
from lightning_particles.rules.default_search import for_search
from lightning_particles.rules.plateau import warn_if_stuck
from lightning_particles.rules.view import SEARCH, Block, SwarmView
from lightning_particles.runtime.code import FRAMEWORKS
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.steps.group import Group
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.trial import tolerance

_UNIT_BOX = ParamConfig(bounds=(0.0, 1.0))


def rows_within(shard: Shard, particles: Particles) -> slice:
    """Where this rank's part of an island is in its group."""
    start = shard.indices.start - particles.indices.start if shard.rows else 0
    return slice(start, start + len(shard.rows))


def own_scores(group: Group, scorer: Scorer, rows: slice = slice(None)) -> Tensor:
    """Score particles of this rank, with no effect on anything. A dead one gets NaN."""
    particles, storage = group.particles, group.particles.storage
    if not group.together:
        storage.collect()
    modules = particles.modules[rows]
    tensors = {name: stack[rows] for name, stack in storage.stacked.items()}
    tensors |= {name: tensor.expand(len(modules), *tensor.shape) for name, tensor in storage.shared.items()}
    searched = [particles.searched.attributes_of(row) for row in range(len(particles))[rows]]
    scores = scorer.score(modules, tensors, searched, group.together)
    return scores.where(particles.healthy()[rows] & scores.isfinite(), torch.nan)


class Island:
    """A range of a group's particles. Every method that agrees, moves or restarts is collective.

    Attributes:
        rows: Where this rank's part of it is in the group.
        owner_rank: The rank that holds all of it, if its species has other islands. It works alone, in a `world` of
            its own and on a `champion` of its own, and `fit/exchange.py` tells the others.
        positions: Every particle's searched positions at the latest scoring.
        trained: The parameters that its leading particle trains.
        fitness: Every particle's fitness at the latest scoring; NaN for a dead one.
        view: What the rule sees after that scoring, or None if no particle was alive.
        leading: The row of the fittest particle at that scoring.
        moves: The swarm steps so far.
        restarts: The dead particles restarted so far.
        rule_state: What the rule keeps for each local particle.
        memory: What the rule keeps for the island.
    """

    def __init__(self, group: Group, shard: Shard, scorer: Scorer, record: Record, settings: Settings) -> None:
        self.group, self.shard, self.scorer, self.record = group, shard, scorer, record
        self.name, self.particles, self.space, world = record.name, group.particles, group.space, group.world
        self.main, self.rule, self.sign = self.particles.main, settings.rule[record.species], settings.sign
        self.rows = rows_within(shard, self.particles)
        apart = world.size > 1 and record.name != record.species and shard.owner(0) == shard.owner(shard.total - 1)
        self.owner_rank = shard.owner(0) if apart else None
        self.is_here = self.owner_rank in (None, world.rank)
        self.world = replace(world, size=1) if apart else world
        self.champion = copy(record.champion) if apart else record.champion
        self.fitness = torch.full((shard.total,), torch.nan, dtype=torch.float64)
        self.positions: dict[str, Tensor] = {}
        self.view: SwarmView | None = None
        self.leading = self.moves = self.restarts = 0
        self.dead = 0  # at that scoring, and not restarted yet
        self.trained, self._drifts = self.main.optimization.trained_names(self.main.module), False
        self._gradient, self.unbegun = settings.gradient, False
        self.rule_state: dict[str, Tensor] = {}
        self.memory: dict[str, Tensor] = {}
        self._key = derive(self.particles.seed, "rule", shard.first_index)
        self._trails = torch.zeros(0)
        self._peers: list[tuple[Tensor, dict[str, Tensor]]] = []
        self._interval = settings.every_n_steps

    def gather(self, own: Tensor, errors: Mapping[int, Exception], scheduled: bool) -> None:
        """Take the scores of this rank's rows of the group, and what those raised. All ranks learn everyone's."""
        world, space, own = self.group.world, self.space, own[self.rows]
        self.fitness = world.gather_rows(own, self.shard)
        self.dead, self.leading = int(self.fitness.isnan().sum()), int(self.cost(self.fitness).argmin())
        if self.dead:
            errors = {index: error for index, error in errors.items() if index in self.shard.indices}
            self.group.faults.agree(errors, bool(own.isfinite().any()), self.particles.trainer.current_epoch)
        values = {name: [value] * self.shard.total for name, value in space.fixed.items()}
        if self.particles.trail:
            positions = world.gather_rows(self._stacked()[SEARCH], self.shard)
            self.positions = dict(zip(space.search, positions.unbind(1), strict=True))
            values |= space.columns(positions)
            if self.is_here:
                self._trails = self.world.gather_rows(self.particles.trail.positions[self.rows], self.shard).float()
        values = {name: values[name] for name in space.names}
        self.record.scores = {"first": self.shard.first_index, "fitness": self.fitness, "values": values}
        self.record.ranking = self.fitness if scheduled else self.record.ranking

    @torch.no_grad()
    def propose(self, peers: Sequence["Island"]) -> list[Candidate]:
        """Once all islands of the species have gathered: what the rule wants scored beside the particles."""
        self._peers = [(each.cost(each.fitness), each.positions) for each in peers]
        cost, champion = self.cost(self.fitness), self.champion
        champion.verdict = self.view = None
        if not cost.isfinite().any():
            champion.leader = None
        elif self.is_here:
            first = self._particle(self.leading, float(cost.min()))
            self.view = self.view_of(first, first, fittest(self._on_device(champion.best), first))
        return rule.propose(self.view) if (rule := self.acting_rule) and self.view else []

    def view_of(self, best_particle: Candidate, leader: Candidate, best: Candidate) -> SwarmView:
        return SwarmView(
            self.moves, self.cost(self.fitness), self.blocks(), best_particle, leader, best, self.positions,
            self.memory, self.shard, self._key, self.rule_state, self._mean, self._replace,
            partial(self.world.gather_rows, shard=self.shard), peers=self._peers, settings=self.space.settings,
        )  # fmt: skip

    @torch.no_grad()
    def agree(self, proposals: list[Candidate], scheduled: bool) -> None:
        """Take the scored proposals, and settle the leader and the best."""
        if (view := self.view) is None:
            return
        view.proposals, champion = proposals, self.champion
        champion.leader = view.leader = fittest(view.best_particle, *(proposals if self.admits_proposals else ()))
        view.best = fittest(view.best, view.leader)
        if scheduled:
            champion.best = view.best
        if scheduled and self.unbegun and (rule := self.acting_rule):
            self.unbegun = False
            rule.begin(view)

    @torch.no_grad()
    def move(self) -> None:
        """Restart the dead, and apply the rule."""
        dead = self.fitness.isnan()
        self.restarts, self.dead = self.restarts + self.dead, 0
        if self.view is None:
            rank_zero_warn(f"All particles of {self.name!r} died; they restart from its best so far.")
            self._revive_all()
        elif self.is_here:
            self._replace(dead)
            if rule := self.acting_rule:
                if not type(rule).__module__.startswith(FRAMEWORKS):  # ours explore, or say so themselves
                    warn_if_stuck(self.view, f"{type(rule).__name__}, unless it explores,")
                rule.move(self.view)
        self.moves += 1

    @property
    def leading_row(self) -> int:
        """That of the fittest particle, in the group."""
        return self.shard.first_index + self.leading - self.group.shard.first_index

    @property
    def acting_rule(self) -> SwarmRule | None:
        """The user's rule or, in a search, what that stands for."""
        if not self.space.search:
            return self.rule
        trains_several = self._gradient and self.shard.total > 1
        can_average = trains_several and self.admits_proposals and not self.trained.isdisjoint(self._operational())
        return for_search(self.rule, self._interval, can_average)

    @property
    def admits_proposals(self) -> bool:
        """Whether a point that no particle has been at may lead. It would break what the model's own code maintains."""
        return not self.scorer.reads_optimizer and self.group.edited_by_model.isdisjoint(self._operational())

    def recheck(self, scheduled: bool) -> None:
        """An older best may owe its lead to a fitness that has changed since, as an annealed loss does."""
        champion, best, leader = self.champion, self._on_device(self.champion.best), self.champion.leader
        if (
            not self.is_here
            or best is None
            or leader is None
            or best.cost >= leader.cost
            or self.scorer.reads_optimizer
        ):
            return
        settings, buffers = self._common_settings(best, leader)
        (again,) = self.scored([replace(best, tensors=best.tensors | buffers, attributes=best.attributes | settings)])
        relative = 10 * tolerance(str(self.particles.trainer.precision), self.world.device)
        if math.isclose(again.cost, best.cost, rel_tol=relative, abs_tol=1e-6):
            return
        setattr(champion, "best" if scheduled else "verdict", fittest(leader, again))
        if not self._drifts:
            self._drifts, cause = (
                True,
                ", ".join(f"self.{path}" for path in (*settings, *buffers)) or "the epoch or step",
            )
            rank_zero_warn(
                f"The fitness of {self.name!r}, {self.scorer.fitness.describe()}, changes during the fit, perhaps with "
                f"{cause}. The best so far is scored again before each validation and at the end, so best_fitness can "
                "get worse. To compare all models of the fit, pass a fitness that does not change."
            )

    def cost(self, fitness: Tensor) -> Tensor:
        """Signed so that lower is better, with all that is not finite last."""
        return (self.sign * fitness).nan_to_num(*[torch.inf] * 3)

    def blocks(self) -> list[Block]:
        table, stacked, trained = self.main.table, self._stacked(), self.trained
        blocks = [
            Block(name, config, as_real(stacked[name]), name in trained)
            for name, config in zip(table.names, table.configs, strict=True)
            if config.operational and (name in trained or not self._gradient or not unconfigured(config))
        ]
        return [*blocks, Block(SEARCH, _UNIT_BOX, stacked[SEARCH], False)] if SEARCH in stacked else blocks

    def rescore(self) -> None:
        """An earlier best was measured on other batches or by another fitness, so its score no longer compares."""
        if (earlier := self.champion.result) is None or not self.is_here:
            return
        # Since then the configs may have changed which tensors a candidate holds. Missing ones are the main model's.
        named = named_tensors(self.main.module)
        tensors = {name: each.detach().clone() for name, each in named if name not in self.particles.frozen}
        if self.space.search:
            tensors[SEARCH] = torch.full((len(self.space.search),), 0.5, device=self.world.device)
        for name, own in tensors.items():
            if name in earlier.tensors and earlier.tensors[name].shape == own.shape:
                tensors[name] = earlier.tensors[name].to(own)
        vars(self.champion).update(vars(Champion(self.scored([replace(earlier, tensors=tensors)])[0])))

    def forget(self) -> None:
        """Drop what the rule keeps. It begins again at the next scheduled scoring."""
        self.rule_state.clear()
        self.memory.clear()
        self.unbegun = True

    def read(self, row: int, accumulating: bool = False) -> dict[str, Any]:
        """One local particle, with its rule state. Call this inside `Group.as_particles`."""
        rule = on_cpu({name: values[row] for name, values in self.rule_state.items()})
        return self.particles.read(self.rows.start + row, accumulating) | {"rule": rule}

    def write_rule_state(self, row: int, saved: Mapping[str, Tensor]) -> None:
        for name, value in saved.items():
            if name not in self.rule_state:
                self.rule_state[name] = value.new_zeros(len(self.shard.rows), *value.shape)
            self.rule_state[name][row] = value

    def _operational(self) -> list[str]:
        table = self.main.table
        return [name for name, config in zip(table.names, table.configs, strict=True) if config.operational]

    def _stacked(self) -> dict[str, Tensor]:
        return {name: stack[self.rows] for name, stack in self.particles.storage.stacked.items()}

    def scored(self, candidates: list[Candidate]) -> list[Candidate]:
        """The ranks share out the work."""
        if not candidates:
            return []
        ready = []
        for candidate in candidates:
            self.main.table.clamp(tensors := dict(candidate.tensors), in_place=False)
            ready.append(self._with_search(replace(candidate, tensors=tensors)))
        share = spread(len(ready), self.world.rank % self.world.size, self.world.size)
        own = ready[share.span]
        stacked = {name: torch.stack([each.tensors[name] for each in own]) for name in (own[0].tensors if own else ())}
        changes = [self.main.attributes_for(each.attributes) for each in own]
        together = self.group.together and len(own) > 1
        scores = self.scorer.score([self.main.module] * len(own), stacked, changes, together)
        costs = self.cost(self.world.gather_rows(scores, share)).tolist()
        return [replace(candidate, cost=cost) for candidate, cost in zip(ready, costs, strict=True)]

    def _particle(self, row: int, cost: float) -> Candidate:
        """One particle, on every rank. Whatever it has frozen by now, the rule leaves alone too."""

        def question(module: Any, optimization: Optimization) -> tuple[dict[str, Any], set[str]]:
            changes = attributes.changes(module, self.main.start())
            return attributes.without_modes(changes), optimization.trained_names(module)

        index = self.shard.first_index + row
        place = index - self.group.shard.first_index
        changes, self.trained = self.group.ask(place, question, self.world)
        tensors, trail = self.group.fetch(place, self.world), self._trail([row])
        return self._with_search(Candidate(tensors, f"particle {index}", cost, changes, {}, index, trail))

    def _trail(self, rows: Any) -> dict[str, Any]:
        if (trail := self.particles.trail) is None:
            return {}
        about = {"steps": list(trail.steps), "names": list(self.space.search), "ranges": self.space.signature}
        return about | {"positions": self._trails[rows].mean(0)}

    def _common_settings(self, best: Candidate, leader: Candidate) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The single numbers, in attributes and buffers, that all particles have changed alike since the best."""
        start, stacked = self.main.start(), self._stacked()
        old, new = ({**start, **each.attributes} for each in (best, leader))
        settings = {
            path: value
            for path, value in new.items()
            if (type(value) in attributes.SCALARS or (torch.is_tensor(value) and value.numel() == 1))
            and not attributes.same(value, old.get(path, ABSENT))
        }
        single = (name for name, each in self.main.module.named_buffers() if each.numel() == 1)
        buffers = {name: leader.tensors[name].to(self.world.device) for name in single}
        buffers = {name: each for name, each in buffers.items() if not attributes.same(each, best.tensors[name])}
        differing = {name for name, each in buffers.items() if (stacked[name] != each).any()}
        for module in self.particles.modules[self.rows][: 1 if self.group.together else None] if settings else ():
            own = attributes.values(module)
            differing |= {path for path, value in settings.items() if not attributes.same(own.get(path, ABSENT), value)}
        differing = differing.union(self.space.holders, *self.world.gather_objects(differing))
        return tuple({key: each[key] for key in each if key not in differing} for each in (settings, buffers))  # type: ignore[return-value]

    def _mean(self, mask: Tensor) -> Candidate:
        assert self.view is not None
        first, stacked = self.view.best_particle, self._stacked()
        if not mask.any():
            return first
        names = [*self.particles.storage.finite_names, *([SEARCH] if self.space.search else [])]
        means = self.world.mean([stacked[name] for name in names], mask[self.shard.span], self.shard.total)
        tensors = first.tensors | dict(zip(names, means, strict=True))
        return Candidate(tensors, "mean", math.inf, first.attributes, {}, first.particle, self._trail(mask))

    def _replace(self, mask: Tensor) -> None:
        assert self.view is not None
        if not mask.any():
            return
        row = int(self.view.cost.argmin())
        owner, state = self.shard.owner(row), None
        with self.group.as_particles():
            if owner == self.world.rank:
                state = on_cpu(self.read(row - self.shard.rows.start) | {"tensors": {}}, copy=True)
            saved = self.world.share_object(state, owner) | {"tensors": self.view.leader.tensors}
            for local in mask[self.shard.span].nonzero().flatten().tolist():
                self.particles.write(self.rows.start + local, saved, restart=True)
                self.write_rule_state(local, saved["rule"])

    def _revive_all(self) -> None:
        """All died while another island lives, so they start again from their best, with no optimizer state."""
        if (best := self._on_device(self.champion.best)) is None or not self.is_here:
            return
        with self.group.as_particles():
            for name, tensor in (self._stacked() | self.particles.storage.shared).items():
                tensor.copy_(best.tensors[name])
            for optimization in self.particles.optimizations[self.rows]:
                for optimizer in optimization.optimizers:
                    optimizer.state.clear()
        self.particles.nan_if_dead[self.rows] = 0
        self.forget()

    def _with_search(self, candidate: Candidate) -> Candidate:
        position = candidate.tensors.get(SEARCH)
        if candidate.trail and candidate.trail["ranges"] != self.space.signature:
            return candidate  # an earlier fit's best keeps the values with which it trained
        if not self.space.names or (position is None and self.space.search):
            return candidate
        changes = candidate.attributes | self.space.attributes(position)
        return replace(candidate, attributes=changes, hyperparameters=self.space.values(position))

    def _on_device(self, candidate: Candidate | None) -> Candidate | None:
        device = self.world.device
        if candidate is None or all(each.device == device for each in candidate.tensors.values()):
            return candidate
        return replace(candidate, tensors={name: each.to(device) for name, each in candidate.tensors.items()})
