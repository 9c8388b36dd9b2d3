"""Builds the parts of a fit on this rank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from lightning_particles.fit import layout
from lightning_particles.fit.feed import Supply
from lightning_particles.fit.footprint import needed_bytes
from lightning_particles.fit.layout import Record
from lightning_particles.fit.settings import Settings
from lightning_particles.fitness.batches import FitnessBatch
from lightning_particles.fitness.scorer import Scorer
from lightning_particles.fitness.sources import resolve
from lightning_particles.population import memory
from lightning_particles.population.keys import derive
from lightning_particles.population.roles import Role, assign_roles
from lightning_particles.population.shard import Shard
from lightning_particles.population.start import check_init
from lightning_particles.population.storage import checksums, named_tensors
from lightning_particles.population.world import World
from lightning_particles.replica.main_model import Face
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.state import State
from lightning_particles.rules.view import SEARCH
from lightning_particles.runtime.collector import paused_collector
from lightning_particles.runtime.lightning import rank_zero_warn
from lightning_particles.runtime.process import console, ranks_on_device
from lightning_particles.search import readers
from lightning_particles.search.history import Trail
from lightning_particles.search.space import SearchSpace
from lightning_particles.steps.group import Stepper
from lightning_particles.steps.logs import TrainingLog
from lightning_particles.steps.particles import Group


@paused_collector()
def steppers(
    faces: Mapping[str, Face],
    spaces: Mapping[str, SearchSpace],
    records: Sequence[Record],
    settings: Settings,
    supply: Supply,
    log: TrainingLog,
) -> list[Stepper]:
    """One for each group. Nothing is allocated before all are known to fit in memory."""
    world, roles, groups = supply.world, {}, layout.shards(records, supply.shards)[0]
    for name, face in faces.items():
        module = face.module
        _equalise(face, world)
        roles[name] = assign_roles(face.table, module)
        check_init(settings.init, face.table, module)
        face.start()
        State(attributes=spaces[name].at_base()).write(module)
        module.trainer.optimization = Optimization.of(module) if settings.gradient else Optimization()
    needed, problem = memory_for(faces, roles, records, settings, supply)
    if problem:
        raise MemoryError(problem)
    if world.rank == 0:
        kinds = {each.species: type(faces[each.face].module).__name__ for each in records if each.count}
        counts = ", ".join(f"{settings.particles[species]} of {kind}" for species, kind in kinds.items())
        console.info(f"Population: {counts}; about {memory.format_bytes(needed)} a rank, without activations.")
    result = []
    for name, face in faces.items():
        face.enter_fit()
        space, shard = spaces[name], groups[name]
        group = new_group(face, roles[name], shard, space, supply.seed)
        if space.search:
            whole = supply.shards[species := next(each.species for each in records if each.face == name)]
            sizes = [each.count for each in records if each.species == species and each.count]
            starts = space.starts(sizes, derive(supply.seed, "rule", whole.first_index))
            group.storage.stacked[SEARCH].copy_(starts[[index - whole.first_index for index in shard.indices]])
        result.append(Stepper(group, shard, space, world, log, settings.execution, settings.chunk_size))
        face.table.roles = roles[name]
    return result


def new_group(face: Face, roles: Mapping[str, Role], shard: Shard, space: SearchSpace, seed: int) -> Group:
    group = Group(face, roles, shard.indices, seed, shard.first_index)
    if size := len(space.search):
        group.storage.stacked[SEARCH] = torch.zeros(len(group), size, dtype=torch.float32, device=group.device)
        group.trail = Trail(len(group), size)
    return group


def memory_for(
    faces: Mapping[str, Face],
    roles: Mapping[str, Mapping[str, Role]],
    records: Sequence[Record],
    settings: Settings,
    supply: Supply,
) -> tuple[int, str | None]:
    """The bytes that this rank needs for these islands, and why some rank cannot have its own. This is collective."""
    world, species = supply.world, {each.face: each.species for each in records}
    needed = sum(
        needed_bytes(faces[name], roles[name], _as_species(settings, name, species[name]), len(shard.rows))
        for name, shard in layout.shards(records, supply.shards)[0].items()
    )
    shortage = memory.shortage(needed, sum(settings.particles.values()), world.device, ranks_on_device(supply.trainer))
    return needed, next(filter(None, world.gather_objects(shortage)), None)


def _as_species(settings: Settings, face: str, species: str) -> Settings:
    return replace(settings, rule={face: settings.rule[species]} | settings.rule)


def scorer(
    stepper: Stepper, settings: Settings, batches: list[FitnessBatch], origin: str, species: str | None
) -> Scorer:
    """Rows are scored together only where they step together, since looped particles may differ in anything.

    `species` is given for the group that speaks for it.
    """
    group, space, speaks = stepper.group, stepper.space, stepper.world.rank == 0

    def on_refusal(reason: str) -> None:
        if not settings.gradient:
            stepper.loop(reason, quietly=not speaks)
        elif speaks:
            console.info(f"Scoring the particles of {stepper.name!r} one by one, because {reason}.")

    module, find = group.face.module, partial(resolve, settings.fitness, batches, origin == "validation")
    tensors = {name: tensor.detach() for name, tensor in named_tensors(module) if name not in group.frozen}
    samples = {
        name: [dict.fromkeys(paths, at) for at in space.search[name].samples()[:2]]
        for name, paths in space.paths.items()
    }
    low, high = ({path: at for each in samples.values() for path, at in each[end].items()} for end in range(2))
    result = Scorer(group.trainer, derive(group.seed, "fitness"), find, module, tensors, list(low), on_refusal)
    fitness = result.fitness
    if fitness.usual_mode not in (None, settings.mode):
        rank_zero_warn(
            f"With mode={settings.mode!r} the swarm will {settings.mode}imise {fitness.describe()}, for which the "
            f"other way is usually better. Unless you mean that, pass mode={fitness.usual_mode!r}."
        )
    for name, ends in samples.items() if settings.gradient else ():
        if result.depends_on(*ends):
            rank_zero_warn(
                f"The fitness, {fitness.describe()}, depends directly on the searched {name!r}. If that is a "
                "weight or smoothing of the loss, the search will favour whichever value makes the number small; "
                "use a fitness that does not read it."
            )
    for name in (name for name, ends in samples.items() if not settings.gradient and not result.depends_on(*ends)):
        methods = readers.methods_naming(module, space.paths[name], lambda method: method != "__init__")
        if methods == ["configure_optimizers"]:
            raise ValueError(
                f"search has {name!r}, which only the optimizer reads, and gradient=False has none; remove it."
            )
        rank_zero_warn(f"The searched {name!r} made no difference to the fitness of the model as it starts.")
    result.chunk_size = settings.chunk_size
    if stepper.together:
        result.probe(low, high)
    if settings.execution == "compiled":
        result.compile(stepper.name)
    if speaks and species:
        count, goal = len(fitness.batches), "lower" if settings.mode == "min" else "higher"
        on = f" on {count} {origin} batch{'es' * (count != 1)}" if origin else ""
        console.info(f"The fitness of {species!r} is {fitness.describe()}{on}; {goal} is better.")
    return result


@torch.no_grad()
def _equalise(face: Face, world: World) -> None:
    """An unseeded script builds another model on each rank. Only the tensors that differ travel."""
    if world.size == 1:
        return
    tensors = dict(named_tensors(face.module))
    sums = world.gather_objects(checksums(face.module, list(tensors)).tolist())
    if len({len(each) for each in sums}) > 1:
        raise RuntimeError(f"The ranks built different models for {face.name!r}; build the same one on every rank.")
    for tensor, column in zip(tensors.values(), zip(*sums, strict=True), strict=True):
        if len(set(column)) > 1:
            dense = tensor.detach().contiguous()
            world.share([dense], 0)
            tensor.copy_(dense)
