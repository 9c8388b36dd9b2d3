"""Gives the particles of pruned architectures to those that stay, between two batches."""

from collections.abc import Sequence

from lightning_particles.fit import layout, plan, pruning, saved
from lightning_particles.fit.feed import Feed
from lightning_particles.fit.footprint import Budget
from lightning_particles.fit.island import Island
from lightning_particles.fit.result import IslandResult
from lightning_particles.fit.saved import Saved
from lightning_particles.fit.settings import Settings
from lightning_particles.population.shard import Shard
from lightning_particles.population.teams import Teams
from lightning_particles.population.world import World
from lightning_particles.rules import Halving
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.lightning import overrides
from lightning_particles.runtime.process import console
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.steps.group import Group


@paused_collector()
def prune(
    islands: Sequence[Island], leaving: Sequence[str], results: list[IslandResult], feed: Feed
) -> list[Island] | None:
    """For the islands of one species: those that follow them, or None if they cannot be made. This is collective.

    It edits `results`. The rule begins anew, since what it keeps may depend on the size of an island.
    """
    species, groups = islands[0].result.species, {each.group.name: each.group for each in islands}
    settings = islands[0].settings
    own = [each for each in results if each.species == species]
    successors = pruning.successors(islands, leaving, settings.islands, 1 + max(each.number for each in own))
    new_results = [result for result, _ in successors]
    if not _can_rebuild(groups, new_results, settings, feed):
        return None
    whole = feed.shards[species]
    sources = dict(enumerate((index for _, indices in successors for index in indices), whole.first_index))
    state = saved.export(islands, accumulating=False)
    state["particles"] = _copied(state["particles"], sources, whole, feed.world)
    group_shards = layout.group_shards(new_results, feed.shards)
    for name, group in groups.items():
        if name in leaving:
            group.adopt(None, Teams.of(group.shard.members.part(0, 0), []))
        else:
            _rebuild(group, group_shards[name], state, sources, feed)
    shards, new_islands = layout.island_shards(new_results, feed.shards), []
    for result in new_results:
        earlier = next(each for each in islands if (each.group.name, each.result.fold) == (result.group, result.fold))
        island = Island(earlier.group, shards[result.name], earlier.scorer, result, settings)
        island.moves = earlier.moves
        island.restart_rule()
        if isinstance(island.rule, Halving):  # what it keeps for a team holds in an island of any size
            saved.restore_rule_state(island, state)
            island.rate_factor = earlier.rate_factor
        new_islands.append(island)
    new_islands[0].restarts = sum(each.restarts for each in islands)
    gone = [each.pruned() for each in own if not each.count or each.group in leaving]
    results[results.index(own[0]) : results.index(own[-1]) + 1] = new_results + gone
    if feed.world.rank == 0:
        names = " and ".join(groups[name].main.title for name in leaving)
        console.info(f"At step {feed.trainer.global_step}, the particles of {names} go to the architectures that lead.")
    return new_islands


def _can_rebuild(groups: dict[str, Group], results: Sequence[IslandResult], settings: Settings, feed: Feed) -> bool:
    # New optimizers lack the parameter groups and schedulers that a hook has put in.
    grown = any(each.optimizer_sync.was_restructured for each in groups.values())
    if feed.world.maximum(grown):
        return False
    mains = {name: each.main for name, each in groups.items()}
    roles = {name: each.particles.storage.roles for name, each in groups.items()}
    return Budget(settings, feed).shortage(mains, roles, results) is None


def _rebuild(group: Group, shard: Teams, state: Saved, sources: dict[int, int], feed: Feed) -> None:
    followed, earlier = group.shard.index(group.leader), group.particles
    rows = [row for row in range(shard.total) if sources[shard.index(row)] == followed]
    state["species"][group.name]["followed"] = rows[0] if rows else 0
    group.main.thaw()
    group.adopt(plan.new_particles(group.main, earlier.storage.roles, shard, group.space, feed, group.folds), shard)
    if overrides(group.main.module, "on_train_start"):
        with group.as_particles():
            group.particles.repeat("on_train_start")
    saved.restore_group(group, state, resumed=True, restart=True)
    group.apply_bounds_and_values()


def _copied(particles: dict[int, Saved], sources: dict[int, int], species: Shard, world: World) -> dict[int, Saved]:
    """This rank's particles of a species, once each has become a copy of its source."""

    def owner(index: int) -> int:
        return species.owner(index - species.first_index)

    arrived = dict(particles)
    for source in sorted({source for index, source in sources.items() if owner(index) != owner(source)}):
        sent = on_cpu(particles[source], copy=True) if owner(source) == world.rank else None
        arrived[source] = world.share_object(sent, owner(source))
    return {index: arrived[sources[index]] for index in species.indices}
