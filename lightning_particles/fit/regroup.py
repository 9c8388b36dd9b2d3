"""Gives the particles of shapes that have lost to those that stay, between two batches."""

from collections.abc import Sequence

from lightning_particles.fit import layout, plan, pruning
from lightning_particles.fit import saved as resume
from lightning_particles.fit.feed import Feed
from lightning_particles.fit.island import Island
from lightning_particles.fit.layout import Record
from lightning_particles.fit.settings import Settings
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.lightning import overrides
from lightning_particles.runtime.process import console


@paused_collector()
def regroup(
    islands: Sequence[Island], leaving: Sequence[str], records: list[Record], settings: Settings, feed: Feed
) -> list[Island] | None:
    """For the islands of one species: those that follow them, or None if they cannot be made. This is collective.

    It edits `records`. The rule begins anew, since what it keeps may depend on the size of an island.
    """
    species, world = islands[0].record.species, feed.world
    groups = {each.main.name: each.group for each in islands}
    own = [each for each in records if each.species == species]
    heirs = pruning.succession(islands, leaving, settings.islands, 1 + max(each.number for each in own))
    new = [record for record, _ in heirs]
    mains = {name: each.particles.main for name, each in groups.items()}
    roles = {name: each.particles.storage.roles for name, each in groups.items()}
    # New optimizers lack the groups that a hook has added.
    grown = any(_sizes(own) != _sizes(each.shown) for each in groups.values() for own in each.particles.optimizations)
    if world.maximum(grown) or plan.memory_for(mains, roles, new, settings, feed)[1]:
        return None
    state = resume.export(islands, accumulating=False)
    sources = [index for _, indices in heirs for index in indices]
    state["particles"] = pruning.moved(state["particles"], sources, feed.shards[species], world)
    group_shards, shards = layout.shards(new, feed.shards)
    for name, group in groups.items():
        if name in leaving:
            group.adopt(None, group.shard.part(0, 0))
            continue
        followed = group.shard.first_index + group.leader
        own_sources = sources[group_shards[name].first_index - feed.shards[species].first_index :]
        state["species"][name]["followed"] = own_sources.index(followed) if followed in own_sources else 0
        mains[name].thaw()
        group.adopt(
            plan.new_group(mains[name], roles[name], group_shards[name], group.space, feed.seed), group_shards[name]
        )
        if overrides(mains[name].module, "on_train_start"):
            with group.as_particles():
                group.particles.repeat("on_train_start")
        resume.restore_group(group, state, resumed=True, restart=True)
        group.settle()
    earlier, result = {each.main.name: each for each in islands}, []
    for record in new:
        old = earlier[record.main]
        result.append(island := Island(old.group, shards[record.name], old.scorer, record, settings))
        island.moves = old.moves
        island.forget()
    result[0].restarts = sum(each.restarts for each in islands)
    gone = [each if not each.count else pruning.retired(each) for each in own if not each.count or each.main in leaving]
    records[records.index(own[0]) : records.index(own[-1]) + 1] = new + gone
    if world.rank == 0:
        names = " and ".join(map(repr, leaving))
        console.info(f"At step {feed.trainer.global_step}, the particles of {names} go to the shapes that lead.")
    return result


def _sizes(optimization: Optimization) -> list[int]:
    return [len(each["params"]) for each in optimization.groups]
