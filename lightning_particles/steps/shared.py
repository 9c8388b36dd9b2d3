"""Parameters that a species trains once for all its particles (`clone=False`)."""

from collections.abc import Callable
from typing import Any

from torch.optim import LBFGS, Optimizer

from lightning_particles.population.shard import Shard
from lightning_particles.population.world import World
from lightning_particles.replica.optimizers import Optimization, load_optimizer, rebuilt
from lightning_particles.search.values import SearchedValues
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.pooling import exact_mean


class SharedParameters:
    """Their one optimizer. Without such parameters, every method does nothing."""

    def __init__(self, particles: Particles) -> None:
        self._particles = particles
        self._optimizer: Optimizer | None = None
        shared, module = particles.storage.shared, particles.main.module
        optimizers = particles.main.optimization.optimizers
        if not shared or not optimizers:
            return
        if not module.automatic_optimization or isinstance(optimizers[0], LBFGS):
            raise ValueError(
                f"{next(iter(shared))!r} is trained once for the species (clone=False), which needs automatic "
                "optimization and one gradient for each step; set clone=True for it, or freeze it."
            )
        self._optimizer = rebuilt(optimizers[0], {id(module.get_parameter(name)): shared[name] for name in shared})

    def reduce_gradients(self, world: World, shard: Shard) -> None:
        """Take the mean over the healthy teams of all ranks."""
        if self._optimizer is None:
            return
        shared, gradients = self._particles.storage.shared, self._particles.shared_gradients
        counted = shard.owned(self._particles.nan_if_dead.isfinite())
        means, _ = exact_mean(gradients, shared, counted, shard.total, world)
        for name, tensor in shared.items():
            tensor.grad = means.get(name)
        gradients.clear()

    def update(self, values: Callable[[], SearchedValues]) -> None:
        """`values` gives the searched values of the one particle whose settings apply."""
        if self._optimizer is None:
            return
        Optimization([self._optimizer]).update(self._particles.main.optimization.settings())
        with values().applied([self._optimizer], 0) as apply_values:
            apply_values()
            self._optimizer.step()

    def state_dict(self) -> dict[str, Any] | None:
        return None if self._optimizer is None else self._optimizer.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if self._optimizer is not None:
            load_optimizer(self._optimizer, saved)
