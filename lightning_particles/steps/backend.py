"""A backend is one way to take a step: looped, vectorized or compiled."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_particles.data.batches import Batches
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.replica.trainer_proxy import Entry
from lightning_particles.runtime.lightning import LightningModule
from lightning_particles.steps.particles import Particles
from lightning_particles.steps.pooling import team_mean
from lightning_particles.vmap.reasons import NotVectorizable


@dataclass(frozen=True)
class Outcome:
    """What one step gave.

    Attributes:
        outputs: The dict that `on_train_batch_end` gets: stacked, or one for each row.
        entries: What was logged: one list with a particle axis in its values, or one list for each row.
    """

    outputs: Batches
    entries: list[list[Entry]]

    def losses(self, device: torch.device) -> tuple[list[int] | None, Tensor | None]:
        """The rows that returned a loss, or None if all did, and those losses, wherever they were computed."""
        outputs = self.outputs.separate
        if outputs is None:
            stacked = self.outputs.stacked
            return None, (stacked["loss"].reshape(-1).to(device) if "loss" in stacked else None)
        rows = [row for row, output in enumerate(outputs) if "loss" in output]
        given = [outputs[row]["loss"].to(device) for row in rows]
        losses = torch.stack([each.mean() if each.dim() else each for each in given]) if rows else None
        return (None if len(rows) == len(outputs) else rows), losses


class Backend:
    """May hold the group's gradients, optimizer state and metrics in a form of its own, until `release`.

    `check`, the constructor and `compute_gradients` raise NotVectorizable for what the backend cannot run, and then
    change nothing.

    Attributes:
        together: Whether the particles run as one, so that the first one's optimizer and schedulers stand for all.
    """

    together: ClassVar[bool]

    def __init__(self, particles: Particles) -> None:
        self.particles = particles

    @staticmethod
    def check(module: LightningModule) -> None:
        """Refuse what can be told without running a step."""

    @abstractmethod
    def compute_gradients(self, batches: Batches, batch_idx: int, will_update: bool) -> Outcome:
        """Run the user's step. With `will_update`, lone particles finish their gradients too.

        A team's members leave theirs to `pool_gradients` and `finish_gradients`.
        """

    def pool_gradients(self) -> None:
        """Give every member its team's mean gradient. This is collective over each team's ranks."""
        particles = self.particles
        for place, team in enumerate(particles.teams):
            if team.size == 1:
                continue
            like, gradients = particles.storage.row(place), self.gradients_of(place)
            like = {name: like[name] for name in particles.main.table.names if name in like}
            self.set_gradients(place, team_mean(gradients, like, team, particles.reduction == "exact"))

    @abstractmethod
    def gradients_of(self, team: int) -> dict[str, list[Tensor]]:
        """By parameter name, tensors that add up to the sum over the team's members here."""

    @abstractmethod
    def set_gradients(self, team: int, gradients: Mapping[str, Tensor]) -> None: ...

    @abstractmethod
    def finish_gradients(self, batch_idx: int) -> Outcome:
        """Run the user's gradient hooks on the pooled gradients, and clip them. It may raise NotVectorizable."""

    @abstractmethod
    def update(self) -> None:
        """Step the optimizers. A backend may already have done so, if no gradient had to be reduced first."""

    def call(self, hook: str, given: Sequence[Batches], batch_idx: int, moment: tuple[Any, ...]) -> Outcome:
        """Run a hook of every batch for all rows at once. Each row's output holds its `answer`."""
        raise NotVectorizable("the backend runs no hooks")

    def follow_values(self) -> None:
        """Follow a change of the group's searched values."""

    def held_gradients(self) -> set[str] | None:
        """The parameters whose gradients the backend holds, or None if the particles hold their own."""
        return None

    def flush_metrics(self) -> None:
        """Bring the particles' own metric objects up to date."""

    def release(self) -> None:
        """Hand everything back to the particles. The backend is spent afterwards."""

    def _share_schedule(self, optimizations: Sequence[Optimization]) -> None:
        schedule = self.particles.optimizations[0].schedule_state()
        for optimization in optimizations:
            optimization.load_schedule_state(schedule)
