"""The particles in a checkpoint: how they are gathered and stored, and whether a swarm can resume from them."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning_particles.checkpoint.columns import join, split
from lightning_particles.data.ranks import digest_of
from lightning_particles.fit.saved import OF_A_TEAM, Saved, as_member
from lightning_particles.fit.settings import AUTO, Settings, Unsaved, decode
from lightning_particles.population.world import World
from lightning_particles.replica import attributes
from lightning_particles.runtime.trees import on_cpu

# A group with more particles is stored by columns.
_MOST_ROWS = 64


def stored(population: Saved, world: World) -> Saved:
    """As it goes into the file, which rank 0 writes. This is collective."""
    # Other objects can pass between copies only in a running process.
    particles = {
        index: each | {"attributes": attributes.only_plain(each["attributes"])}
        for index, each in population["particles"].items()
    }
    groups, columns = population["species"], {}
    if world.size > 1:
        particles = _gathered(_without_replicas(particles, world), world)
        groups = {name: _with_memories(each, world) for name, each in groups.items()}
    for name, indices in _indices(groups):
        if len(indices) > _MOST_ROWS and all(index in particles for index in indices):
            columns[name] = join([particles.pop(index) for index in indices])
    return population | {"particles": particles, "species": groups, "columns": columns}


def read(saved: Mapping[str, Any]) -> Saved | None:
    """From a checkpoint's `swarm` entry of any format."""
    population = saved["population"]
    if population is None:
        return None
    particles, groups = dict(population["particles"]), population["species"]
    for name, indices in _indices(groups):
        if name in population.get("columns", ()):
            particles |= dict(zip(indices, split(population["columns"][name], len(indices)), strict=True))
    if saved["format"] == 1:
        particles = {index: each | {"metrics": {}} for index, each in particles.items()}
        added = {"leading": 0, "followed": 0, "maintained": [], "hooks_apart": [], "unbegun": False}
        groups = {name: each | added for name, each in groups.items()}
    if saved["format"] < 3:
        settings = saved["settings"]
        population = population | {"rules": settings["rule"], "pace": {"interval": settings["every_n_steps"]}}
    return population | {"particles": dict(sorted(particles.items())), "species": groups}


def resumable(population: Saved | None, settings: Settings) -> Saved:
    if population is None:
        raise ValueError(
            "The checkpoint holds the best model but no population, as with save_weights_only=True; "
            "resume from a full checkpoint, or start a new fit from load_best(path, model)."
        )
    counts: dict[str, int] = {}
    for name, each in population["species"].items():
        species = each.get("of", name)
        counts[species] = counts.get(species, 0) + each["count"]
    if list(counts.items()) != list(settings.particles.items()):
        raise ValueError(
            f"The checkpoint has particles={counts}, but this swarm has {settings.particles}; use the same counts, or "
            "start a new fit from load_best(path, model)."
        )
    for species, rule in decode(population["rules"]).items():
        if settings.rule[species] == AUTO and isinstance(rule, Unsaved):
            raise ValueError(f"The checkpoint could not hold the rule of its run ({rule.name}); pass that as rule=.")
    for each in population["species"].values():
        if each["searched"] != list(settings.search):
            raise ValueError(
                f"The checkpoint searched {each['searched']}; pass search= with those names, in that order."
            )
    return population


def _indices(groups: Mapping[str, Saved]) -> Iterator[tuple[str, range]]:
    first = 0
    for name, group in groups.items():
        yield name, range(first, first + group["count"])
        first += group["count"]


def _without_replicas(own: dict[int, Saved], world: World) -> dict[int, Saved]:
    """A team that spans ranks is stored once, unless its ranks have rounded differently."""
    leads = {index: each["replica_of"] for index, each in own.items() if "replica_of" in each}
    digests = {index: digest_of([own[index].get(key) for key in OF_A_TEAM]) for index in leads}
    told = {index: digest for each in world.gather_objects(digests) for index, digest in each.items()}
    particles = dict(own)
    for index, first in leads.items():
        particles[index] = {key: value for key, value in own[index].items() if key != "replica_of"}
        if index != first and told[index] == told[first]:
            members = [index, *(member for member, each in own.items() if each.get("team") == index)]
            particles |= {member: as_member(particles[member], first) for member in members}
    return particles


def _gathered(own: dict[int, Saved], world: World) -> dict[int, Saved]:
    """All particles on rank 0, on the CPU. They pass through a device one at a time."""
    holdings, particles = world.gather_objects(sorted(own)), dict(own)
    for index in sorted(set().union(*holdings) - set(holdings[0])):
        owner = next(rank for rank, indices in enumerate(holdings) if index in indices)
        # Pickling a view would send its whole storage.
        received = world.share_object(on_cpu(particles[index], copy=True) if owner == world.rank else None, owner)
        if world.rank == 0:
            particles[index] = received
    return dict(sorted(particles.items()))


def _with_memories(group: Saved, world: World) -> Saved:
    """An island that lies within one rank has its rule's memory there alone."""
    if "islands" not in group:
        return group
    islands = dict(group["islands"])
    holdings = world.gather_objects([name for name, each in islands.items() if each["memory"]])
    for name, island in group["islands"].items():
        owner = next((rank for rank, names in enumerate(holdings) if name in names), 0)
        if owner != 0:
            islands[name] = island | {"memory": world.share_object(on_cpu(island["memory"], copy=True), owner)}
    return group | {"islands": islands}
