"""Puts the particles of some islands into other teams, between two batches."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from lightning_particles.fit.island import Island
from lightning_particles.fit.saved import Saved
from lightning_particles.population.teams import Teams, even_sizes
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.trees import on_cpu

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
        arrived = {island: _fetched(island, rows, shards[island]) for island, rows in sources.items()}
        group.set_teams(Teams.of(group.shard.members, [size for each in shards.values() for size in each.sizes]))
        for island, rows in sources.items():
            island.set_teams(shards[island], rows)
            for row, saved in enumerate(arrived[island]):
                island.write(row, saved)
    group.follow(followed.leading_row)


def _fetched(island: Island, sources: Sequence[int], new: Teams) -> list[Saved]:
    """What each of this rank's new teams takes over. A team travels only if another rank needs it."""
    if not island.is_here:
        return []
    arrived, old, rank = {}, island.shard, island.world.rank
    for source in dict.fromkeys(sources):
        owner = old.owner(source)
        saved = island.read(source - old.rows.start) if owner == rank else None
        if any(new.holders(row) != [owner] for row, each in enumerate(sources) if each == source):
            saved = island.world.share_object(on_cpu(saved, copy=True), owner)
        if source in sources[new.span]:
            arrived[source] = saved
    return [arrived[source] for source in sources[new.span]]  # type: ignore[misc]
