"""Batched tensors that outlive their call. Any use of one would fail, so each becomes the first row's tensor."""

import gc
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lightning_particles.replica.attributes import SCALARS, is_record
from lightning_particles.runtime import pytorch


def survivors(made: Sequence[weakref.ref[Tensor]]) -> list[Tensor]:
    alive = {id(tensor): tensor for reference in made if (tensor := reference()) is not None}
    return [tensor for tensor in alive.values() if pytorch.is_batched(tensor)]


def left_module(made: Sequence[weakref.ref[Tensor]], module: nn.Module) -> bool:
    """Whether something other than the module holds one of these. Cycles that are garbage do not count."""
    for generation in (0, 1, 2, None):
        if not survivors(made):
            return False
        if generation is not None:
            if generation == 0:
                held = _held_by(module)
            if all(id(tensor) in held for tensor in survivors(made)):
                return False
            gc.collect(generation)
    return any(id(tensor) not in held for tensor in survivors(made))


def rows_of(tensor: Tensor) -> Tensor:
    return pytorch.physical(tensor).movedim(pytorch.batch_dim(tensor), 0)


def make_plain(tensor: Tensor) -> None:
    pytorch.swap_tensors(tensor, rows_of(tensor)[0].detach().clone())


def _held_by(module: nn.Module) -> set[int]:
    seen: set[int] = set()
    waiting: list[Any] = [module]
    while waiting:
        if type(value := waiting.pop()) in SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list | tuple | set | deque):
            waiting += value
        elif isinstance(value, nn.Module) or is_record(value):
            waiting += vars(value).values()
    return seen
