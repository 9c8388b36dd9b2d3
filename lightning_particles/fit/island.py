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
from lightning_particles.population.roles import unconfigured
from lightning_particles.population.shard import Shard, spread
from lightning_particles.population.storage import named_tensors
from lightning_particles.population.world import as_real
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.packing import ABSENT
from lightning_particles.rules.plateau import warn_if_stuck
from lightning_particles.rules.view import SEARCH, Block, SwarmView
from lightning_particles.runtime.code import FRAMEWORKS
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.steps.probe import tolerance
from lightning_particles.steps.stepper import Stepper

_UNIT_BOX = ParamConfig(bounds=(0.0, 1.0))


class Island:
    """A range of a group's particles. Every method that agrees, moves or restarts is collective.

    Attributes:
        rows: Where this rank's part of it is in the group.
        fitness: Every particle's fitness at the latest scoring; NaN for a dead one.
        view: What the rule sees after that scoring, or None if no particle was alive.
        leading: The row of the fittest particle at that scoring.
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
        self.leading = self.moves = self.restarts = 0
        self.dead = 0  # at that scoring, and not restarted yet
        self._trained, self._drifts = self.face.optimization.trained_names(self.face.module), False
        self._gradient, self.unbegun = settings.gradient, False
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
        return scores.where(group.healthy()[rows] & scores.isfinite(), torch.nan)

    @torch.no_grad()
    def agree(self, own: Tensor, scheduled: bool) -> None:
        """Agree on everyone's fitness, on the rule's proposals, on the leader and on the best."""
        self.fitness = self.world.gather_rows(own, self.shard)
        cost, champion = self.cost(self.fitness), self.champion
        self.dead, champion.verdict = int(self.fitness.isnan().sum()), None
        if self.dead:
            errors = {self.shard.indices[row]: error for row, error in self.scorer.errors.items()}
            self.stepper.faults.agree(errors, bool(own.isfinite().any()), self.group.trainer.current_epoch)
        if not cost.isfinite().any():
            self.view = champion.leader = None
            return
        self.leading = int(cost.argmin())
        first = self._particle(self.leading, float(cost.min()))
        best = fittest(self._on_device(champion.best), first)
        positions = self.world.gather_rows(self._stacked()[SEARCH], self.shard).unbind(1) if self.space.search else ()
        self.view = view = SwarmView(
            self.moves, cost, self.blocks(), first, first, best, dict(zip(self.space.search, positions, strict=True)),
            self.memory, self.shard, self._key, self.rule_state, self._mean, self._replace,
        )  # fmt: skip
        view.proposals = self._scored(self.rule.propose(view) if self.rule else [])
        champion.leader = view.leader = fittest(first, *(view.proposals if self.admits_proposals else ()))
        view.best = fittest(best, view.leader)
        if scheduled:
            champion.best = view.best
        if scheduled and self.rule and self.unbegun:
            self.unbegun = False
            self.rule.begin(view)

    @torch.no_grad()
    def move(self) -> None:
        """Restart the dead, and apply the rule."""
        dead = self.fitness.isnan()
        self.restarts, self.dead = self.restarts + self.dead, 0
        if self.view is None:
            rank_zero_warn(f"All particles of {self.name!r} died; they restart from that species' best so far.")
            self._revive_all()
        else:
            self._replace(dead)
            if self.rule:
                if not type(self.rule).__module__.startswith(FRAMEWORKS):  # ours explore, or say so themselves
                    warn_if_stuck(self.view, f"{type(self.rule).__name__}, unless it explores,")
                self.rule.move(self.view)
        self.moves += 1

    @property
    def admits_proposals(self) -> bool:
        """Whether a point that no particle has been at may lead. It would break what the model's own code maintains."""
        table, maintained = self.face.table, self.stepper.maintained
        moved = (name for name, config in zip(table.names, table.configs, strict=True) if config.operational)
        return not self.scorer.reads_optimizer and not any(name in maintained for name in moved)

    def recheck(self, scheduled: bool) -> None:
        """An older best may owe its lead to a fitness that has changed since, as an annealed loss does."""
        champion, best, leader = self.champion, self._on_device(self.champion.best), self.champion.leader
        if best is None or leader is None or best.cost >= leader.cost or self.scorer.reads_optimizer:
            return
        settings, buffers = self._common_settings(best, leader)
        (again,) = self._scored([replace(best, tensors=best.tensors | buffers, attributes=best.attributes | settings)])
        relative = 10 * tolerance(str(self.group.trainer.precision), self.world.device)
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
        table, stacked, trained = self.face.table, self._stacked(), self._trained
        blocks = [
            Block(name, config, as_real(stacked[name]), name in trained)
            for name, config in zip(table.names, table.configs, strict=True)
            if config.operational and (name in trained or not self._gradient or not unconfigured(config))
        ]
        return [*blocks, Block(SEARCH, _UNIT_BOX, stacked[SEARCH], False)] if SEARCH in stacked else blocks

    def rescore(self) -> None:
        """An earlier best was measured on other batches or by another fitness, so its score no longer compares."""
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
        vars(self.champion).update(vars(Champion(self._scored([replace(earlier, tensors=tensors)])[0])))

    def forget(self) -> None:
        """Drop what the rule keeps. It begins again at the next scheduled scoring."""
        self.rule_state.clear()
        self.memory.clear()
        self.unbegun = True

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
        """One particle, on every rank. Whatever it has frozen by now, the rule leaves alone too."""

        def question(module: Any, optimization: Optimization) -> tuple[dict[str, Any], set[str]]:
            changes = attributes.changes(module, self.face.start())
            return attributes.without_modes(changes), optimization.trained_names(module)

        index = self.shard.first_index + row
        row = index - self.stepper.shard.first_index
        changes, self._trained = self.stepper.ask(row, question)
        return self._with_search(Candidate(self.stepper.fetch(row), f"particle {index}", cost, changes))

    def _common_settings(self, best: Candidate, leader: Candidate) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The single numbers, in attributes and buffers, that all particles have changed alike since the best."""
        start, stacked = self.face.start(), self._stacked()
        old, new = ({**start, **each.attributes} for each in (best, leader))
        settings = {
            path: value
            for path, value in new.items()
            if (type(value) in attributes.SCALARS or (torch.is_tensor(value) and value.numel() == 1))
            and not attributes.same(value, old.get(path, ABSENT))
        }
        single = (name for name, each in self.face.module.named_buffers() if each.numel() == 1)
        buffers = {name: leader.tensors[name].to(self.world.device) for name in single}
        buffers = {name: each for name, each in buffers.items() if not attributes.same(each, best.tensors[name])}
        differing = {name for name, each in buffers.items() if (stacked[name] != each).any()}
        for module in self.group.modules[self.rows][: 1 if self.stepper.together else None] if settings else ():
            own = attributes.values(module)
            differing |= {path for path, value in settings.items() if not attributes.same(own.get(path, ABSENT), value)}
        differing = differing.union(self.group.tuning.attributes, *self.world.gather_objects(differing))
        return tuple({key: each[key] for key in each if key not in differing} for each in (settings, buffers))  # type: ignore[return-value]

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
                self.group.write(self.rows.start + local, saved, restart=True)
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
        self.forget()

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
