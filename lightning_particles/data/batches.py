"""The batches of one training step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lightning_particles.runtime.trees import fresh, map_tensors


@dataclass
class Batches:
    """One of three forms: one batch for all, a batch whose tensors have a particle axis, or a list of batches."""

    shared: Any = None
    stacked: Any = None
    separate: list[Any] | None = None

    def of(self, row: int) -> Any:
        """One particle's batch. It is a view."""
        if self.separate is not None:
            return self.separate[row]
        if self.stacked is not None:
            return map_tensors(lambda tensor: tensor[row], self.stacked)
        return self.shared

    def apart(self, count: int) -> Batches:
        """A copy for each particle, which its hooks may edit."""
        return Batches(separate=[fresh(self.of(row)) for row in range(count)])

    def select(self, rows: slice) -> Batches:
        if self.separate is not None:
            return Batches(separate=self.separate[rows])
        if self.stacked is not None:
            return Batches(stacked=map_tensors(lambda tensor: tensor[rows], self.stacked))
        return self
