"""Reductions into a tensor by index, for which vmap has no rule or one that runs row by row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_particles.runtime.pytorch import is_batched
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.lowerings import lowers


def _scatter_reduce(
    axis: Axis, input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if not any(map(is_batched, (input, index, src))) or not input.dim():
        return NotImplemented
    stacks = axis.unwrap(input), dim % input.dim() + 1, axis.unwrap(index), axis.unwrap(src)
    return axis.wrap(torch.scatter_reduce(*stacks, reduce, include_self=include_self))


def _index_reduce(
    axis: Axis, input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if not any(map(is_batched, (input, index, source))):
        return NotImplemented
    spread = _spread(index, dim, source)
    return _scatter_reduce(axis, input, dim, spread, source, reduce, include_self=include_self)


def _index_add(axis: Axis, input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    if not is_batched(index) or not input.dim():
        return NotImplemented
    return input.scatter_add(dim, _spread(index, dim, source), source if alpha == 1 else alpha * source)


def _spread(index: Tensor, dim: int, source: Tensor) -> Tensor:
    shape = [-1 if each == dim % source.dim() else 1 for each in range(source.dim())]
    return index.long().reshape(shape).expand_as(source)


def _in_place(kernel: Callable[..., Any], axis: Axis, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = kernel(axis, input.clone(), *args, **kwargs)
    return result if result is NotImplemented else input.copy_(result)


def _sample(index_shape: tuple[int, ...], reduce: tuple[str, ...], op: Any, random: Any) -> Tensor:
    return op(random(3, 2).clone(), 0, random(*index_shape, 3).argmax(-1), random(5, 2), *reduce)


for _name, _kernel, _shape, _reduce in (
    ("scatter_reduce", _scatter_reduce, (5, 2), ("amax",)),
    ("index_reduce", _index_reduce, (5,), ("mean",)),
    ("index_add", _index_add, (5,), ()),
):
    _call = partial(_sample, _shape, _reduce)
    lowers(getattr(torch, _name), getattr(Tensor, _name), sample=_call)(_kernel)
    lowers(getattr(Tensor, f"{_name}_"), sample=_call)(partial(_in_place, _kernel))


@lowers(Tensor.scatter_, sample=lambda op, random: op(random(3, 2).clone(), 1, random(3, 1, 2).argmax(2), 1.0))
def _scatter_in_place(axis: Axis, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return input.copy_(input.clone().scatter(*args, **kwargs)) if is_batched(input) else NotImplemented
