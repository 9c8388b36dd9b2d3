"""Copies of one model that train side by side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_particles.population.keys import derive, seed_all
from lightning_particles.population.roles import Role
from lightning_particles.population.storage import Storage
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.seat import Seat, takes_batch_idx, unseated
from lightning_particles.runtime.lightning import LightningModule, Trainer
from lightning_particles.search.tuning import Tuning


class Cohort:
    """The storage, modules, seats and optimizers of some particles of one species.

    Args:
        indices: The particles' global indices, which key their random numbers.
        optimize: Whether they get optimizers.
        rehearsal: Whether this is a throw-away cohort, which must leave no trace.
    """

    def __init__(
        self,
        trainer: Trainer,
        prototype: LightningModule,
        roles: Mapping[str, Role],
        indices: range,
        seed: int,
        optimize: bool,
        rehearsal: bool = False,
    ) -> None:
        self.trainer, self.indices, self.seed = trainer, indices, seed
        self.device = trainer.strategy.root_device
        with unseated(prototype):
            self.storage = Storage(prototype, roles, len(indices))
        self.modules: list[Any] = list(self.storage.modules)
        self.seats = [
            Seat(trainer, module, index == 0 and not rehearsal, Optimization.of if optimize else None, rehearsal)
            for index, module in zip(indices, self.modules, strict=True)
        ]
        self.optimizations = [seat.optimization for seat in self.seats]
        self.tuning = Tuning()
        # For each parameter that the species shares: the particles' gradients of the last update, stacked.
        self.shared_gradients: dict[str, Tensor] = {}
        self._passes_batch_idx = takes_batch_idx(prototype.training_step)

    def __len__(self) -> int:
        return len(self.indices)

    def tune(self, tuning: Tuning) -> None:
        self.tuning = tuning
        for row, module in enumerate(self.modules):
            attributes.assign(module, tuning.attributes_of(row), self.device)

    def key(self, row: int, *moment: int | str) -> int:
        return derive(self.seed, *moment, self.indices[row])

    def seed_particle(self, row: int, *moment: int | str) -> None:
        """Python's and NumPy's draws are the same for all particles, since a vectorized step makes them once."""
        seed_all(derive(self.seed, *moment), self.device, self.key(row, *moment))

    def step_arguments(self, batch: Any, batch_idx: int) -> tuple[Any, ...]:
        return (batch, batch_idx) if self._passes_batch_idx else (batch,)


def split_output(output: Any) -> tuple[Tensor | None, dict[str, Any]]:
    """The loss that `training_step` returned, and whatever came with it."""
    if output is None or isinstance(output, Tensor):
        return output, {}
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"], {key: value for key, value in output.items() if key != "loss"}
    raise TypeError(
        f"training_step must return a tensor, a dict with the key 'loss', or None; got {type(output).__name__}."
    )
