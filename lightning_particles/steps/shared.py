"""Parameters that a species trains once for all its particles (`clone=False`)."""

import torch
from torch.optim import LBFGS, Optimizer

from lightning_particles.population.world import World, as_rows
from lightning_particles.replica.optimizers import Optimization, rebuilt
from lightning_particles.search.values import SearchedValues
from lightning_particles.steps.particles import Particles


def shared_optimizer(particles: Particles) -> Optimizer | None:
    shared, module, optimizers = particles.storage.shared, particles.main.module, particles.main.optimization.optimizers
    if not shared or not optimizers:
        return None
    if not module.automatic_optimization or isinstance(optimizers[0], LBFGS):
        raise ValueError(
            f"{next(iter(shared))!r} is trained once for the species (clone=False), which needs automatic "
            "optimization and one gradient for each step; set clone=True for it, or freeze it."
        )
    return rebuilt(optimizers[0], {id(module.get_parameter(name)): shared[name] for name in shared})


def step_shared(optimizer: Optimizer, particles: Particles, world: World, total: int, searched: SearchedValues) -> None:
    """One step on the mean gradient of the healthy particles of all ranks, of which there are `total`.

    It takes the searched values of the one particle that `searched` holds.
    """
    shared, gradients = particles.storage.shared, particles.shared_gradients
    stacks = [
        gradients[name] if name in gradients else tensor.new_zeros(len(particles), *tensor.shape)
        for name, tensor in shared.items()
    ]
    healthy = torch.stack(
        [particles.nan_if_dead.isfinite(), *(as_rows(stack).isfinite().all(1) for stack in stacks)]
    ).all(0)
    used = world.all_reduce(torch.tensor([int(name in gradients) for name in shared])).tolist()
    for tensor, mean, count in zip(shared.values(), world.mean(stacks, healthy, total), used, strict=True):
        tensor.grad = mean if count else None
    Optimization([optimizer]).update(particles.main.optimization.settings())
    with searched.applied([optimizer], 0) as apply_values:
        apply_values()
        optimizer.step()
    gradients.clear()
