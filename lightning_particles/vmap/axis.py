"""A vmap level in which a module's tensors stand for all particles at once."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_particles.runtime import pytorch
from lightning_particles.runtime.trees import map_tensors
from lightning_particles.vmap.draws import KeyedDraws
from lightning_particles.vmap.edits import Edits
from lightning_particles.vmap.reasons import NotVectorizable, reason_for

__all__ = ["Level", "NotVectorizable", "particle_axis", "reason_for"]


@dataclass
class Level:
    """Converts between a tensor as the step sees it and the real one with a particle axis.

    Attributes:
        made: The tensors that the step was given, none of which may outlive the level.
    """

    number: int
    size: int
    draws: KeyedDraws
    edits: Edits
    made: list[weakref.ref[Tensor]] = field(default_factory=list)

    def wrap(self, stacked: Tensor, dim: int = 0) -> Tensor:
        tensor = pytorch.add_batch_dim(stacked, dim, self.number)
        self.made.append(weakref.ref(tensor))
        return tensor

    def unwrap(self, tensor: Tensor) -> Tensor:
        """A tensor that is the same for all particles is expanded."""
        return pytorch.remove_batch_dim(tensor, self.number, self.size, 0)

    def wrap_all(self, tree: Any) -> Any:
        return map_tensors(self.wrap, tree)

    def unwrap_all(self, tree: Any) -> Any:
        return map_tensors(self.unwrap, tree)


@contextmanager
def particle_axis(size: int, draws: KeyedDraws, edits: Edits) -> Iterator[Level]:
    # Compiled code is built for one particle; its eager form is what gets batched.
    with torch.compiler.set_stance("force_eager"), pytorch.vmap_level(size) as number:
        yield Level(number, size, draws, edits)
