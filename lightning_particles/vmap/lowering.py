"""Batched kernels for the calls where vmap's own rules are slow or wrong.

Each function takes the level and the call's arguments, and returns NotImplemented to leave the call to vmap.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lightning_particles.runtime.pytorch import is_batched
from lightning_particles.vmap.axis import Level
from lightning_particles.vmap.draws import KeyedDraws

_RANDOM = re.compile(
    "dropout|^rand|bernoulli|normal_?$|uniform|multinomial|poisson|exponential|geometric|cauchy|gumbel|rrelu"
    "|binomial|_gamma|dirichlet|attention|fractional"
)


def _linear(level: Level, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not is_batched(weight) or weight.dim() != 2:
        return NotImplemented
    # Features come before examples in memory, so the weights and their gradients are used as stored, with no copy.
    weights = level.unwrap(weight)
    size, outputs, inputs = weights.shape
    biases, is_table = None if bias is None else level.unwrap(bias), input.dim() == 2
    if is_batched(input):
        columns = (level.unwrap(input) if is_table else level.unwrap(input).reshape(size, -1, inputs)).mT
        result = torch.bmm(weights, columns) if biases is None else torch.baddbmm(biases.unsqueeze(2), weights, columns)
    else:
        rows, columns = weights.reshape(-1, inputs), (input if is_table else input.reshape(-1, inputs)).mT
        result = torch.mm(rows, columns) if biases is None else torch.addmm(biases.reshape(-1, 1), rows, columns)
        result = result.view(size, outputs, -1)
    result = result.mT
    return level.wrap(result if is_table else result.view(size, *input.shape[:-1], outputs))


def _channels_last(images: Tensor) -> Tensor:
    # `contiguous` would leave a one-channel image ambiguous, and the kernels would then take the slow layout.
    return images.to(memory_format=torch.channels_last)


def _fold(level: Level, images: Tensor) -> Tensor:
    """`[batch, particles * channels, ...]`"""
    return level.unwrap(images, 1).flatten(1, 2)


def _unfold(level: Level, images: Tensor) -> Tensor:
    return level.wrap(images.unflatten(1, (level.size, -1)), 1)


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


def _batch_norm(level: Level, input: Tensor, running_mean: Any, running_var: Any, **options: Any) -> Any:
    # Each particle has its own statistics, even in a frozen backbone. While they agree, it runs once for all.
    shared = not any(is_batched(each) for each in (input, *options.values()) if isinstance(each, Tensor))
    if options["training"] or not shared or running_mean is None or running_var is None:
        return NotImplemented
    stacks = [level.unwrap(running_mean), level.unwrap(running_var)]
    if any(stack.requires_grad or not torch.equal(stack[1:], stack[:-1]) for stack in stacks):
        return NotImplemented
    return F.batch_norm(input, stacks[0][0], stacks[1][0], **options)


def _cross_entropy(level: Level, input: Tensor, target: Tensor, label_smoothing: Any = 0.0, **options: Any) -> Any:
    if isinstance(label_smoothing, Tensor):
        # A searched value. The loss is linear in it.
        hard, flat = (_cross_entropy(level, input, target, value, **options) for value in (0.0, 1.0))
        return hard + label_smoothing * (flat - hard)
    if torch.is_autocast_enabled(input.device.type) and input.element_size() < 4:
        input = input.float()  # vmap's decomposition skips autocast's promotion
    plain = all(options.get(name) is None for name in ("weight", "size_average", "reduce"))
    if not (plain and is_batched(input) and input.dim() == 2 and target.dtype == torch.int64):
        return F.cross_entropy(input, target, label_smoothing=label_smoothing, **options)
    ignored, reduction = options.get("ignore_index", -100), options.get("reduction", "mean")
    logits, targets = level.unwrap(input).mT, level.unwrap(target)
    losses = F.cross_entropy(logits, targets, ignore_index=ignored, reduction="none", label_smoothing=label_smoothing)
    if reduction != "none":
        losses = losses.sum(1)
    return level.wrap(losses / (targets != ignored).sum(1) if reduction == "mean" else losses)


def _embedding(level: Level, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Any:
    if padding_idx is None or not is_batched(weight):
        return NotImplemented
    # vmap joins the particles' tables, and then keeps the gradient from the first one's padding row alone.
    rows = F.embedding(input, weight, **options)
    return torch.where((input == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)


def _argmax(level: Level, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    # `argmax` is slow across the layout that `_linear` leaves. Both give the first of equal maxima.
    return input.max(dim, keepdim).indices if dim is not None and is_batched(input) else NotImplemented


def _view(level: Level, tensor: Tensor, *shape: Any, **kwargs: Any) -> Any:
    # The layouts above are not the ones for which the model's `view` calls were written.
    if kwargs or not is_batched(tensor) or isinstance(shape[0], torch.dtype):
        return NotImplemented
    return tensor.reshape(*shape)


def _requires_grad(level: Level, tensor: Tensor) -> Any:
    # A batched tensor always says False, which would empty a penalty over the trainable parameters.
    return level.unwrap(tensor).requires_grad if is_batched(tensor) else NotImplemented


_KERNELS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.conv2d: _conv2d,
    F.batch_norm: _batch_norm,
    F.embedding: _embedding,
    F.cross_entropy: _cross_entropy,
    Tensor.view: _view,
    Tensor.argmax: _argmax,
    torch.argmax: _argmax,
    Tensor.requires_grad.__get__: _requires_grad,  # type: ignore[attr-defined]
    **{pool: partial(_pool2d, pool) for pool in (F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d)},
}
_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)


@lru_cache(maxsize=4096)
def _may_draw(name: str) -> bool:
    return bool(_RANDOM.search(name))


class Lowering(TorchFunctionMode):
    """Reroutes the calls of an unmodified step. Being active also turns off attention's fused inference path."""

    def __init__(self, level: Level, draws: KeyedDraws) -> None:
        super().__init__()
        self._level, self._draws = level, draws

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kernel := _KERNELS.get(func):
            result = kernel(self._level, *args, **kwargs)
            if result is not NotImplemented:
                return result
        elif _may_draw(getattr(func, "__name__", "")):
            if func in _ATTENTION:
                with sdpa_kernel(SDPBackend.MATH), self._draws:
                    return func(*args, **kwargs)
            with self._draws:
                return func(*args, **kwargs)
        return func(*args, **kwargs)
