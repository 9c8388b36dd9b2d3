"""Batched tensors that outlive their call. Any use of one would fail, so each becomes the first row's tensor."""

import gc
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lightning_particles.replica.attributes import is_record
from lightning_particles.runtime import graph, pytorch


def survivors(made: Sequence[weakref.ref[Tensor]]) -> list[Tensor]:
    tensors = [reference() for reference in made]
    alive = {id(tensor): tensor for tensor in tensors if tensor is not None}
    return [tensor for tensor in alive.values() if pytorch.is_batched(tensor)]


def left_module(made: Sequence[weakref.ref[Tensor]], module: nn.Module) -> bool:
    """Whether something other than the module holds one of these. Cycles that are garbage do not count."""
    if not survivors(made):
        return False
    held = {id(value) for _, _, value in graph.walk([module], _state_children)}
    for generation in range(3):
        if all(id(tensor) in held for tensor in survivors(made)):
            return False
        gc.collect(generation)
    return any(id(tensor) not in held for tensor in survivors(made))


def rows_of(tensor: Tensor) -> Tensor:
    return pytorch.physical(tensor).movedim(pytorch.batch_dim(tensor), 0)


def make_plain(tensor: Tensor) -> None:
    pytorch.swap_tensors(tensor, rows_of(tensor)[0].detach().clone())


def _state_children(value: Any) -> list[graph.Edge]:
    """Only the places that a `Snapshot` watches. A tensor in any other place has left the module."""
    if isinstance(value, dict | list | tuple | set | deque):
        return [(value, key, item) for key, item in graph.items(value)]
    if isinstance(value, nn.Module) or is_record(value):
        return _state_children(vars(value))
    return []
