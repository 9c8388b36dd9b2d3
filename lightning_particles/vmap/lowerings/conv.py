"""Convolutions and pooling."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_particles.runtime.pytorch import is_batched, outside_vmap
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.lowerings import lowers
from lightning_particles.vmap.lowerings.linear import affine

# Up to this many entries of a particle's windows, copying them for a matrix product beats a grouped convolution.
_FEW_WINDOWS = 24_000


def _channels_last(images: Tensor) -> Tensor:
    # `contiguous` would leave a one-channel image ambiguous, and the kernels would then take the slow layout.
    return images.to(memory_format=torch.channels_last)


def fold(axis: Axis, images: Tensor) -> Tensor:
    """`[batch, particles * channels, ...]`"""
    return axis.unwrap(images).transpose(0, 1).flatten(1, 2)


def unfold(axis: Axis, images: Tensor) -> Tensor:
    return axis.wrap(images.unflatten(1, (axis.size, -1)), 1)


@lowers(F.conv2d, sample=lambda op, random: op(random(2, 4, 5, 5), random(6, 2, 3, 3), random(6), 2, 1, 1, 2))
def _conv2d(
    axis: Axis,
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
        input = fold(axis, input)
        groups *= axis.size
    filters = _channels_last(axis.unwrap(weight).flatten(0, 1))
    biases = None if bias is None else axis.unwrap(bias).flatten()
    return unfold(axis, F.conv2d(_channels_last(input), filters, biases, stride, padding, dilation, groups))


@lowers(F.conv1d, sample=lambda op, random: op(random(2, 4, 7), random(6, 2, 3), random(6), 2, (1,), 1, 2))
def _conv1d(
    axis: Axis,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not is_batched(weight) or input.dim() != 3:
        return NotImplemented
    sizes = _planar(stride, 1), _planar(padding, 0), _planar(dilation, 1)
    if groups == 1 and input.is_cpu and not isinstance(padding, str):
        result = _as_product(axis, input, weight, bias, *(each[1] for each in sizes))
        if result is not NotImplemented:
            return result
    # As an image of height 1, for which there is a layout with the channels last.
    return _conv2d(axis, input.unsqueeze(2), weight.unsqueeze(2), bias, *sizes, groups).squeeze(2)


def _as_product(
    axis: Axis, input: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int
) -> Any:
    """Windows as columns. Examples come last in memory, so that gathering them copies whole rows."""
    batch, channels, length = input.shape
    width = weight.shape[2]
    count = (length + 2 * padding - dilation * (width - 1) - 1) // stride + 1
    if not 0 < channels * width * count * batch <= _FEW_WINDOWS or padding < 0:
        return NotImplemented
    points, filters, biases = axis.unwrap(input), axis.unwrap(weight), axis.unwrap_all(bias)
    with outside_vmap():
        points = F.pad(points.permute(0, 2, 3, 1), (0, 0, padding, padding)).contiguous()
        places = torch.arange(width).unsqueeze(1) * dilation + torch.arange(0, count * stride, stride)
        columns = points.index_select(2, places.flatten()).view(axis.size, -1, count * batch)
        result = affine(filters.flatten(2), columns, biases)
        result = result.view(axis.size, -1, count, batch).permute(0, 3, 1, 2)
    return axis.wrap(result)


def _planar(size: Any, height: int) -> Any:
    if isinstance(size, str):
        return size
    return height, size if isinstance(size, int) else size[0]


def _pool2d(pool: Callable[..., Tensor], axis: Axis, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not is_batched(input) or input.dim() != 4 or kwargs.get("return_indices"):
        return NotImplemented
    return unfold(axis, pool(fold(axis, input), *args, **kwargs))


for _pool in (F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d):
    lowers(_pool, sample=lambda op, random: op(random(2, 3, 4, 4), 2))(partial(_pool2d, _pool))
