"""A fit's population as plain data, and back: for checkpoints, and to keep it between fits."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from lightning_particles.fit.island import Island
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search.history import History
from lightning_particles.steps.group import Group

Saved = dict[str, Any]
# The entries of a particle that only the lead of its team holds.
OF_A_TEAM = (
    "tensors",
    "optimizers",
    "rule",
    "trail",
    "reported",
    "sick",
    "loss_scale",
    "callbacks",
    "callback_objects",
)


@paused_collector()
def export(islands: Sequence[Island], accumulating: bool) -> Saved:
    """This rank's particles by global index and, under `"species"`, what each group keeps beside them."""
    particles: dict[int, Saved] = {}
    groups = {}
    for group, members in groupby(islands, lambda island: island.group):
        own = list(members)
        with group.as_particles():
            for island in own:
                for row, team in enumerate(group.particles.teams[island.rows]):
                    lead, *followers = team.rows
                    spans = {"replica_of": team.index} if team.world.size > 1 else {}
                    particles[group.particles.indices[lead]] = island.read(row, accumulating) | spans
                    for member in followers:
                        saved = group.particles.read(member, accumulating)
                        particles[group.particles.indices[member]] = as_member(saved, saved["team"])
        species, history = own[0].result.species, group.particles.history
        entry = group.state_dict() | {
            "of": species,
            "count": group.shard.members.total,
            "searched": group.space.names,
            "ranges": group.space.signature,
            "trail": (list(history.steps), history.offset, group.particles.trainer.global_step) if history else None,
        }
        by_name = {island.name: island.state_dict() for island in own}
        # A species with a single island has that one's entries beside the group's.
        groups[group.name] = entry | by_name.get(species, {"islands": by_name})
    return {"particles": particles, "species": on_cpu(groups)}


def without_objects(population: Saved) -> Saved:
    """The copies of callbacks pass whole between teams, but a checkpoint has only what they save themselves."""
    for particle in population["particles"].values():
        particle.pop("callback_objects", None)
    return population


def as_member(saved: Saved, lead: int) -> Saved:
    """A particle without what that lead holds for it."""
    return {key: value for key, value in saved.items() if key not in OF_A_TEAM} | {"team": lead}


def whole(state: Saved, index: int) -> Saved:
    """One particle, with what it shares with its team."""
    saved = state["particles"][index]
    if "team" not in saved:
        return saved
    lead = whole(state, saved["team"])
    return saved | {key: lead[key] for key in OF_A_TEAM if key in lead}


def restore_rule_state(island: Island, state: Saved) -> None:
    particles = island.group.particles
    for row, lead in enumerate(particles.leads[island.rows]):
        island.write_rule_state(row, whole(state, particles.indices[lead])["rule"])


def can_continue(groups: Sequence[Group], state: Saved) -> bool:
    """Whether a new fit finds the particles of an earlier one here, on every rank. This is collective."""

    def is_saved(group: Group) -> bool:
        entry = state["species"].get(group.name)
        return (
            entry is not None
            and (entry["count"], entry["searched"]) == (group.shard.members.total, group.space.names)
            and entry["shared"].keys() == group.particles.storage.shared.keys()
            and all(index in state["particles"] for index in group.shard.indices)
        )

    return not groups[0].world.maximum(not all(map(is_saved, groups)))


@paused_collector()
@torch.no_grad()
def restore_group(group: Group, state: Saved, resumed: bool, restart: bool = False) -> None:
    """Only a resume also brings back the optimizers. For `restart`, see `Particles.write`."""
    entry, particles = state["species"][group.name], group.particles
    if resumed:
        _check_storage(group, state)
    if particles.history and entry.get("trail") and entry["ranges"] == group.space.signature:
        steps, offset, last_step = entry["trail"]
        if not resumed:
            offset += last_step - particles.trainer.global_step
        particles.history = History(len(particles.teams), len(group.space.search), tuple(steps), offset)
    with group.as_particles():
        for row, index in enumerate(particles.indices):
            particles.write(row, whole(state, index), with_optimizers=resumed, restart=restart)
        group.load_state_dict(entry, with_optimizers=resumed)


def of_island(island: Island, state: Saved) -> Saved:
    """A second fit may have other islands than were saved. It then gets the entry of the group's first."""
    entry = state["species"][island.group.name]
    if "islands" not in entry:
        return entry
    return entry["islands"].get(island.name) or next(iter(entry["islands"].values()))


def _check_storage(group: Group, state: Saved) -> None:
    storage, indices = group.particles.storage, group.particles.indices
    changed = state["species"][group.name]["shared"].keys() ^ storage.shared.keys()
    if indices and (stored := whole(state, indices[0])["tensors"]):
        changed |= stored.keys() ^ storage.stacked.keys()
    if changed:
        raise ValueError(
            f"{min(changed)!r} is stored otherwise than in the checkpoint, since param_config or requires_grad changed "
            "whether each particle has its own; resume as before, or start a new fit from load_best(path, model)."
        )
