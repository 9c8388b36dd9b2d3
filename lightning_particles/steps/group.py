"""The particles of one shape on one rank."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.particles import share_table
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.population.roles import Role, check_roles
from lightning_particles.population.storage import Storage, checksums
from lightning_particles.replica.face import Face
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.seat import Seat, unseated
from lightning_particles.replica.state import State
from lightning_particles.rules.view import SEARCH
from lightning_particles.runtime.lightning import takes_batch_idx
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search.tuning import Tuning


class Group:
    """Their storage, modules, seats, optimizers and health.

    Args:
        indices: The particles' global indices, which key their random numbers.
        rehearses: The module to copy in place of the face, for a throw-away group that must leave no trace.

    Attributes:
        sick: Turns NaN for a particle whose loss was not finite.
        shared_gradients: For each parameter that the species shares, the particles' gradients of the last update.
        changing_buffers: Those that the probe saw a step change.
    """

    def __init__(self, face: Face, roles: Mapping[str, Role], indices: range, seed: int, rehearses: Any = None) -> None:
        self.face, self.indices, self.seed = face, indices, seed
        self.trainer = trainer = face.module.trainer.real
        self.device = trainer.strategy.root_device
        rehearsal = rehearses is not None
        with unseated(prototype := rehearses if rehearsal else face.module):
            self.storage = Storage(prototype, roles, len(indices))
        self.modules: list[Any] = list(self.storage.modules)
        optimize = Optimization.of if face.optimization.optimizers else None
        self.seats = [
            Seat(trainer, module, index == 0 and not rehearsal, optimize, rehearsal)
            for index, module in zip(indices, self.modules, strict=True)
        ]
        self.optimizations = [seat.optimization for seat in self.seats]
        for module in () if rehearsal else self.modules:
            share_table(module, face.table)
        self.tuning = Tuning()
        self.sick = torch.zeros(len(indices), device=self.device)
        self.shared_gradients: dict[str, Tensor] = {}
        self.changing_buffers: frozenset[str] = frozenset()
        self.frozen = [name for name, role in roles.items() if role is Role.FROZEN]
        self._frozen_sums = checksums(face.module, [] if rehearsal else self.frozen)
        self._passes_batch_idx = takes_batch_idx(prototype.training_step)

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, row: int, accumulating: bool = False) -> dict[str, Any]:
        """One particle as plain data, in which tensors may be views. Call this inside `Stepper.as_particles`."""
        state = State.read(self.modules[row], self.face.start(), self.optimizations[row], accumulating)
        state = replace(state, tensors={name: stack[row] for name, stack in self.storage.stacked.items()})
        return on_cpu(vars(state) | {"sick": not bool(self.sick[row].isfinite())})

    def write(self, row: int, saved: Mapping[str, Any], with_optimizers: bool = True) -> None:
        """Copy in what `read` gave. Call this inside `Stepper.as_particles`."""
        own = {name: tensor for name, tensor in saved["tensors"].items() if name in self.storage.stacked}
        state = replace(State(**{key: saved[key] for key in vars(State())}), tensors=own)
        state.write(self.modules[row], self.optimizations[row] if with_optimizers else None)
        if SEARCH in own:
            self.storage.stacked[SEARCH][row] = own[SEARCH]
        self.sick[row] = torch.nan if saved["sick"] else 0.0

    def tune(self, tuning: Tuning) -> None:
        self.tuning = tuning
        for row, module in enumerate(self.modules if tuning.attributes else ()):
            State(attributes=tuning.attributes_of(row)).write(module)

    def keep_in_bounds(self) -> None:
        self.face.table.clamp(self.storage.stacked | self.storage.shared)

    def note_frozen(self) -> None:
        self._frozen_sums = checksums(self.face.module, self.frozen)

    def check_storage(self) -> None:
        check_roles(self.face.table, self.storage.roles)
        changed = (checksums(self.face.module, self.frozen) != self._frozen_sums).nonzero()
        if len(changed):
            name = self.frozen[int(changed[0])]
            raise RuntimeError(
                f"The model changed {name!r}, which all particles share because it is frozen; give each its own with "
                f"param_config={{{name!r}: {{'clone': True}}}}, or a glob for its whole submodule."
            )

    def key(self, row: int, *moment: int | str) -> int:
        return derive(self.seed, *moment, self.indices[row])

    def seed_particle(self, row: int, *moment: int | str) -> None:
        """Python's and NumPy's draws are the same for all particles, since a vectorized step makes them once."""
        seed_all(derive(self.seed, *moment), self.device, self.key(row, *moment))

    def training_step(self, row: int, batch: Any, batch_idx: int) -> Any:
        """Every path calls the user's step through this."""
        return self.modules[row].training_step(*((batch, batch_idx) if self._passes_batch_idx else (batch,)))
