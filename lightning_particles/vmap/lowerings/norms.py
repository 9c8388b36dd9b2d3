"""Normalisations of activations and of weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_particles.runtime.pytorch import is_batched, outside_vmap, weight_norm
from lightning_particles.vmap.axis import Level
from lightning_particles.vmap.lowerings import lowers
from lightning_particles.vmap.lowerings.conv import fold, unfold


@lowers(F.batch_norm, sample=lambda op, random: op(random(5, 3), random(3).detach(), torch.ones(3), random(3)))
def _batch_norm(level: Level, input: Tensor, running_mean: Any, running_var: Any, **options: Any) -> Any:
    statistics = (running_mean, running_var)
    # Each particle has its own statistics, even in a frozen backbone. While they agree, it runs once for all.
    if not any(is_batched(each) for each in (input, *options.values()) if isinstance(each, Tensor)):
        if options["training"] or running_mean is None or running_var is None:
            return NotImplemented
        stacks = [level.unwrap(each) for each in statistics]
        if any(stack.requires_grad for stack in stacks) or not all(map(level.agrees, statistics)):
            return NotImplemented
        return F.batch_norm(input, stacks[0][0], stacks[1][0], **options)
    if options["training"] and not all(each is None or is_batched(each) for each in statistics):
        return NotImplemented
    # The particles' channels side by side. Unlike vmap's rule, this keeps the kernel's mix of precisions.
    mean, variance = (
        each if each is None else level.unwrap(each).view(-1) if options["training"] else _joined(level, each)
        for each in statistics
    )
    options |= {name: _joined(level, options[name]) for name in ("weight", "bias")}
    rows = level.unwrap(input)
    if (by_channel := rows.movedim(1, -1)).is_contiguous():  # as a linear layer leaves it, and its gradient
        with outside_vmap():
            result = F.batch_norm(by_channel.view(1, level.size * rows.shape[2], -1), mean, variance, **options)
            result = result.view(by_channel.shape).movedim(-1, 1)
        return level.wrap(result)
    joined = fold(level, input)
    with outside_vmap():  # vmap cannot ask whether cuDNN takes the layout
        result = F.batch_norm(joined, mean, variance, **options)
    return unfold(level, result)


@lowers(F.group_norm, sample=lambda op, random: op(random(2, 4, 3), 2, random(4), random(4)))
def _group_norm(
    level: Level, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    if not any(is_batched(each) for each in (input, weight, bias) if each is not None):
        return NotImplemented
    # The kernel for channels that come last takes the variance in one pass, which loses digits.
    joined = fold(level, input).contiguous()
    result = F.group_norm(joined, num_groups * level.size, _joined(level, weight), _joined(level, bias), eps)
    return unfold(level, result)


@lowers(weight_norm, sample=lambda op, random: op(random(4, 3), random(4, 1), 0))
def _weight_norm(level: Level, v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if not (is_batched(v) or is_batched(g)):
        return NotImplemented
    others = [each for each in range(v.dim()) if each != dim]
    return v * (g / (torch.linalg.vector_norm(v, dim=others, keepdim=dim != -1) if others else v.abs()))


def _joined(level: Level, channels: Tensor | None) -> Any:
    return None if channels is None else level.unwrap(channels).flatten()
