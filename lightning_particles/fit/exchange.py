"""An island that lies within one rank works alone. This tells the other ranks, at first without the weights."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache

from lightning_particles.fit.island import Island
from lightning_particles.fit.result import Bests, IslandResult
from lightning_particles.fit.scores import IslandScores
from lightning_particles.population.candidate import Candidate
from lightning_particles.runtime.trees import on_cpu

_CANDIDATES = ("best_particle", "leader", "best")
_BESTS = [each.name for each in fields(Bests)]


def shared_scores(scores: dict[Island, IslandScores]) -> dict[Island, IslandScores]:
    """Give every rank each island's candidates, with no tensors in them. This is collective."""
    alone = [island for island in scores if island.owner_rank is not None]
    if not alone:
        return scores
    # The cache keeps a candidate that stands in two places one object.
    without_weights, own = cache(_without_weights), {}
    for island in alone:
        if island.is_here:
            candidates = {name: without_weights(getattr(scores[island], name)) for name in _CANDIDATES}
            own[island.name] = candidates | {"trained": scores[island].trained}
    told = {name: each for message in alone[0].group.world.gather_objects(own) for name, each in message.items()}
    return scores | {island: replace(scores[island], **told[island.name]) for island in alone if not island.is_here}


def share_parents(islands: Sequence[Island]) -> None:
    """Tell every rank which teams a swarm step replaced by copies. This is collective."""
    if alone := [island for island in islands if island.owner_rank is not None]:
        own = {island.name: island.result.parents for island in alone if island.is_here}
        told = {name: each for message in alone[0].group.world.gather_objects(own) for name, each in message.items()}
        for island in alone:
            island.result.parents = told[island.name]


def publish(island: Island, result: IslandResult) -> None:
    """Give every rank the weights of the result's bests. Those that it has do not travel again. This is collective."""
    if island.owner_rank is not None:
        known, message = {name: getattr(result.published, name) for name in _BESTS}, None
        if island.is_here:
            names, portable = {id(each): name for name, each in known.items()}, cache(_on_cpu)
            own = {name: getattr(result.bests, name) for name in _BESTS}
            message = {name: names.get(id(each)) or portable(each) for name, each in own.items()}
        message = island.group.world.share_object(message, island.owner_rank)
        if not island.is_here:
            result.bests = Bests(**{name: known[each] if type(each) is str else each for name, each in message.items()})
    result.published = result.bests


def _without_weights(candidate: Candidate | None) -> Candidate | None:
    return None if candidate is None else candidate.without_weights()


def _on_cpu(candidate: Candidate | None) -> Candidate | None:
    return None if candidate is None else replace(candidate, tensors=on_cpu(candidate.tensors, copy=True))
