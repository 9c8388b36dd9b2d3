"""Convolutions, pooling and BatchNorm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_particles.runtime.pytorch import is_batched
from lightning_particles.vmap.axis import Level
from lightning_particles.vmap.lowerings import lowers


def _channels_last(images: Tensor) -> Tensor:
    # `contiguous` would leave a one-channel image ambiguous, and the kernels would then take the slow layout.
    return images.to(memory_format=torch.channels_last)


def _fold(level: Level, images: Tensor) -> Tensor:
    """`[batch, particles * channels, ...]`"""
    return level.unwrap(images).transpose(0, 1).flatten(1, 2)


def _unfold(level: Level, images: Tensor) -> Tensor:
    return level.wrap(images.unflatten(1, (level.size, -1)), 1)


@lowers(F.conv2d, sample=lambda op, random: op(random(2, 4, 5, 5), random(6, 2, 3, 3), random(6), 2, 1, 1, 2))
def _conv2d(
    level: Level,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not is_batched(weight) or input.dim() != 4:
        return NotImplemented
    if is_batched(input) or groups > 1:
        input, groups = _fold(level, input), groups * level.size
    filters = _channels_last(level.unwrap(weight).flatten(0, 1))
    biases = None if bias is None else level.unwrap(bias).flatten()
    return _unfold(level, F.conv2d(_channels_last(input), filters, biases, stride, padding, dilation, groups))


def _pool2d(pool: Callable[..., Tensor], level: Level, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not is_batched(input) or input.dim() != 4 or kwargs.get("return_indices"):
        return NotImplemented
    return _unfold(level, pool(_fold(level, input), *args, **kwargs))


for _pool in (F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d):
    lowers(_pool, sample=lambda op, random: op(random(2, 3, 4, 4), 2))(partial(_pool2d, _pool))


@lowers(F.batch_norm, sample=lambda op, random: op(random(5, 3), random(3).detach(), torch.ones(3)))
def _batch_norm(level: Level, input: Tensor, running_mean: Any, running_var: Any, **options: Any) -> Any:
    # Each particle has its own statistics, even in a frozen backbone. While they agree, it runs once for all.
    shared = not any(is_batched(each) for each in (input, *options.values()) if isinstance(each, Tensor))
    if options["training"] or not shared or running_mean is None or running_var is None:
        return NotImplemented
    stacks = [level.unwrap(running_mean), level.unwrap(running_var)]
    if any(stack.requires_grad or not torch.equal(stack[1:], stack[:-1]) for stack in stacks):
        return NotImplemented
    return F.batch_norm(input, stacks[0][0], stacks[1][0], **options)
