"""Puts the particles of some islands into other teams, between two batches."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from lightning_particles.fit.island import Island
from lightning_particles.fit.saved import Saved
from lightning_particles.population.teams import Teams, even_sizes
from lightning_particles.replica.optimizers import load_optimizer
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.steps.group import Group

# For each new team of an island, the row of the team whose weights, optimizer state and values it takes.
Sources = Mapping[Island, Sequence[int]]


@paused_collector()
def join(islands: Sequence[Island], sources: Sources) -> None:
    """An island that is not in `sources` keeps its teams. This is collective. Apply the searched values afterwards."""
    for _, members in groupby(islands, lambda island: island.group):
        own = list(members)
        if any(island in sources for island in own):
            _join_group({island: sources.get(island, range(island.shard.total)) for island in own})


def _join_group(sources: Sources) -> None:
    group = next(iter(sources)).group
    shards = {
        island: Teams.of(island.shard.members, even_sizes(island.result.count, len(rows)))
        for island, rows in sources.items()
    }
    followed = next(each for each in reversed(list(sources)) if each.first_row <= group.leader)
    with group.as_particles():
        arrived = {island: _owned(island, rows) for island, rows in sources.items()}
        _drop_training_state(group, sources)
        for island, rows in sources.items():
            _exchange(island, rows, shards[island], arrived[island])
        group.set_teams(Teams.of(group.shard.members, [size for each in shards.values() for size in each.sizes]))
        for island, rows in sources.items():
            island.set_teams(shards[island], rows)
            own = list(rows[shards[island].span])
            for row, source in enumerate(own):
                if source in own[row + 1 :]:
                    island.write(row, arrived[island][source])
                else:
                    _hand_over(island, row, arrived[island].pop(source))
    group.follow(followed.leading_row)


def _owned(island: Island, sources: Sequence[int]) -> dict[int, Saved]:
    old = island.shard
    return {row: island.read(row - old.rows.start) for row in set(sources) if old.owner(row) == island.world.rank}


def _drop_training_state(group: Group, islands: Iterable[Island]) -> None:
    """Make room for what arrives. The teams that go on have been read."""
    for module, optimization in zip(group.particles.modules, group.particles.optimizations, strict=True):
        for parameter in module.parameters():
            parameter.grad = None
        for optimizer in optimization.optimizers:
            optimizer.state.clear()
    for island in islands:
        island.rule_state.clear()


def _exchange(island: Island, sources: Sequence[int], new: Teams, arrived: dict[int, Saved]) -> None:
    """Add what this rank's new teams take over from other ranks. A team travels only to the ranks that need it."""
    for source in dict.fromkeys(sources) if island.is_here else ():
        receivers = {rank for row, each in enumerate(sources) if each == source for rank in new.holders(row)}
        saved = island.world.send(arrived.pop(source, None), island.shard.owner(source), sorted(receivers))
        if island.world.rank in receivers:
            arrived[source] = saved


def _hand_over(island: Island, row: int, saved: Saved) -> None:
    """Write a team, whose lead takes the optimizers' tensors themselves, since nobody else will."""
    particles = island.group.particles
    island.write(row, saved | {"optimizers": [each | {"state": {}} for each in saved["optimizers"]]})
    optimization = particles.optimizations[particles.leads[island.rows][row]]
    for optimizer, state in zip(optimization.optimizers, saved["optimizers"], strict=True):
        load_optimizer(optimizer, state, copy=False)
