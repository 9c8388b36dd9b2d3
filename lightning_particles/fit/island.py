"""The particles that one rule moves toward one best."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_particles.fit.candidates import Candidates, cost_of
from lightning_particles.fit.result import IslandResult
from lightning_particles.fit.scores import IslandScores
from lightning_particles.fit.settings import Settings
from lightning_particles.fitness.scorer import Scorer
from lightning_particles.particles.config import ParamConfig
from lightning_particles.population.keys import derive
from lightning_particles.population.roles import unconfigured
from lightning_particles.population.teams import Teams
from lightning_particles.population.world import as_real
from lightning_particles.rules.base import SwarmRule
from lightning_particles.rules.default_search import for_search
from lightning_particles.rules.plateau import warn_if_stuck
from lightning_particles.rules.view import AVERAGE, SEARCH, UNSCALED, Block, Clock, SwarmView
from lightning_particles.runtime.code import FRAMEWORKS
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.steps.group import Group

_STATISTICS = ("running_mean", "running_var")
_UNIT_BOX = ParamConfig(bounds=(0.0, 1.0))


class Island:
    """A range of a group's particles, in which a row is a team. Every rank calls every method that changes it.

    Attributes:
        rows: Where this rank's part of it is in the group.
        owner_rank: The rank that holds all of it, if its species has other islands. That rank works alone, and
            `fit/exchange.py` tells the others.
        world: The ranks that work on it.
        scores: Those that it last accepted; None in a resumed fit that has not scored yet.
        view: What the rule sees of them, or None if no particle was alive.
        leading: The row of the best particle in them.
        dead: How many were dead in them, and have not been restarted yet.
        trained: The parameters that its best particle trains.
        moves: The swarm steps so far.
        restarts: The dead particles restarted so far.
        rate_factor: What the rule has multiplied the searched rates by, if anything.
        rule_state: What the rule keeps for each local team.
        memory: What the rule keeps for the island.
    """

    def __init__(self, group: Group, shard: Teams, scorer: Scorer, result: IslandResult, settings: Settings) -> None:
        self.group, self.shard, self.scorer, self.result = group, shard, scorer, result
        self.name, self.main, self.space = result.name, group.main, group.space
        self.rule, self.sign = settings.rule[result.species], settings.sign
        self.rows = shard.within(group.shard)
        is_within_one_rank = shard.owner(0) == shard.members.owner(shard.members.total - 1)
        works_alone = group.world.size > 1 and result.name != result.species and is_within_one_rank
        self.owner_rank = shard.owner(0) if works_alone else None
        self.world = group.world.among([shard.owner(0)]) if works_alone else group.world
        self.candidates = Candidates(group, shard, self.world, scorer, self.sign)
        self.scores: IslandScores | None = None
        self.view: SwarmView | None = None
        self.leading = self.dead = self.moves = self.restarts = 0
        self.trained = self.main.optimization.trained_names(self.main.module)
        self.rate_factor: float | None = None
        self.rule_state: dict[str, Tensor] = {}
        self.memory: dict[str, Tensor] = {}
        self.settings = settings
        self._key = derive(group.particles.seed, "rule", shard.first_index)
        self._rule_has_begun = True

    @property
    def is_here(self) -> bool:
        return self.world.is_member

    @property
    def fitness(self) -> Tensor:
        if self.scores is None:
            return torch.full((self.shard.total,), torch.nan, dtype=torch.float64)
        return self.scores.fitness

    @property
    def leading_row(self) -> int:
        """That of the best particle, in the group."""
        return self.first_row + self.leading

    @property
    def first_row(self) -> int:
        return self.group.shard.row_of(self.shard.first_index)

    @property
    def admits_proposals(self) -> bool:
        """Whether a point that no particle has been at may lead. It would break what the model's own code maintains."""
        return not self.scorer.reads_optimizer and self.group.edited_by_model.isdisjoint(self._operational())

    @property
    def has_stock_rule(self) -> bool:
        return self.rule is None or type(self.rule).__module__.startswith(FRAMEWORKS)

    @property
    def is_exact(self) -> bool:
        """Whether its averages are summed in fixed point. That costs little within a rank, and much between ranks."""
        return self.group.particles.reduction == "exact" or self.world.size == 1

    def cost(self, fitness: Tensor) -> Tensor:
        return cost_of(fitness, self.sign)

    def acting_rule(self, trained: set[str]) -> SwarmRule | None:
        """The user's rule or, in a search, what that stands for."""
        if not self.space.search:
            return self.rule
        trains_several = self.settings.gradient and self.shard.total > 1
        can_average = trains_several and self.admits_proposals and not trained.isdisjoint(self._operational())
        return for_search(self.rule, self.settings.every_n_steps or 0, can_average)

    def view_of(self, scores: IslandScores) -> SwarmView | None:
        if scores.best_particle is None or scores.leader is None or scores.best is None:
            return None
        return SwarmView(
            step=self.moves,
            cost=scores.cost,
            blocks=self.blocks(scores.trained),
            best_particle=scores.best_particle,
            leader=scores.leader,
            best=scores.best,
            searched=scores.positions,
            memory=self.memory,
            proposals=list(scores.proposals),
            peers=list(scores.peers),
            settings=self.space.settings,
            _shard=self.shard,
            _key=self._key,
            _state=self.rule_state,
            _mean=partial(self.candidates.mean, replace(scores, proposals=())),
            _replace=self._replace,
            _gather=partial(self.world.gather_rows, shard=self.shard),
            _on_host=self.group.home != self.world.device,
        )

    def blocks(self, trained: set[str]) -> list[Block]:
        """What a rule may move."""
        table, stacks, blocks = self.main.table, self.stacks(), []
        for name, config in zip(table.names, table.configs, strict=True):
            is_frozen = self.settings.gradient and name not in trained and unconfigured(config)
            if config.operational and not is_frozen:
                blocks.append(Block(name, config, as_real(stacks[name]), name in trained))
        if SEARCH in stacks:
            blocks.append(Block(SEARCH, _UNIT_BOX, stacks[SEARCH], False))
        return blocks

    # A swarm step

    def write_result(self, scores: IslandScores, scheduled: bool, result: IslandResult) -> None:
        """Write a scoring into a result. Only a scheduled one may steer the fit."""
        best = scores.best if scheduled else result.bests.best
        result.bests = replace(result.bests, best=best, leader=scores.leader, override=None)
        if self.shard.is_pooled:
            scores = scores.of([row for row, size in enumerate(self.shard.sizes) for _ in range(size)])
        result.scores = {
            "first": self.shard.first_index,
            "fitness": scores.fitness,
            "values": scores.values,
            "step": scores.step,
            "teams": [self.shard.index(row) for row in range(self.shard.total)],
            "parents": result.parents,
            "logged": scores.logged,
        }
        if scheduled:
            result.ranking = scores.fitness

    @torch.no_grad()
    def accept(self, scores: IslandScores, scheduled: bool) -> None:
        self.write_result(scores, scheduled, self.result)
        self.scores, self.view = replace(scores, proposals=()), self.view_of(scores)
        self.leading, self.trained = scores.leading, scores.trained
        self.dead = int(scores.fitness.isnan().sum())
        rule = self.acting_rule(self.trained)
        if scheduled and self.view and rule and not self._rule_has_begun:
            self._rule_has_begun = True
            if self.is_here:
                rule.begin(self.view)

    @torch.no_grad()
    def restart_dead(self) -> None:
        self.restarts += self.dead
        self.dead = 0
        if self.view is None:
            rank_zero_warn(f"All particles of {self.name!r} died; they restart from its best so far.")
            self._revive_all()
        elif self.is_here:
            self._replace(self.fitness.isnan())

    @torch.no_grad()
    def move(self) -> None:
        rule = self.acting_rule(self.trained)
        if rule and self.view and self.is_here:
            if not self.has_stock_rule:  # ours explore, or say so themselves
                warn_if_stuck(self.view, f"{type(rule).__name__}, unless it explores,")
            rule.move(self.view)
            self.view._put_away(*(name for name in self.rule_state if not name.startswith(AVERAGE)))
        self.moves += 1

    def drop_candidates(self) -> None:
        """The rule is done with their weights. The result keeps those of the leader and the best."""
        if self.scores is not None:
            self.scores = self.scores.without_weights()
            self.view = self.view_of(self.scores)

    def between_steps(self, clock: Clock) -> bool:
        """Let the rule act after a batch. Return whether it changed the particles."""
        rule = self.acting_rule(self.trained)
        return rule is not None and rule.between_steps(self, clock)

    def schedule(self, clock: Clock) -> bool:
        """Let the rule set the searched values for the next batch. Return whether it changed them."""
        return self.rule is not None and self.rule.schedule(self, clock)

    def survivors(self) -> list[int] | None:
        """The teams that the others are to join, if any. The dead have been restarted as copies of the best."""
        if self.rule is None or self.scores is None:
            return None
        return self.rule.survivors(self.scores.ranking_cost)

    def set_teams(self, shard: Teams, sources: Sequence[int]) -> None:
        """Each new team takes over from the one in that row. Every one must be written afterwards."""
        self._inherit_parents(sources, shard)
        self.shard, self.rows = shard, shard.within(self.group.shard)
        self.result.teams = shard.total
        self.candidates = Candidates(self.group, shard, self.world, self.scorer, self.sign)
        self.rule_state.clear()
        self.leading = 0
        if self.scores is not None:
            self.scores = self.scores.of(sources)
            self.view, self.leading = self.view_of(self.scores), self.scores.leading

    def restart_rule(self, same_values: bool = False) -> None:
        """Drop what the rule keeps. It begins again at the next scheduled scoring.

        With `same_values` the teams go on with their searched values, which a schedule must not scale a second time.
        """
        is_scaled = same_values and self.rate_factor not in (None, 1.0)
        kept = {name: each for name, each in self.rule_state.items() if is_scaled and name == UNSCALED}
        self.rule_state.clear()
        self.rule_state.update(kept)
        self.memory.clear()
        self.rate_factor = None
        self._rule_has_begun = False

    # What a rule may use between swarm steps

    def stacks(self) -> dict[str, Tensor]:
        """Views of this rank's rows of the storage."""
        return {name: stack[self.rows] for name, stack in self.group.particles.storage.stacked.items()}

    def current_stacks(self) -> dict[str, Tensor]:
        self.group.collect()
        return self.stacks()

    def averaged_names(self, trained: set[str]) -> list[str]:
        """The trained weights that the rule may move, and the statistics of norm layers, which must suit those."""
        statistics = [name for name in self.group.particles.storage.finite_names if name.endswith(_STATISTICS)]
        return [name for name in self._operational() if name in trained] + statistics

    def moving_averages(self, trained: set[str]) -> dict[str, Tensor]:
        """Those of the weights that the rule keeps one of. Before the first step they are the weights."""
        stacks = self.stacks()
        names = self.averaged_names(trained)
        return {name: self.rule_state.get(AVERAGE + name, stacks[name]).to(self.world.device) for name in names}

    def optimizer_settings(self) -> dict[str, Any]:
        return self.group.shown.settings()[0]

    def nan_if_dead(self) -> Tensor:
        return self.group.particles.nan_if_dead[self.rows]

    def trained_by_rows(self) -> Iterator[tuple[slice, set[str]]]:
        """The parameters that some of the local rows train now. The model may have frozen others since a scoring."""
        particles, distinct = self.group.particles, self.group.distinct_rows(self.rows)
        for place, row in enumerate(distinct):
            rows = slice(None) if len(distinct) == 1 else slice(place, place + 1)
            yield rows, particles.optimizations[row].trained_names(particles.modules[row])

    def keep_in_bounds(self) -> None:
        self.group.particles.keep_in_bounds()

    # Saving and loading

    def read(self, row: int, accumulating: bool = False) -> dict[str, Any]:
        """The lead of one local team, with the team's rule state. Call this inside `Group.as_particles`."""
        particles = self.group.particles
        rule = on_cpu({name: values[row] for name, values in self.rule_state.items()})
        return particles.read(particles.teams[self.rows.start + row].rows.start, accumulating) | {"rule": rule}

    def write(self, row: int, saved: Mapping[str, Any]) -> None:
        """Make every member of one local team a copy of what `read` gave."""
        particles = self.group.particles
        for member in particles.teams[self.rows.start + row].rows:
            particles.write(member, saved, restart=True)
        self.write_rule_state(row, saved["rule"])

    def write_rule_state(self, row: int, saved: Mapping[str, Tensor]) -> None:
        for name, value in saved.items():
            if name not in self.rule_state:
                self.rule_state[name] = value.new_zeros(len(self.shard.rows), *value.shape)
            self.rule_state[name][row] = value

    def state_dict(self) -> dict[str, Any]:
        return {
            "moves": self.moves,
            "restarts": self.restarts,
            "leading": self.leading,
            "unbegun": not self._rule_has_begun,
            "memory": dict(self.memory),
            "teams": self.shard.total,
            "rate_factor": self.rate_factor,
        }

    def load_counts(self, saved: Mapping[str, Any]) -> None:
        self.moves, self.restarts = saved["moves"], saved["restarts"]

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.load_counts(saved)
        self.leading, self._rule_has_begun = saved["leading"], not saved["unbegun"]
        self.rate_factor = saved.get("rate_factor")
        if self.is_here:
            home = self.group.home if self.has_stock_rule else self.world.device
            for name, each in saved["memory"].items():  # a rule keeps on the CPU what MPS has no dtype for
                fits = each.dtype != torch.float64 or self.world.device.type != "mps"
                self.memory[name] = each.to(home if fits else "cpu", copy=True)

    def _operational(self) -> list[str]:
        table = self.main.table
        return [name for name, config in zip(table.names, table.configs, strict=True) if config.operational]

    def _inherit_parents(self, sources: Sequence[int], shard: Teams) -> None:
        """Each team of that shard is about to become a copy of the present team in that row."""
        if parents := self.result.parents:
            pairs = zip(sources, shard.sizes, strict=True)
            self.result.parents = [parents[self.shard.bounds[row]] for row, size in pairs for _ in range(size)]

    def _replace(self, mask: Tensor) -> None:
        """Make these particles copies of the leader, with all else from the best particle."""
        assert self.view is not None
        if not mask.any():
            return
        self._inherit_parents(torch.arange(len(mask)).masked_fill(mask.cpu(), self.leading).tolist(), self.shard)
        owner = self.shard.owner(self.leading)
        state: Any = None
        with self.group.as_particles():
            if owner == self.world.rank:
                state = self.read(self.leading - self.shard.rows.start) | {"tensors": {}}
                if mask[self.leading]:  # it would be written while it is read
                    state = on_cpu(state, copy=True)
            receivers = {rank for row in mask.nonzero().flatten().tolist() for rank in self.shard.holders(row)}
            saved = self.world.send(state, owner, sorted(receivers))
            for row in mask[self.shard.span].nonzero().flatten().tolist():
                self.write(row, saved | {"tensors": self.view.leader.tensors})

    def _revive_all(self) -> None:
        """All died while another island lives, so they start again from their best, with no optimizer state."""
        best, particles = self.result.bests.best, self.group.particles
        if best is None:
            return
        self.restart_rule()
        if not self.is_here:
            return
        with self.group.as_particles():
            for name, tensor in (self.stacks() | particles.storage.shared).items():
                tensor.copy_(best.tensors[name])
            for lead in particles.leads[self.rows]:
                for optimizer in particles.optimizations[lead].optimizers:
                    optimizer.state.clear()
            for team in particles.teams[self.rows]:
                for member in team.rows:  # a validation may come in the middle of an accumulation
                    particles.modules[member].zero_grad()
        particles.nan_if_dead[self.rows] = 0
        for scale in particles.loss_scales[self.rows]:
            scale.load(None)
