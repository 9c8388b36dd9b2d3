"""Builds one species' part of a fit on this rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import optim

from lightning_particles.fit.face import Lineage
from lightning_particles.fit.island import Evolution
from lightning_particles.fit.settings import Settings
from lightning_particles.particles import share_table
from lightning_particles.population import memory
from lightning_particles.population.roles import Role, assign_roles
from lightning_particles.population.shard import Shard
from lightning_particles.population.start import check_init
from lightning_particles.population.storage import checksums, named_tensors
from lightning_particles.population.world import World
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.rules import PSO
from lightning_particles.runtime.lightning import Trainer
from lightning_particles.search.space import SearchSpace
from lightning_particles.steps.group import Cohort
from lightning_particles.steps.logs import TrainingLog
from lightning_particles.steps.stepper import Colony, console

# The Python objects of one layer of one particle, measured roughly.
_LAYER_BYTES = 3000


def assemble(
    trainer: Trainer,
    lineages: Sequence[Lineage],
    shards: Mapping[str, Shard],
    settings: Settings,
    seed: int,
    world: World,
    log: TrainingLog,
) -> list[Evolution]:
    plans, needed = [], 0
    for lineage in lineages:
        face = lineage.face
        _equalise(lineage, world)
        roles = assign_roles(lineage.table, face)
        check_init(settings.init, lineage.table, face)
        face.trainer.optimization = shown = Optimization.of(face) if settings.gradient else Optimization()
        plans.append((lineage, roles, shown, SearchSpace(settings.search, face, shown)))
        needed += len(shards[lineage.name].rows) * _particle_bytes(lineage, roles, shown, settings)
    total = sum(settings.particles.values())
    sharing = trainer.num_devices if world.device.type == "cpu" else 1
    if problem := next(filter(None, world.gather_objects(memory.shortage(needed, total, world.device, sharing))), None):
        raise MemoryError(problem)
    if world.rank == 0:
        counts = ", ".join(f"{settings.particles[each.name]} of {type(each.face).__name__}" for each in lineages)
        console.info(f"Population: {counts}; about {memory.format_bytes(needed)} a rank with optimizer and rule state.")
    species = []
    for lineage, roles, shown, space in plans:
        name, shard = lineage.name, shards[lineage.name]
        lineage.start_state()
        cohort = Cohort(trainer, lineage.face, roles, shard.indices, seed, settings.gradient)
        for module in cohort.modules:
            share_table(module, lineage.table)
        colony = Colony(name, cohort, lineage.face, shown, shard.total, world, log, settings.execution)
        species.append(Evolution(lineage, colony, shard, world, settings.rule[name], space))
        lineage.table.roles = roles
    return species


@torch.no_grad()
def _equalise(lineage: Lineage, world: World) -> None:
    """An unseeded script builds another model on each rank. Only the tensors that differ travel."""
    if world.size == 1:
        return
    tensors = dict(named_tensors(lineage.face))
    sums = world.gather_objects(checksums(lineage.face, list(tensors)).tolist())
    if len({len(each) for each in sums}) > 1:
        raise RuntimeError(f"The ranks built different models for {lineage.name!r}; build the same one on every rank.")
    for tensor, column in zip(tensors.values(), zip(*sums, strict=True), strict=True):
        if len(set(column)) > 1:
            dense = tensor.detach().contiguous()
            world.share([dense], 0)
            tensor.copy_(dense)


def _particle_bytes(lineage: Lineage, roles: Mapping[str, Role], shown: Optimization, settings: Settings) -> int:
    moments = {
        id(parameter): 2
        if isinstance(optimizer, optim.Adam | optim.NAdam | optim.RAdam)
        else int(bool(group.get("momentum")))
        for optimizer in shown.optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    keeps_state = isinstance(settings.rule[lineage.name], PSO)
    size = _LAYER_BYTES * len(list(lineage.face.modules())) + sum(each.nbytes for each in lineage.face.buffers())
    for (name, parameter), config in zip(lineage.face.named_parameters(), lineage.table.configs, strict=True):
        trained = parameter.requires_grad and id(parameter) in moments
        if roles[name] is Role.OWN:
            copies = 1 + (1 + moments[id(parameter)] if trained else 0) + 2 * (keeps_state and config.operational)
        else:
            copies = int(trained)  # its gradient
        size += copies * parameter.nbytes
    return size
