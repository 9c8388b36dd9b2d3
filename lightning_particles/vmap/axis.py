"""A vmap level in which a module's tensors stand for all particles at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_particles.runtime import pytorch
from lightning_particles.runtime.trees import map_tensors


class NotVectorizable(Exception):
    """Its text completes the sentence "Looping over the particles, because ..."."""


def reason_for(error: Exception, step: str) -> str:
    if isinstance(error, NotVectorizable):
        return str(error)
    text = " ".join(str(error).split())
    if ".item()" in text or "data-dependent control flow" in text:
        return f"{step} reads a tensor's value in Python (.item(), float() or `if tensor`)"
    return f"{step} does not run under vmap ({type(error).__name__}: {text.split('. ')[0][:160]})"


@dataclass(frozen=True)
class Level:
    """Converts between a tensor as the step sees it and the real one with a particle axis."""

    number: int
    size: int

    def wrap(self, stacked: Tensor, dim: int = 0) -> Tensor:
        return pytorch.add_batch_dim(stacked, dim, self.number)

    def unwrap(self, tensor: Tensor) -> Tensor:
        """A tensor that is the same for all particles is expanded."""
        return pytorch.remove_batch_dim(tensor, self.number, self.size, 0)

    def wrap_all(self, tree: Any) -> Any:
        return map_tensors(self.wrap, tree)

    def unwrap_all(self, tree: Any) -> Any:
        return map_tensors(self.unwrap, tree)


@contextmanager
def particle_axis(size: int) -> Iterator[Level]:
    # Compiled code is built for one particle; its eager form is what gets batched.
    with torch.compiler.set_stance("force_eager"), pytorch.vmap_level(size) as number:
        yield Level(number, size)
