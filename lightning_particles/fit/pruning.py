"""Architectures that clearly trail give up their particles. This decides which, and who gets them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from lightning_particles.fit.island import Island
from lightning_particles.fit.layout import island_name
from lightning_particles.fit.result import Bests, IslandResult
from lightning_particles.population.shard import spread
from lightning_particles.rules import Halving

# The swarm steps before the first comparison. There is another each time that their number has doubled.
_FIRST_ROUND = 2


def losers(islands: Sequence[Island]) -> list[str]:
    """The groups, among those of one species, whose best has not reached what the winner had in half the time.

    A group stays if it would overtake the winner, should both gain as much again. At most half go in one round. This
    notes the costs for the next.
    """
    results, moves = [each.result for each in islands], islands[0].moves
    if islands[0].rule is None or results[0].group == results[-1].group:
        return []
    if moves < max(_FIRST_ROUND, 2 * results[0].compared_at):
        return []
    now: dict[str, float] = {}
    then: dict[str, float] = {}
    costs = {each: each.bests.best.cost if each.bests.best else math.inf for each in results}
    for result in sorted(results, key=costs.__getitem__):
        now.setdefault(result.group, costs[result])
        earlier = math.inf if result.compared_cost is None else result.compared_cost
        then[result.group] = min(then.get(result.group, math.inf), earlier)
        result.compared_cost, result.compared_at = costs[result], moves
    ranked = list(now)
    winner, projected = ranked[0], {name: 2 * now[name] - then[name] for name in ranked}
    trailing = [name for name in ranked[(len(ranked) + 1) // 2 :] if now[name] > then[winner]]
    return [name for name in trailing if not projected[name] < projected[winner]]


def successors(
    islands: Sequence[Island], leaving: Sequence[str], wanted: int, number: int
) -> list[tuple[IslandResult, list[int]]]:
    """The species' new islands, each with the index of the particle that each of its own is a copy of.

    The best are split until there are `wanted`. Those that this adds are numbered from `number` on.
    """
    staying = [each for each in islands if each.result.group not in leaving]
    ranked = sorted(staying, key=lambda each: float(_costs(each).min()))
    split = [ranked[place % len(ranked)] for place in range(wanted - len(ranked))]
    parents = [island for island in staying for _ in range(1 + split.count(island))]
    folds = islands[0].settings.fold_count
    shares = spread(sum(each.result.count for each in islands) // folds, 0, len(parents) // folds).rows_by_rank
    sizes = [rows for rows in shares for _ in range(folds)]
    found = []
    for place, (parent, rows) in enumerate(zip(parents, sizes, strict=True)):
        result = replace(parent.result, count=len(rows))
        if parent in parents[:place]:
            result = replace(result, name=island_name(result.species, number), number=number, bests=Bests(), scores={})
            result.history = ()
            number += 1
        grows = isinstance(parent.rule, Halving) and result.count > parent.shard.total
        if parent.shard.is_pooled or grows:  # its teams grow, and no new ones form
            result.teams = min(parent.shard.total, result.count)
            copied = [row for row, size in enumerate(result.team_sizes) for _ in range(size)]
        else:
            result.teams, copied = None, _copied_rows(parent, len(rows))
        if parents_before := parent.result.parents:
            result.parents = [parents_before[parent.shard.bounds[row]] for row in copied]
        found.append((result, [parent.shard.index(row) for row in copied]))
    return found


def _copied_rows(island: Island, count: int) -> list[int]:
    """The best that many in their order and, if those are too few, more copies of the fitter half."""
    order = _costs(island).argsort(stable=True).tolist()
    fitter = order[: (len(order) + 1) // 2]
    return sorted(order[:count]) + [fitter[each % len(fitter)] for each in range(count - len(order))]


def _costs(island: Island) -> Tensor:
    """At the latest swarm step. A resumed island has not been scored yet."""
    assert island.result.ranking is not None
    return island.cost(island.result.ranking)
