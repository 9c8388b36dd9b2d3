"""The particles in a checkpoint: how they are gathered and stored, and whether a swarm can resume from them."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from lightning_particles.checkpoint import parts
from lightning_particles.checkpoint.columns import join, split
from lightning_particles.data.ranks import digest_of
from lightning_particles.fit.saved import OF_A_TEAM, Saved, as_member
from lightning_particles.fit.settings import AUTO, Settings, Unsaved, decode
from lightning_particles.population.world import World
from lightning_particles.replica import attributes

# A group with more particles is stored by columns.
_MOST_ROWS = 64


def stored(population: Saved, world: World, distributed: bool) -> Saved:
    """As it goes into the file, which rank 0 writes. For a distributed checkpoint, what this rank is to write.

    This is collective.
    """
    population = in_memory(population)
    # Other objects can pass between copies only in a running process.
    particles = {
        index: each | {"attributes": attributes.only_plain(each["attributes"])}
        for index, each in population["particles"].items()
    }
    groups, columns = population["species"], {}
    if world.size > 1:
        particles = _written_here(_without_replicas(particles, world), world, distributed)
        memories = _written_here(_memories(groups), world, distributed)
        groups = _with_memories(groups, {place: {} for place in _memories(groups)} | memories)
    if distributed:
        return population | {"particles": particles, "species": groups}
    for name, indices in _indices(groups):
        if len(indices) > _MOST_ROWS and all(index in particles for index in indices):
            columns[name] = join([particles.pop(index) for index in indices])
    return population | {"particles": particles, "species": groups, "columns": columns}


def take_parts(population: Saved, rank: int) -> tuple[Saved, dict[str, tuple[Any, Any]]]:
    """What rank 0 puts into the common file and, by name, the place and content of each part that this rank writes."""
    particles = population["particles"]
    own: dict[str, tuple[Any, Any]] = {}
    for _, indices in _indices(population["species"]):
        here = [index for index in particles if index in indices]
        for together in [here] if len(here) > _MOST_ROWS else [[index] for index in here]:
            rows = [particles[index] for index in together]
            own[f"particle-{together[0]}"] = together, join(rows) if len(rows) > 1 else ("each", rows)
    if rank > 0:
        for number, (place, memory) in enumerate(_memories(population["species"]).items()):
            own[f"memory-{rank}-{number}"] = place, memory
    return population | {"particles": {}}, own


def in_memory(population: Saved) -> Saved:
    """With all its parts read, so that it outlives the checkpoint's folder."""
    groups = population["species"]
    return population | {
        "particles": {index: dict(each) for index, each in population["particles"].items()},
        "species": _with_memories(groups, {place: dict(each) for place, each in _memories(groups).items()}),
    }


def read(saved: Mapping[str, Any]) -> Saved | None:
    """From a checkpoint's `swarm` entry of any format."""
    population = saved["population"]
    if population is None:
        return None
    if "parts" in population:
        population = _with_parts(population)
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
    ranges = population.get("search", saved["settings"]["search"])
    return population | {"particles": dict(sorted(particles.items())), "species": groups, "search": ranges}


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
    if list(counts.items()) != list(settings.population.items()):
        raise ValueError(
            f"The checkpoint has particles={counts}, but this swarm has {settings.population}; use the same counts, or "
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


def _written_here(own: dict[Any, Any], world: World, distributed: bool) -> dict[Any, Any]:
    """Each entry that some rank holds is written once: by the first such rank, or else by rank 0, which collects it."""
    written: dict[Any, Any] = {}
    seen: set[Any] = set()
    for rank, keys in enumerate(world.gather_objects(list(own))):
        if new := set(keys) - seen:
            seen |= new
            theirs = {key: each for key, each in own.items() if key in new} if rank == world.rank else None
            written |= (theirs if distributed else world.send(theirs, rank, [0])) or {}
    return dict(sorted(written.items()))


def _memories(groups: Mapping[str, Saved]) -> dict[tuple[str, str], Any]:
    """By group and island, where a species has several. An island within one rank has its memory only there."""
    islands = (((group, name), each) for group, own in groups.items() for name, each in own.get("islands", {}).items())
    return {place: island["memory"] for place, island in islands if island["memory"]}


def _with_memories(groups: Mapping[str, Saved], memories: Mapping[tuple[str, str], Any]) -> dict[str, Saved]:
    groups = dict(groups)
    for (group, name), memory in memories.items():
        islands = groups[group]["islands"]
        groups[group] = groups[group] | {"islands": islands | {name: islands[name] | {"memory": memory}}}
    return groups


def _with_parts(population: Saved) -> Saved:
    """Each part is read when it is first used. Its place is the indices of its particles, or a group and an island."""
    index = population["parts"]
    if "root" not in index:
        raise ValueError("The checkpoint's particles are in the folder around its file; load it by that folder's path.")
    folder = Path(index["root"], index["folder"])
    parts.check(folder, index["sizes"])
    particles: dict[int, Any] = {}
    memories = {}
    for name, place in index["places"].items():
        load = partial(parts.read, folder / name, index["weights_only"])
        if isinstance(place, tuple):
            memories[place] = parts.Unread(load)
        else:
            rows = cache(partial(_rows, load, len(place)))
            particles |= {each: parts.Unread(partial(_row, rows, row)) for row, each in enumerate(place)}
    rest = {key: value for key, value in population.items() if key != "parts"}
    return rest | {"particles": particles, "species": _with_memories(population["species"], memories)}


def _rows(load: Callable[[], Any], count: int) -> list[Saved]:
    return split(load(), count)


def _row(rows: Callable[[], list[Saved]], row: int) -> Saved:
    return rows()[row]
