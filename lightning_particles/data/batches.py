"""The batches of one training step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_particles.replica import attributes
from lightning_particles.runtime.trees import fresh, map_tensors, members, zip_trees


@dataclass
class Batches:
    """One of three forms: one batch for all, a batch whose tensors have a particle axis, or a list of batches.

    Attributes:
        is_ragged: Whether some batches in the list have fewer rows than others, as at the end of a stream.
    """

    shared: Any = None
    stacked: Any = None
    separate: list[Any] | None = None
    is_ragged: bool = False

    def of(self, row: int) -> Any:
        """One particle's batch. It is a view."""
        if self.separate is not None:
            return self.separate[row]
        if self.stacked is not None:
            return map_tensors(lambda tensor: tensor[row], self.stacked)
        return self.shared

    def apart(self, count: int) -> Batches:
        """A copy for each particle, which its hooks may edit."""
        return Batches(separate=[fresh(self.of(row)) for row in range(count)], is_ragged=self.is_ragged)

    def select(self, rows: slice) -> Batches:
        if self.separate is not None:
            return Batches(separate=self.separate[rows], is_ragged=self.is_ragged)
        if self.stacked is not None:
            return Batches(stacked=map_tensors(lambda tensor: tensor[rows], self.stacked))
        return self


class Unstackable(Exception):
    """Its text completes "The particles' batches ..."."""


def stack_batches(batches: Sequence[Any]) -> Any:
    """One new batch with a leading particle axis."""
    return zip_trees(_stack_leaf, batches)


def _stack_leaf(column: Sequence[Any]) -> Any:
    first = column[0]
    if isinstance(first, Tensor) and all(isinstance(each, Tensor) and each.shape == first.shape for each in column):
        return torch.stack(list(column))
    if isinstance(first, str | int | float | None) and all(attributes.same(first, each) for each in column):
        return first
    if members(first) is not None:
        raise Unstackable("differ in structure")
    what = "tensors of different shapes" if isinstance(first, Tensor) else f"{type(first).__name__} objects"
    raise Unstackable(f"hold {what}, which do not stack")
