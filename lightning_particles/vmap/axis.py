"""A vmap level in which a module's tensors stand for all particles at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.population.storage import named_tensors
from lightning_particles.runtime import pytorch

Slot = tuple[dict[str, Any], str]
_ABSENT = object()


class NotVectorizable(Exception):
    """Its text completes the sentence "Looping over the particles, because ..."."""


def reason_for(error: Exception, step: str) -> str:
    if isinstance(error, NotVectorizable):
        return str(error)
    text = " ".join(str(error).split())
    if ".item()" in text or "data-dependent control flow" in text:
        return f"{step} reads a tensor's value in Python (.item(), float() or `if tensor`)"
    return f"{step} does not run under vmap ({type(error).__name__}: {text.split('. ')[0][:160]})"


def is_flat(tree: Any) -> bool:
    """Whether this is a plain sequence of tensors, as most batches are. Those need no walk through a tree."""
    return type(tree) in (list, tuple) and all(isinstance(each, Tensor) for each in tree)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    return type(tree)(map(function, tree)) if is_flat(tree) else pytorch.tree_map_only(Tensor, function, tree)


@dataclass(frozen=True)
class Level:
    """Converts between a tensor as the step sees it and the real one with a particle axis."""

    number: int
    size: int

    def wrap(self, stacked: Tensor, dim: int = 0) -> Tensor:
        return pytorch.add_batch_dim(stacked, dim, self.number)

    def unwrap(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """A tensor that is the same for all particles is expanded."""
        return pytorch.remove_batch_dim(tensor, self.number, self.size, dim)

    def wrap_all(self, tree: Any) -> Any:
        return map_tensors(self.wrap, tree)

    def unwrap_all(self, tree: Any) -> Any:
        return map_tensors(self.unwrap, tree)


@contextmanager
def particle_axis(size: int) -> Iterator[Level]:
    # Compiled code is built for one particle; its eager form is what gets batched.
    with torch.compiler.set_stance("force_eager"), pytorch.vmap_level(size) as number:
        yield Level(number, size)


def tensor_slots(module: nn.Module) -> dict[str, list[Slot]]:
    """Every place where the module holds each parameter and buffer. A tied one has several."""
    names = {id(tensor): name for name, tensor in named_tensors(module)}
    slots: dict[str, list[Slot]] = {name: [] for name in names.values()}
    for layer in module.modules():
        for table in pytorch.tensor_tables(layer):
            for key, tensor in table.items():
                if tensor is not None:
                    slots[names[id(tensor)]].append((table, key))
    return slots


def placements(slots: Mapping[str, list[Slot]], values: Mapping[str, Any]) -> list[tuple[Slot, Any]]:
    return [(slot, value) for name, value in values.items() for slot in slots.get(name, ())]


@contextmanager
def placed(assignments: Iterable[tuple[Slot, Any]]) -> Iterator[None]:
    """Put values into dicts for the block."""
    earlier = []
    for (table, key), value in assignments:
        earlier.append((table, key, table.get(key, _ABSENT)))
        table[key] = value
    try:
        yield
    finally:
        for table, key, value in reversed(earlier):
            if value is _ABSENT:
                table.pop(key, None)
            else:
                table[key] = value
