"""The batches of one training step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_particles.replica.attributes import same
from lightning_particles.runtime import pytorch
from lightning_particles.vmap.axis import NotVectorizable, is_flat, map_tensors


def fresh(batch: Any) -> Any:
    """A copy for one reader, since steps pop keys and scale inputs in place."""
    if is_flat(batch):
        return map_tensors(torch.clone, batch)
    return apply_to_collection(batch, Tensor, torch.clone, allow_frozen=True)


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

    def stack(self) -> Any:
        """A new batch with a particle axis, or None if the batch is shared."""
        if self.separate is None:
            return None if self.stacked is None else fresh(self.stacked)
        flat = [pytorch.tree_flatten(batch) for batch in self.separate]
        if any(structure != flat[0][1] for _, structure in flat):
            raise NotVectorizable("the particles' batches differ in structure; batches='shared' avoids that")
        columns = zip(*(leaves for leaves, _ in flat), strict=True)
        return pytorch.tree_unflatten([_stack_leaf(column) for column in columns], flat[0][1])


def _stack_leaf(column: tuple[Any, ...]) -> Any:
    first = column[0]
    if isinstance(first, Tensor) and all(isinstance(each, Tensor) and each.shape == first.shape for each in column):
        return torch.stack(column)
    if isinstance(first, str | int | float | None) and all(same(first, each) for each in column):
        return first
    what = "tensors of different shapes" if isinstance(first, Tensor) else f"{type(first).__name__} objects"
    raise NotVectorizable(f"the particles' batches hold {what}, which do not stack; batches='shared' avoids that")
