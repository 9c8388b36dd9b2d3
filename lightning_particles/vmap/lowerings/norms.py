"""Normalisations of activations and of weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_particles.runtime.pytorch import is_batched, outside_vmap, weight_norm
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.lowerings import lowers
from lightning_particles.vmap.lowerings.conv import fold, unfold


@lowers(F.batch_norm, sample=lambda op, random: op(random(5, 3), random(3).detach(), torch.ones(3), random(3)))
def _batch_norm(axis: Axis, /, input: Tensor, running_mean: Any, running_var: Any, **options: Any) -> Any:
    statistics = (running_mean, running_var)
    # Each particle has its own statistics, even in a frozen backbone. While they agree, it runs once for all.
    if not any(is_batched(each) for each in (input, *options.values()) if isinstance(each, Tensor)):
        if options["training"] or running_mean is None or running_var is None:
            return NotImplemented
        stacks = [axis.unwrap(each) for each in statistics]
        if any(stack.requires_grad for stack in stacks) or not all(map(axis.agrees, statistics)):
            return NotImplemented
        return F.batch_norm(input, stacks[0][0], stacks[1][0], **options)
    if options["training"] and not all(each is None or is_batched(each) for each in statistics):
        return NotImplemented
    # The particles' channels side by side. Unlike vmap's rule, this keeps the kernel's mix of precisions.
    if options["training"]:  # The kernel updates the statistics, so it must be given views.
        mean, variance = (None if each is None else axis.unwrap(each).view(-1) for each in statistics)
    else:
        mean, variance = (_joined(axis, each) for each in statistics)
    options |= {name: _joined(axis, options[name]) for name in ("weight", "bias")}
    rows = axis.unwrap(input)
    by_channel = rows.movedim(1, -1)
    if by_channel.is_contiguous():  # as a linear layer leaves it, and its gradient
        with outside_vmap():
            result = F.batch_norm(by_channel.view(1, axis.size * rows.shape[2], -1), mean, variance, **options)
            result = result.view(by_channel.shape).movedim(-1, 1)
        return axis.wrap(result)
    joined = fold(axis, input)
    with outside_vmap():  # vmap cannot ask whether cuDNN takes the layout
        result = F.batch_norm(joined, mean, variance, **options)
    return unfold(axis, result)


@lowers(F.group_norm, sample=lambda op, random: op(random(2, 4, 3), 2, random(4), random(4)))
def _group_norm(
    axis: Axis, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    if not any(is_batched(each) for each in (input, weight, bias) if each is not None):
        return NotImplemented
    # The kernel for channels that come last takes the variance in one pass, which loses digits.
    joined = fold(axis, input).contiguous()
    result = F.group_norm(joined, num_groups * axis.size, _joined(axis, weight), _joined(axis, bias), eps)
    return unfold(axis, result)


@lowers(weight_norm, sample=lambda op, random: op(random(4, 3), random(4, 1), 0))
def _weight_norm(axis: Axis, v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if not (is_batched(v) or is_batched(g)):
        return NotImplemented
    others = [each for each in range(v.dim()) if each != dim]
    return v * (g / (torch.linalg.vector_norm(v, dim=others, keepdim=dim != -1) if others else v.abs()))


def _joined(axis: Axis, channels: Tensor | None) -> Any:
    return None if channels is None else axis.unwrap(channels).flatten()
