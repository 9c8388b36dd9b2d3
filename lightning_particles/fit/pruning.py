"""Shapes that clearly trail give up their particles to the others."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from lightning_particles.fit.island import Island
from lightning_particles.fit.layout import Record, island_name
from lightning_particles.fit.result import Champion
from lightning_particles.fit.saved import Saved
from lightning_particles.population.shard import Shard, spread
from lightning_particles.population.world import World
from lightning_particles.runtime.trees import on_cpu

# The swarm steps before the first mark. Shapes are compared again each time that their number has doubled.
_FIRST_ROUND = 2


def losers(islands: Sequence[Island]) -> list[str]:
    """The main models, among those of one species, whose best has not reached what the winner had in half the time.

    One stays if it would lead once both had gained as much again. At most half go in one round. This notes the marks
    for the next.
    """
    records, moves = [each.record for each in islands], islands[0].moves
    if moves < max(_FIRST_ROUND, 2 * records[0].judged):
        return []
    costs = {each.record: each.champion.best.cost if each.champion.best else math.inf for each in islands}
    ranked = sorted(records, key=costs.__getitem__)
    mains = list(dict.fromkeys(each.main for each in ranked))
    marks = [(each.main, each.mark) for each in records if each.mark is not None]
    then = {main: min((mark for owner, mark in marks if owner == main), default=math.inf) for main in mains}
    now = {main: min(costs[each] for each in records if each.main == main) for main in mains}
    for record in records:
        record.mark, record.judged = costs[record], moves
    winner, ahead = mains[0], {main: 2 * now[main] - then[main] for main in mains}
    trailing = [main for main in mains[(len(mains) + 1) // 2 :] if now[main] > then[winner]]
    return [main for main in trailing if not ahead[main] < ahead[winner]]


def succession(
    islands: Sequence[Island], leaving: Sequence[str], wanted: int, number: int
) -> list[tuple[Record, list[int]]]:
    """The species' new islands, each with the index of the particle that each of its own is a copy of.

    The best are split until there are `wanted`. Those that this adds are numbered from `number` on.
    """
    staying = [each for each in islands if each.record.main not in leaving]
    ranked = sorted(staying, key=lambda each: float(_costs(each).min()))
    split = [ranked[place % len(ranked)] for place in range(wanted - len(ranked))]
    sources = [each for island in staying for each in [island] * (1 + split.count(island))]
    sizes = spread(sum(each.shard.total for each in islands), 0, len(sources)).rows_by_rank
    result: list[tuple[Record, list[int]]] = []
    for place, (island, rows) in enumerate(zip(sources, sizes, strict=True)):
        order = _costs(island).argsort(stable=True).tolist()
        fitter = order[: (len(order) + 1) // 2]
        chosen = sorted(order[: len(rows)]) + [fitter[each % len(fitter)] for each in range(len(rows) - len(order))]
        record = replace(island.record, count=len(rows))
        if island in sources[:place]:
            name = island_name(record.species, number)
            record, number = replace(record, name=name, number=number, champion=Champion(), scores={}), number + 1
        result.append((record, [island.shard.first_index + row for row in chosen]))
    return result


def _costs(island: Island) -> Tensor:
    """At the latest swarm step. A resumed island has not been scored yet."""
    return island.cost(island.record.ranking)


def retired(record: Record) -> Record:
    """What the table of results needs of it."""
    best = record.champion.result
    return replace(record, count=0, champion=Champion(best and best.without_weights()))


def moved(particles: dict[int, Saved], sources: Sequence[int], species: Shard, world: World) -> dict[int, Saved]:
    """This rank's particles of a species, once each has become a copy of its source. This is collective."""
    first, arrived = species.first_index, dict(particles)
    crossing = {each for row, each in enumerate(sources) if species.owner(row) != species.owner(each - first)}
    for index in sorted(crossing):
        owner = species.owner(index - first)
        arrived[index] = world.share_object(on_cpu(particles[index], copy=True) if owner == world.rank else None, owner)
    return {index: arrived[sources[index - first]] for index in species.indices}
