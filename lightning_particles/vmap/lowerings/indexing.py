"""Lookups, views and properties of tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_particles.runtime.pytorch import batch_dim, is_batched, outside_vmap, physical
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.lowerings import lowers


@lowers(F.embedding, sample=lambda op, random: op(random(9, 3).argmax(1), random(3, 2), padding_idx=1))
def _embedding(axis: Axis, /, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Any:
    if padding_idx is None or not is_batched(weight):
        return NotImplemented
    # vmap joins the particles' tables, and then keeps the gradient from the first one's padding row alone.
    rows = F.embedding(input, weight, **options)
    return torch.where((input == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)


@lowers(Tensor.view, sample=lambda op, random: op(F.linear(random(5, 3), random(4, 3)), -1))
def _view(axis: Axis, /, tensor: Tensor, *shape: Any, **kwargs: Any) -> Any:
    # Other lowerings leave layouts that are not the ones for which the model's `view` calls were written.
    if kwargs or not is_batched(tensor) or isinstance(shape[0], torch.dtype):
        return NotImplemented
    return _reshape(Tensor.reshape, axis, tensor, *shape)


def _reshape(reshape: Callable[..., Tensor], axis: Axis, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Images get their gradient back in their own layout. A CPU kernel that meets two layouts is many times slower."""
    images = physical(input)
    if is_batched(input) and input.dim() == 4 and images.is_cpu and images.grad_fn and input.stride(1) == 1:
        with outside_vmap():
            images.register_hook(partial(_laid_out, torch.empty_like(images, device="meta").stride()))
    return reshape(input, *args, **kwargs)


def _laid_out(strides: tuple[int, ...], gradient: Tensor) -> Tensor:
    if gradient.stride() == strides:
        return gradient
    return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)


def _images_sample(arguments: tuple[Any, ...], op: Any, random: Any) -> Tensor:
    return op(F.conv2d(random(2, 2, 4, 4), random(3, 2, 3, 3)).relu(), *arguments)


for _name, _arguments in {"flatten": (1,), "reshape": ((2, -1),)}.items():
    for _operator in (getattr(torch, _name), getattr(Tensor, _name)):
        lowers(_operator, sample=partial(_images_sample, _arguments))(partial(_reshape, _operator))


@lowers(Tensor.requires_grad.__get__, sample=lambda op, random: random(2) * op(random(2)))  # type: ignore[attr-defined]
def _requires_grad(axis: Axis, tensor: Tensor) -> Any:
    # A batched tensor always says False, which would empty a penalty over the trainable parameters.
    return physical(tensor).requires_grad


@lowers(Tensor.is_leaf.__get__, sample=lambda op, random: random(2) * op(random(2) * 2))  # type: ignore[attr-defined]
def _is_leaf(axis: Axis, tensor: Tensor) -> Any:
    return physical(tensor).is_leaf


@lowers(Tensor.data.__get__, sample=lambda op, random: random(2) * op(random(2)))  # type: ignore[attr-defined]
def _data(axis: Axis, tensor: Tensor) -> Any:
    return axis.wrap(physical(tensor).data, batch_dim(tensor)) if is_batched(tensor) else NotImplemented
