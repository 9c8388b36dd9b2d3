"""A fit's population as plain data, and back: for checkpoints, and to keep it between fits."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from lightning_particles.fit.island import Island
from lightning_particles.fit.settings import Settings
from lightning_particles.population.world import World
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import load_optimizer
from lightning_particles.runtime import lightning
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.lightning import Trainer
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search.history import History
from lightning_particles.steps.group import Group

Saved = dict[str, Any]
_OF_AN_ISLAND = ("moves", "restarts", "leading", "unbegun")


@paused_collector()
def export(islands: Sequence[Island], accumulating: bool) -> Saved:
    """This rank's particles by global index, and what each group keeps beside them, by the name of its main model."""
    particles: dict[int, Saved] = {}
    saved_groups = {}
    for group, members in groupby(islands, lambda island: island.group):
        own, shared, trail = list(members), group.shared_optimizer, group.particles.trail
        with group.as_particles():
            for island in own:
                particles |= {index: island.read(row, accumulating) for row, index in enumerate(island.shard.indices)}
        kept = {
            each.name: {key: getattr(each, key) for key in _OF_AN_ISLAND} | {"memory": dict(each.memory)}
            for each in own
        }
        species = own[0].record.species
        saved_groups[group.name] = {
            "of": species,
            "count": group.shard.total,
            "searched": group.space.names,
            "followed": group.leader,
            "maintained": sorted(group.edited_by_model),
            "hooks_apart": sorted(group.hooks_apart),
            "shared": dict(group.particles.storage.shared),
            "shared_optimizer": shared and shared.state_dict(),
            "schedule": group.shown.schedule_state(),
            "ranges": group.space.signature,
            "trail": trail and (list(trail.steps), trail.offset, group.particles.trainer.global_step),
        } | kept.get(species, {"islands": kept})
    return {"particles": particles, "species": on_cpu(saved_groups)}


@paused_collector()
def as_plain_data(state: Saved) -> Saved:
    """Leave out the objects that only a running process can pass between copies."""
    particles = state["particles"].items()
    return state | {
        "particles": {i: each | {"attributes": attributes.only_plain(each["attributes"])} for i, each in particles}
    }


def gather(state: Saved, world: World) -> Saved:
    """The whole population on rank 0, on the CPU. It passes through a device one particle at a time."""
    if world.size == 1:
        return state
    holdings = world.gather_objects(sorted(state["particles"]))
    particles = dict(state["particles"])
    for index in sorted(set().union(*holdings) - set(holdings[0])):
        owner = next(rank for rank, indices in enumerate(holdings) if index in indices)
        # Pickling a view would send its whole storage.
        received = world.share_object(on_cpu(particles[index], copy=True) if owner == world.rank else None, owner)
        if world.rank == 0:
            particles[index] = received
    saved_groups = {name: _with_memories(each, world) for name, each in state["species"].items()}
    return state | {"particles": dict(sorted(particles.items())), "species": saved_groups}


def _with_memories(particles_: Saved, world: World) -> Saved:
    """An island that lies within one rank has its rule's memory there alone."""
    islands = dict(particles_.get("islands", {}))
    holders = world.gather_objects([name for name, each in islands.items() if each["memory"]]) if islands else [[]]
    for name in [name for name in islands if name not in holders[0] and any(name in each for each in holders)]:
        owner = next(rank for rank, names in enumerate(holders) if name in names)
        islands[name] = islands[name] | {
            "memory": world.share_object(on_cpu(islands[name]["memory"], copy=True), owner)
        }
    return particles_ | {"islands": islands} if islands else particles_


def resumable(state: Saved | None, settings: Settings) -> Saved:
    if state is None:
        raise ValueError(
            "The checkpoint holds the best model but no population, as with save_weights_only=True; "
            "resume from a full checkpoint, or start a new fit from load_best(path, model)."
        )
    saved: dict[str, int] = {}
    for name, each in state["species"].items():
        saved[each.get("of", name)] = saved.get(each.get("of", name), 0) + each["count"]
    if list(saved.items()) != list(settings.particles.items()):
        raise ValueError(
            f"The checkpoint has particles={saved}, but this swarm has {settings.particles}; use the same counts, or "
            "start a new fit from load_best(path, model)."
        )
    for each in state["species"].values():
        if each["searched"] != list(settings.search):
            raise ValueError(
                f"The checkpoint searched {each['searched']}; pass search= with those names, in that order."
            )
    return state


def can_continue(groups: Sequence[Group], state: Saved | None) -> bool:
    """Whether a new fit finds the particles of an earlier one here, on every rank."""
    if state is None:
        return False
    fits = all(
        (saved := state["species"].get(each.name))
        and (saved["count"], saved["searched"]) == (each.shard.total, each.space.names)
        and saved["shared"].keys() == each.particles.storage.shared.keys()
        and all(index in state["particles"] for index in each.shard.indices)
        for each in groups
    )
    return not groups[0].world.maximum(not fits)


@paused_collector()
@torch.no_grad()
def restore_group(group: Group, state: Saved, resumed: bool, restart: bool = False) -> None:
    """As in plain Lightning, only a resume also brings back the optimizers. For `restart`, see `Group.write`."""
    saved, particles_ = state["species"][group.name], group.particles
    stored = (
        saved["shared"].keys(),
        next((state["particles"][index]["tensors"].keys() for index in particles_.indices), None),
    )
    changed = (stored[0] ^ particles_.storage.shared.keys()) | (
        stored[1] ^ particles_.storage.stacked.keys() if stored[1] else set()
    )
    if resumed and changed:
        raise ValueError(
            f"{min(changed)!r} is stored otherwise than in the checkpoint, since param_config or requires_grad changed "
            "whether each particle has its own; resume as before, or start a new fit from load_best(path, model)."
        )
    group.leader, group.edited_by_model = saved["followed"], set(saved["maintained"])
    group.hooks_apart = set(saved["hooks_apart"])
    if particles_.trail and saved.get("trail") and saved["ranges"] == group.space.signature:
        steps, offset, last = saved["trail"]
        offset += 0 if resumed else last - particles_.trainer.global_step
        particles_.trail = History(len(particles_), len(group.space.search), tuple(steps), offset)
    with group.as_particles():
        for row, index in enumerate(particles_.indices):
            particles_.write(row, state["particles"][index], with_optimizers=resumed, restart=restart)
        for name, tensor in particles_.storage.shared.items():
            tensor.copy_(saved["shared"][name])
        if resumed:
            group.shown.load_schedule_state(saved["schedule"])
    if resumed and group.shared_optimizer:
        load_optimizer(group.shared_optimizer, saved["shared_optimizer"])


def restore_island(island: Island, state: Saved, resumed: bool) -> None:
    particles_ = state["species"][island.main.name]
    # A second fit may have other islands.
    saved = particles_.get("islands", {island.name: particles_}).get(island.name) or next(
        iter(particles_["islands"].values())
    )
    island.moves, island.restarts = saved["moves"], saved["restarts"]
    if resumed:
        champion = island.champion
        # A scoring off the schedule was for the checkpoint alone.
        champion.verdict, champion.leader = None, champion.leader if state["fresh"] or not champion.best else None
        island.leading, island.unbegun = saved["leading"], saved["unbegun"]
        memory = saved["memory"] if island.is_here else {}
        island.memory.update({name: each.to(island.world.device, copy=True) for name, each in memory.items()})
        for row, index in enumerate(island.shard.indices):
            island.write_rule_state(row, state["particles"][index]["rule"])


def settle_trainer(trainer: Trainer, state: Saved) -> None:
    position = state["position"]
    stepped = trainer.global_step if trainer.lightning_module.automatic_optimization else position["total"]
    lightning.settle_resumed_loops(trainer, position["batch"] > 0, stepped)
    # A plateau scheduler or EarlyStopping may be about to read the validation that came just before the checkpoint.
    trainer.callback_metrics.update(on_cpu(state["metrics"], copy=True))
