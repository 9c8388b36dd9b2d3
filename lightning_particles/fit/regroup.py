"""Gives the particles of shapes that have lost to those that stay, between two batches."""

from collections.abc import Sequence

from lightning_particles.fit import layout, plan
from lightning_particles.fit import pruning as contest
from lightning_particles.fit import saved as resume
from lightning_particles.fit.feed import Supply
from lightning_particles.fit.island import Island
from lightning_particles.fit.layout import Record
from lightning_particles.fit.settings import Settings
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.lightning import overrides
from lightning_particles.runtime.process import console


@paused_collector()
def regroup(
    islands: Sequence[Island], leaving: Sequence[str], records: list[Record], settings: Settings, supply: Supply
) -> list[Island] | None:
    """For the islands of one species: those that follow them, or None if they cannot be made. This is collective.

    It edits `records`. The rule begins anew, since what it keeps may depend on the size of an island.
    """
    species, world = islands[0].record.species, supply.world
    steppers = {each.face.name: each.stepper for each in islands}
    own = [each for each in records if each.species == species]
    heirs = contest.succession(islands, leaving, settings.islands, 1 + max(each.number for each in own))
    new = [record for record, _ in heirs]
    faces = {name: each.group.face for name, each in steppers.items()}
    roles = {name: each.group.storage.roles for name, each in steppers.items()}
    # New optimizers lack the groups that a hook has added.
    grown = any(_sizes(own) != _sizes(each.shown) for each in steppers.values() for own in each.group.optimizations)
    if world.maximum(grown) or plan.memory_for(faces, roles, new, settings, supply)[1]:
        return None
    state = resume.export(islands, accumulating=False)
    sources = [index for _, indices in heirs for index in indices]
    state["particles"] = contest.moved(state["particles"], sources, supply.shards[species], world)
    groups, shards = layout.shards(new, supply.shards)
    for name, stepper in steppers.items():
        if name in leaving:
            stepper.adopt(None, stepper.shard.part(0, 0))
            continue
        followed = stepper.shard.first_index + stepper.leader
        own_sources = sources[groups[name].first_index - supply.shards[species].first_index :]
        state["species"][name]["followed"] = own_sources.index(followed) if followed in own_sources else 0
        faces[name].thaw()
        stepper.adopt(plan.new_group(faces[name], roles[name], groups[name], stepper.space, supply.seed), groups[name])
        if overrides(faces[name].module, "on_train_start"):
            with stepper.as_particles():
                stepper.group.repeat("on_train_start")
        resume.restore_group(stepper, state, resumed=True, restart=True)
        stepper.settle()
    earlier, result = {each.face.name: each for each in islands}, []
    for record in new:
        old = earlier[record.face]
        result.append(island := Island(old.stepper, shards[record.name], old.scorer, record, settings))
        island.moves = old.moves
        island.forget()
    result[0].restarts = sum(each.restarts for each in islands)
    gone = [each if not each.count else contest.retired(each) for each in own if not each.count or each.face in leaving]
    records[records.index(own[0]) : records.index(own[-1]) + 1] = new + gone
    if world.rank == 0:
        names = " and ".join(map(repr, leaving))
        console.info(f"At step {supply.trainer.global_step}, the particles of {names} go to the shapes that lead.")
    return result


def _sizes(optimization: Optimization) -> list[int]:
    return [len(group["params"]) for group in optimization.groups]
