"""Turns an island's particles into candidates, and scores candidates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_particles.fit.scores import IslandScores
from lightning_particles.fitness.scorer import Scorer
from lightning_particles.population.candidate import Candidate, Deferred, is_worth_deferring
from lightning_particles.population.shard import spread
from lightning_particles.population.storage import named_tensors
from lightning_particles.population.teams import Teams
from lightning_particles.population.world import World
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.packing import ABSENT
from lightning_particles.rules.view import SEARCH
from lightning_particles.runtime.graph import SCALARS
from lightning_particles.steps.group import Group

# Under folds, the standard deviation of the fitness goes with the logged numbers.
SPREAD = "fitness_std"


def score_particles(
    group: Group, scorer: Scorer, rows: slice = slice(None), weights: Mapping[str, Tensor] | None = None
) -> tuple[Tensor, dict[int, Exception]]:
    """The scorer's rows for teams of this rank, which are NaN for a dead one, and what they raised by global index.

    `weights` take the place of some of their own.
    """
    group.collect()
    particles, storage = group.particles, group.particles.storage
    modules, teams = storage.leads[rows], particles.teams[rows]
    tensors = {name: stack[rows] for name, stack in storage.stacked.items()} | dict(weights or {})
    tensors |= {name: tensor.expand(len(modules), *tensor.shape) for name, tensor in storage.shared.items()}
    searched = [particles.searched.attributes_of(row) for row in range(storage.count)[rows]]
    # One model runs faster by itself than under vmap. Lone particles keep the rounding that they have in a stack.
    together = group.together and not (particles.is_pooled and len(modules) == 1)
    table, errors = scorer.score(modules, tensors, searched, together, particles.differing)
    group.validation_step = scorer.edits
    table = table.where((particles.healthy()[rows] & table[:, 0].isfinite())[:, None], torch.nan)
    return table, {teams[row].index: error for row, error in errors.items()}


def cost_of(fitness: Tensor, sign: float) -> Tensor:
    """Signed so that lower is better, with all that is not finite last."""
    return (sign * fitness).nan_to_num(nan=torch.inf, posinf=torch.inf, neginf=torch.inf)


class Candidates:
    """Every method is collective over the island's `world`, and changes nothing."""

    def __init__(self, group: Group, shard: Teams, world: World, scorer: Scorer, sign: float) -> None:
        self._group, self._shard, self._world, self._scorer, self._sign = group, shard, world, scorer, sign
        self._rows = shard.within(group.shard)

    def of_particle(
        self, scores: IslandScores, row: int, cost: float, weights: Mapping[str, Tensor] | None = None
    ) -> tuple[Candidate, set[str]]:
        """One team, and the parameters that it trains. Whatever it has frozen, the rule leaves alone too.

        Large trained weights are fetched each time that they are read, since most of them never are. `weights` has
        this rank's rows of tensors that take the place of the teams' own.
        """

        def question(module: Any, optimization: Optimization) -> tuple[dict[str, Any], set[str]]:
            changes = attributes.changes(module, group.main.start())
            return attributes.without_modes(changes), optimization.trained_names(module)

        group, index = self._group, self._shard.index(row)
        changes, trained = group.ask(group.shard.row_of(index), question, self._world)
        storage, copies = group.particles.storage, partial(_copies, self._world, self._shard, row)
        stacks = {name: stack[self._rows] for name, stack in storage.stacked.items()} | dict(weights or {})
        large = {name: stack for name, stack in stacks.items() if name in trained and is_worth_deferring(stack)}
        tensors = copies({name: stack for name, stack in stacks.items() if name not in large})
        candidate = Candidate(
            tensors=tensors | {name: tensor.clone() for name, tensor in storage.shared.items()},
            label=f"particle {index}",
            cost=cost,
            attributes=changes,
            particle=index,
            trail=self._history(scores, [row]),
            step=scores.step,
            team=self._shard.bounds[row + 1] - self._shard.bounds[row],
            logged={name: column[row] for name, column in scores.logged.items()},
        )
        makers = {name: partial(lambda name: copies({name: large[name]})[name], name) for name in large}
        return self._with_values(candidate).deferring(makers), trained

    def of_average(self, scores: IslandScores, averages: Mapping[str, Tensor], table: Tensor) -> Candidate:
        """The best moving average. `averages` has this rank's rows, and `table` the scorer's rows of all."""
        row = int(scores.ranking_cost.argmin())
        candidate, _ = self.of_particle(scores, row, float(scores.ranking_cost[row]), averages)
        return replace(candidate, label="moving average", logged=self.by_name(table[row]))

    def mean(self, scores: IslandScores, mask: Tensor) -> Candidate:
        """The mean of the particles in the mask. All that has no mean is the best particle's."""
        first, storage = scores.best_particle, self._group.particles.storage
        assert first is not None
        if not mask.any():
            return self.kept(first)
        names = [*storage.finite_names, *([SEARCH] if self._group.space.search else [])]
        stacks = [storage.stacked[name][self._rows] for name in names]
        means = self._world.means(stacks, self._shard.owned(mask[self._shard.span]), self._shard.total)
        tensors = {name: mean.to(self._group.home) for name, mean in zip(names, means, strict=True)}
        tensors |= {name: first.tensors[name] for name in first.tensors if name not in tensors}
        return Candidate(tensors, "mean", math.inf, first.attributes, {}, first.particle, self._history(scores, mask))

    def scored(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Each within its bounds and with its cost. The ranks share out the work."""
        if not candidates:
            return []
        main, ready = self._group.main, []
        with_bounds = [name for name, config in zip(main.table.names, main.table.configs, strict=True) if config.bounds]
        for candidate in candidates:
            bounded = {name: candidate.tensors[name] for name in with_bounds if name in candidate.tensors}
            main.table.clamp(bounded, in_place=False)
            ready.append(self._with_values(replace(candidate, tensors=candidate.tensors | bounded)))
        share = spread(len(ready), self._world.position, self._world.size)
        own = ready[share.span]
        together = self._group.together and len(own) > 1
        size = (self._scorer.chunk_size or len(own)) if together else 1
        chunks = [own[start : start + size] for start in range(0, len(own), size)] or [[]]
        table = torch.cat([self._table(chunk, together) for chunk in chunks])
        return [
            replace(candidate, cost=float(cost_of(row[0], self._sign)), logged=self.by_name(row))
            for candidate, row in zip(ready, self._world.gather_rows(table, share), strict=True)
        ]

    def from_earlier_fit(self, earlier: Candidate) -> Candidate:
        """Scored anew. The configs may have changed which tensors a candidate holds; the main model fills the gaps."""
        group = self._group
        named = named_tensors(group.main.module)
        tensors = {name: each.detach().clone() for name, each in named if name not in group.particles.frozen}
        if group.space.search:
            tensors[SEARCH] = torch.full((len(group.space.search),), 0.5, device=self._world.device)
        for name, own in tensors.items():
            if name in earlier.tensors and earlier.tensors[name].shape == own.shape:
                tensors[name] = earlier.tensors[name].to(own)
        return self.scored([replace(earlier, tensors=tensors)])[0]

    def scored_as_now(self, best: Candidate, leader: Candidate) -> tuple[Candidate, list[str]]:
        """An older best, scored with the single numbers that all particles have changed alike since, and their paths.

        Such a number, in an attribute or a buffer, may be the weight of an annealed loss.
        """
        group, start = self._group, self._group.main.start()
        old, new = {**start, **best.attributes}, {**start, **leader.attributes}
        numbers = {
            path: value
            for path, value in new.items()
            if _is_single(value) and not attributes.same(value, old.get(path, ABSENT))
        }
        single = [name for name, each in group.main.module.named_buffers() if each.numel() == 1]
        buffers = {name: leader.tensors[name].to(self._world.device) for name in single}
        buffers = {
            name: each for name, each in buffers.items() if not attributes.same(each, best.tensors[name].to(each))
        }
        differing = self._differing(numbers, buffers)
        numbers = {path: value for path, value in numbers.items() if path not in differing}
        buffers = {name: each for name, each in buffers.items() if name not in differing}
        changed = replace(best, tensors=best.tensors | buffers, attributes=best.attributes | numbers)
        return self.scored([changed])[0], [*numbers, *buffers]

    def kept(self, candidate: Any) -> Any:
        """The candidate, or None, with all its tensors made and in the place where the group keeps those."""
        return candidate and candidate.on(self._group.home)

    def _table(self, candidates: Sequence[Candidate], together: bool) -> Tensor:
        def stack(name: str) -> Tensor:
            rows = [each.tensors[name].to(self._world.device) for each in candidates]
            return torch.stack(rows) if len(rows) > 1 else rows[0].contiguous()[None]

        main = self._group.main
        stacked = Deferred({name: partial(stack, name) for each in candidates[:1] for name in each.tensors})
        changes = [main.attributes_for(each.attributes) for each in candidates]
        differing = [
            path
            for path in self._group.records
            for own in changes[1:]
            if not attributes.same(own.get(path), changes[0].get(path))
        ]
        return self._scorer.score([main.module] * len(candidates), stacked, changes, together, differing)[0]

    def by_name(self, numbers: Tensor) -> dict[str, Any]:
        """All but the fitness, of one of the scorer's rows or of their columns. A mean over folds has one more."""
        return dict(zip((*self._scorer.fitness.logged, SPREAD), numbers[1:].tolist(), strict=False))

    def _differing(self, numbers: dict[str, Any], buffers: dict[str, Tensor]) -> set[str]:
        """The searched attributes, and those of these that some particle has otherwise."""
        group, particles = self._group, self._group.particles
        found = {name for name, each in buffers.items() if (particles.storage.stacked[name][self._rows] != each).any()}
        if numbers:
            for row in group.distinct_rows(self._rows):
                own = attributes.values(particles.modules[row])
                found |= {path for path, value in numbers.items() if not attributes.same(own.get(path, ABSENT), value)}
        return found.union(group.space.holders, *self._world.gather_objects(found))

    def _history(self, scores: IslandScores, rows: Any) -> dict[str, Any]:
        history, space = self._group.particles.history, self._group.space
        if history is None:
            return {}
        about = {"steps": list(history.steps), "names": list(space.search), "ranges": space.signature}
        return about | {"positions": scores.histories[rows].mean(0)}

    def _with_values(self, candidate: Candidate) -> Candidate:
        space, position = self._group.space, candidate.tensors.get(SEARCH)
        if candidate.trail and candidate.trail["ranges"] != space.signature:
            return candidate  # an earlier fit's best keeps the values with which it trained
        if not space.names or (position is None and space.search):
            return candidate
        changes = candidate.attributes | space.attributes(position)
        tensors = candidate.tensors | space.buffers(position, candidate.tensors)
        return replace(candidate, tensors=tensors, attributes=changes, hyperparameters=space.values(position))


def _copies(world: World, shard: Teams, row: int, stacks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One row of the island on every rank, given this rank's rows."""
    tensors = {name: stack.new_empty(stack.shape[1:]) for name, stack in stacks.items()}
    if shard.owner(row) == world.rank:
        for name, stack in stacks.items():
            tensors[name].copy_(stack[row - shard.rows.start])
    world.share(list(tensors.values()), shard.owner(row))
    return tensors


def _is_single(value: Any) -> bool:
    return type(value) in SCALARS or (torch.is_tensor(value) and value.numel() == 1)
