"""Scores the particles of all islands, and then their rules' proposals. The order is that of the collectives."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from lightning_particles.fit import exchange, fold_means
from lightning_particles.fit.candidates import score_particles
from lightning_particles.fit.evaluated import as_evaluated
from lightning_particles.fit.island import Island
from lightning_particles.fit.result import fittest
from lightning_particles.fit.scores import IslandScores
from lightning_particles.population.candidate import Candidate
from lightning_particles.rules.view import AVERAGE, SEARCH
from lightning_particles.steps.group import Group

Scores = dict[Island, IslandScores]


@torch.no_grad()
def score(islands: Sequence[Island]) -> Scores:
    """No particle, rule or result changes. This is collective."""
    groups = list(dict.fromkeys(island.group for island in islands))
    with as_evaluated(groups):
        return _score(islands, groups)


def _score(islands: Sequence[Island], groups: Sequence[Group]) -> Scores:
    for group in groups:
        group.agree_on_deaths()
    local = _local_tables(islands)
    for group in groups:
        group.particles.check_storage()
        group.execution.agree()
    whole = {island: _whole_table(island, *local[island]) for island in islands}
    tables = fold_means.mean_tables(whole)
    scores = {island: _scores_of(island, tables[island]) for island in islands}
    proposals = {}
    for _, members in groupby(islands, lambda island: island.result.species):
        species = list(members)
        peers = tuple((scores[each].cost, scores[each].positions) for each in species if not each.result.fold)
        for island in species:
            scores[island] = _with_best_particle(island, replace(scores[island], peers=peers))
            proposals[island] = _proposals(island, scores[island])
    # The proposals of islands that share a scorer and a world are scored as one stack.
    for _, members in groupby(islands, lambda island: (island.scorer, island.owner_rank)):
        alike = list(members)
        scored = iter(alike[0].candidates.scored([each for island in alike for each in proposals[island]]))
        proposals |= {island: [next(scored) for _ in proposals[island]] for island in alike}
    for island, own in fold_means.mean_candidates(proposals).items():
        scores[island] = _with_proposals(island, scores[island], own)
    averaged = {each: _scored_averages(each, scores[each], whole[each]) for each in islands if _has_averages(each)}
    for island, table in fold_means.mean_tables(averaged).items():
        scores[island] = _with_averages(island, scores[island], table)
    return exchange.shared_scores({island: _with_leader_kept(island, own) for island, own in scores.items()})


def _local_tables(islands: Sequence[Island]) -> dict[Island, tuple[Tensor, Mapping[int, Exception]]]:
    """The scorer's rows for this rank's teams, and what they raised. Islands that share a scorer are one stack."""
    found: dict[Island, tuple[Tensor, Mapping[int, Exception]]] = {}
    for scorer, members in groupby(islands, lambda island: island.scorer):
        alike = list(members)
        if len(alike) == 1:
            found[alike[0]] = score_particles(alike[0].group, scorer, alike[0].rows)
        else:
            table, errors = score_particles(alike[0].group, scorer)
            found |= {island: (table[island.rows], errors) for island in alike}
    return found


def _whole_table(island: Island, own: Tensor, errors: Mapping[int, Exception]) -> Tensor:
    group, shard = island.group, island.shard
    table = group.world.gather_rows(own, shard)
    if table[:, 0].isnan().any():
        errors = {index: error for index, error in errors.items() if index in shard.indices}
        group.faults.agree(errors, bool(own[:, 0].isfinite().any()), group.particles.trainer.current_epoch)
    return table


def _scores_of(island: Island, scored: Tensor) -> IslandScores:
    """All ranks learn the values of every particle."""
    group, shard, space = island.group, island.shard, island.space
    fitness, logged = scored[:, 0].clone(), island.candidates.by_name(scored.T)
    values = {name: [value] * shard.total for name, value in space.fixed.items()}
    positions, histories = {}, torch.zeros(0)
    if history := group.particles.history:
        table = group.world.gather_rows(island.stacks()[SEARCH], shard)
        positions = dict(zip(space.search, table.unbind(1), strict=True))
        values |= space.columns(table)
        if island.is_here:
            histories = island.world.gather_rows(history.positions[island.rows], shard).float()
    values = {name: values[name] for name in space.names}
    cost = island.cost(fitness)
    step, best = group.particles.trainer.global_step + island.result.earlier_steps, island.result.bests.best
    return IslandScores(fitness, cost, values, positions, histories, island.trained, step, logged, best=best)


def _with_best_particle(island: Island, scores: IslandScores) -> IslandScores:
    if not island.is_here or not scores.cost.isfinite().any():
        return scores
    first, trained = island.candidates.of_particle(scores, scores.leading, float(scores.cost.min()))
    if not island.has_stock_rule:
        first = island.candidates.kept(first)
    best = fittest(island.candidates.kept(scores.best), first)
    return replace(scores, trained=trained, best_particle=first, leader=first, best=best)


def _proposals(island: Island, scores: IslandScores) -> list[Candidate]:
    rule, view = island.acting_rule(scores.trained), island.view_of(scores)
    if not (rule and view):
        return []
    proposals = rule.propose(view) if island.has_stock_rule else map(island.candidates.kept, rule.propose(view))
    return [replace(each, step=scores.step, team=view.best_particle.team) for each in proposals]


def _has_averages(island: Island) -> bool:
    return island.rule is not None and island.rule.scores_averages() and island.admits_proposals


def _scored_averages(island: Island, scores: IslandScores, of_particles: Tensor) -> Tensor:
    if not island.group.world.maximum(any(name.startswith(AVERAGE) for name in island.rule_state)):
        return of_particles  # before the first step, the averages are the weights
    own, _ = score_particles(island.group, island.scorer, island.rows, island.moving_averages(scores.trained))
    return island.group.world.gather_rows(own, island.shard)


def _with_averages(island: Island, scores: IslandScores, table: Tensor) -> IslandScores:
    scores = replace(scores, average_cost=island.cost(table[:, 0]))
    if scores.leader is None or scores.ranking_cost.min() >= scores.leader.cost:
        return scores
    leader = island.candidates.of_average(scores, island.moving_averages(scores.trained), table)
    return replace(scores, leader=leader, best=fittest(scores.best, leader))


def _with_leader_kept(island: Island, scores: IslandScores) -> IslandScores:
    """Only the leader outlives the swarm step, so only its tensors are made to stay."""
    if scores.leader is None:
        return scores
    kept = cache(lambda each: island.candidates.kept(each) if each in (scores.leader, scores.best) else each)
    first, leader, best, *proposals = map(kept, (scores.best_particle, scores.leader, scores.best, *scores.proposals))
    return replace(scores, best_particle=first, leader=leader, best=best, proposals=tuple(proposals))


def _with_proposals(island: Island, scores: IslandScores, proposals: list[Candidate]) -> IslandScores:
    if not proposals:
        return scores
    leader = fittest(scores.leader, *proposals) if island.admits_proposals else scores.leader
    return replace(scores, proposals=tuple(proposals), leader=leader, best=fittest(scores.best, leader))
