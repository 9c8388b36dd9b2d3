"""The particles of one shape on one rank."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_particles.particles.species import holders, share_table
from lightning_particles.population.keys import derive, seed_all
from lightning_particles.population.roles import Role, check_roles
from lightning_particles.population.storage import Storage, checksums
from lightning_particles.replica import attributes
from lightning_particles.replica.main_model import Face
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.packing import ABSENT
from lightning_particles.replica.shared_objects import Edits
from lightning_particles.replica.state import State
from lightning_particles.replica.trainer_proxy import Seat, unseated
from lightning_particles.rules.view import SEARCH
from lightning_particles.runtime.lightning import overrides, takes_batch_idx
from lightning_particles.runtime.process import alone
from lightning_particles.runtime.trees import on_cpu
from lightning_particles.search.history import Trail
from lightning_particles.search.values import Tuning
from lightning_particles.steps.edits import WeightEdits
from lightning_particles.vmap.reasons import NotVectorizable


@dataclass
class News:
    """Events in the turns of one rank's particles.

    Attributes:
        errors: What particles raised, by global index.
        edits: What the heard particle did to the surroundings.
        shared: What the group's first particle made of parameters that all share.
        maintained: The parameters that it edits outside the optimizer.
    """

    errors: dict[int, Exception] = field(default_factory=dict)
    edits: Edits = field(default_factory=dict)
    shared: dict[str, Tensor] = field(default_factory=dict)
    maintained: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Group:
    """Their storage, modules, seats, optimizers and health.

    Args:
        indices: The particles' global indices, which key their random numbers.
        first_index: That of the first particle of the group, on whichever rank it is.
        rehearses: The module to copy in place of the face, for a throw-away group that must leave no trace.

    Attributes:
        sick: Turns NaN for a particle whose loss was not finite.
        news: What happened in the particles' turns that the other ranks must hear of.
        shared_gradients: For each parameter that the species shares, the particles' gradients of the last update.
        kept: What each kind of path keeps from one of its instances to the next.
    """

    def __init__(
        self,
        face: Face,
        roles: Mapping[str, Role],
        indices: range,
        seed: int,
        first_index: int = 0,
        rehearses: Any = None,
    ) -> None:
        self.face, self.indices, self.seed = face, indices, seed
        self.trainer = trainer = face.module.trainer.real
        self.device = trainer.strategy.root_device
        self._first_index, self.is_rehearsal = first_index, (rehearsal := rehearses is not None)
        with unseated(prototype := rehearses if rehearsal else face.module):
            self.storage = Storage(prototype, roles, len(indices))
        self.modules: list[Any] = list(self.storage.modules)
        optimize = Optimization.of if face.optimization.optimizers else None
        self.seats = [
            Seat(trainer, module, index == 0 and not rehearsal, optimize, rehearsal)
            for index, module in zip(indices, self.modules, strict=True)
        ]
        self.optimizations = [seat.optimization for seat in self.seats]
        # Without a Particle in it, there is only the structure to check, which all copies have alike.
        for module in () if rehearsal else self.modules[: None if list(holders(face.module)) else 1]:
            share_table(module, face.table)
        self.tuning, self.news = Tuning(), News()
        self.trail: Trail | None = None
        self.sick = torch.zeros(len(indices), device=self.device)
        self.shared_gradients: dict[str, Tensor] = {}
        self.kept: dict[Any, Any] = {}
        self.frozen = [name for name, role in roles.items() if role is Role.FROZEN]
        self._frozen_sums = checksums(face.module, [] if rehearsal else self.frozen)
        self._passes_batch_idx = takes_batch_idx(prototype.training_step)

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, rows: slice) -> "Group":
        """Some of these particles, as a group that shares all that they have with this one."""
        part, storage = copy.copy(self), copy.copy(self.storage)
        for name in ("indices", "modules", "seats", "optimizations", "sick"):
            setattr(part, name, getattr(self, name)[rows])
        storage.stacked = {name: stack[rows] for name, stack in storage.stacked.items()}
        storage.modules, storage.count = storage.modules[rows], len(part)
        part.storage, part.tuning, part.shared_gradients = storage, self.tuning.of(rows), {}
        part.kept = self.kept.setdefault((rows.start, rows.stop), {})
        return part

    def move_to(self, device: torch.device) -> None:
        """Call this inside `Stepper.as_particles`."""
        for table in (self.storage.stacked, self.storage.shared):
            table.update({name: tensor.to(device) for name, tensor in table.items()})
        for module in self.modules:
            module.to(device)
        self.storage.collect()

    def read(self, row: int, accumulating: bool = False) -> dict[str, Any]:
        """One whole particle, in which tensors may be views. Call this inside `Stepper.as_particles`."""
        module, optimization = self.modules[row], self.optimizations[row]
        with self._unheard(row, "on_save_checkpoint"):
            state = State.read(module, self.face.start(), optimization).for_training(module, optimization, accumulating)
        state = replace(state, tensors={name: stack[row] for name, stack in self.storage.stacked.items()})
        search = {"trail": self.trail.positions[row], "reported": self.tuning.reported_of(row)} if self.trail else {}
        return on_cpu(vars(state) | {"sick": not bool(self.sick[row].isfinite())} | search)

    def write(self, row: int, saved: Mapping[str, Any], with_optimizers: bool = True, restart: bool = False) -> None:
        """Copy in what `read` gave. A restart also undoes all else. Call this inside `Stepper.as_particles`."""
        module, start = self.modules[row], self.face.start()
        own = {name: tensor for name, tensor in saved["tensors"].items() if name in self.storage.stacked}
        undone = {path: start.get(path, ABSENT) for path in attributes.changes(module, start)} if restart else {}
        state = replace(
            State(**{key: saved[key] for key in vars(State())}),
            tensors=own,
            attributes=undone | saved["attributes"],
            trainable=[name for name in saved["trainable"] if name not in self.frozen] if with_optimizers else None,
        )
        with self._unheard(row, "on_load_checkpoint"):
            state.write(module, self.optimizations[row] if with_optimizers else None)
        if SEARCH in own:
            self.storage.stacked[SEARCH][row] = own[SEARCH]
        if self.trail and self.trail.steps and "trail" in saved:
            self.trail.positions[row] = saved["trail"]
        self.sick[row] = torch.nan if saved["sick"] else 0.0

    def repeat(self, hook: str) -> None:
        """Run a hook that the particles missed, for what it sets up. Call this inside `Stepper.as_particles`."""
        for row, (module, seat) in enumerate(zip(self.modules, self.seats, strict=True)):
            with self._unheard(row, hook):
                getattr(module, hook)()
            seat.take_entries()

    @contextmanager
    def _unheard(self, row: int, hook: str) -> Iterator[None]:
        """The checkpoint hooks are heard where they run for the best."""
        seat = self.seats[row]
        if not overrides(self.modules[row], hook):
            yield
            return
        with alone(self.trainer), seat.unheard(), seat.turn(hook, watch_files=self.indices[row] == self._first_index):
            yield

    def healthy(self) -> Tensor:
        return self.storage.healthy() & self.sick.isfinite().cpu()

    @contextmanager
    def turn(self, row: int, hook: str, watch_weights: bool) -> Iterator[None]:
        """Run the user's code on one particle, as if no other had. If that raises, the particle is dead."""
        module, seat, index, news = self.modules[row], self.seats[row], self.indices[row], self.news
        first, shared = index == self._first_index, {name: each.clone() for name, each in self.storage.shared.items()}
        watch = WeightEdits(module, news.maintained.add) if first and watch_weights else nullcontext()
        try:
            with seat.turn(hook, watch_files=index == self._first_index + 1 and not self.is_rehearsal), watch:
                yield
        except Exception as error:
            if self.is_rehearsal:
                raise
            self.sick[row], news.errors[index] = torch.nan, error
            seat.take_entries()
        if seat.is_global_zero:
            news.edits |= seat.edits
        for name, before in shared.items():
            parameter, tensor = module.get_parameter(name), self.storage.shared[name]
            if not attributes.same(parameter.detach(), before):
                news.shared |= {name: parameter.detach().to("cpu", copy=True)} if first else {}
            parameter.data = tensor.copy_(before)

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
        """Every path calls the user's step through this: in a particle's turn, or once for all."""
        seat, arguments = self.seats[row], (batch, batch_idx) if self._passes_batch_idx else (batch,)
        if seat.in_turn:
            return self.modules[row].training_step(*arguments)
        with seat.turn("training_step"):
            output = self.modules[row].training_step(*arguments)
        if seat.edits:
            raise NotVectorizable(f"training_step edits {'.'.join(map(str, next(iter(seat.edits))))}")
        return output
