"""Parameters that a species trains once for all its particles (`clone=False`)."""

import torch
from torch.optim import LBFGS, Optimizer

from lightning_particles.population.world import World, as_rows
from lightning_particles.replica.optimizers import Optimization, rebuilt
from lightning_particles.search.values import Tuning
from lightning_particles.steps.particles import Group


def shared_optimizer(group: Group) -> Optimizer | None:
    shared, module, optimizers = group.storage.shared, group.face.module, group.face.optimization.optimizers
    if not shared or not optimizers:
        return None
    if not module.automatic_optimization or isinstance(optimizers[0], LBFGS):
        raise ValueError(
            f"{next(iter(shared))!r} is trained once for the species (clone=False), which needs automatic "
            "optimization and one gradient for each step; set clone=True for it, or freeze it."
        )
    return rebuilt(optimizers[0], {id(module.get_parameter(name)): shared[name] for name in shared})


def step_shared(optimizer: Optimizer, group: Group, world: World, total: int, tuning: Tuning) -> None:
    """One step on the mean gradient of the healthy particles of all ranks, of which there are `total`.

    It takes the searched values of the one particle that `tuning` holds.
    """
    shared, gradients = group.storage.shared, group.shared_gradients
    stacks = [
        gradients[name] if name in gradients else tensor.new_zeros(len(group), *tensor.shape)
        for name, tensor in shared.items()
    ]
    healthy = torch.stack([group.sick.isfinite(), *(as_rows(stack).isfinite().all(1) for stack in stacks)]).all(0)
    used = world.all_reduce(torch.tensor([int(name in gradients) for name in shared])).tolist()
    for tensor, mean, count in zip(shared.values(), world.mean(stacks, healthy, total), used, strict=True):
        tensor.grad = mean if count else None
    Optimization([optimizer]).update(group.face.optimization.settings())
    with tuning.applied([optimizer], 0) as apply_tuning:
        apply_tuning()
        optimizer.step()
    gradients.clear()
