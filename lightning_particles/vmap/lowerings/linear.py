"""Linear layers, and the calls that follow them and would be slow or wrong in their layout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_particles.runtime.pytorch import is_batched
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.lowerings import lowers
from lightning_particles.vmap.products import onednn_product, suits_onednn


@lowers(F.linear, sample=lambda op, random: op(random(5, 3), random(4, 3), random(4)))
def _linear(axis: Axis, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dim() != 2:
        return NotImplemented
    if not is_batched(weight):
        return _with_one_weight(axis, input, weight, bias)
    # Features come before examples in memory, so the weights and their gradients are used as stored, with no copy.
    weights = axis.unwrap(weight)
    size, outputs, inputs = weights.shape
    biases = None if bias is None else axis.unwrap(bias)
    is_table = input.dim() == 2
    if is_batched(input):
        columns = (axis.unwrap(input) if is_table else axis.unwrap(input).reshape(size, -1, inputs)).mT
        result = affine(weights, columns, biases)
    else:
        rows = weights.reshape(-1, inputs)
        columns = (input if is_table else input.reshape(-1, inputs)).mT
        result = _add_product(None if biases is None else biases.reshape(-1, 1), rows, columns).view(size, outputs, -1)
    result = result.mT
    return axis.wrap(result if is_table else result.view(size, *input.shape[:-1], outputs))


def _with_one_weight(axis: Axis, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """That of a single team, or a frozen one. All rows are then one large batch."""
    if not is_batched(input) or not input.dim():
        return NotImplemented
    if not suits_onednn(input, weight.mT, axis.size * input.shape[:-1].numel()):
        return NotImplemented
    inputs = axis.unwrap(input)
    result = axis.wrap(onednn_product(inputs.flatten(0, -2), weight.mT).unflatten(0, inputs.shape[:-1]))
    return result if bias is None else result + bias


@lowers(F.cross_entropy, sample=lambda op, random: op(random(5, 3), random(5, 3).argmax(1), ignore_index=0))
def _cross_entropy(axis: Axis, /, input: Tensor, target: Tensor, label_smoothing: Any = 0.0, **options: Any) -> Any:
    if isinstance(label_smoothing, Tensor):
        # A searched value. The loss is linear in it.
        hard, flat = (_cross_entropy(axis, input, target, value, **options) for value in (0.0, 1.0))
        return hard + label_smoothing * (flat - hard)
    if torch.is_autocast_enabled(input.device.type) and input.element_size() < 4:
        input = input.float()  # vmap's decomposition skips autocast's promotion
    plain = all(options.get(name) is None for name in ("weight", "size_average", "reduce"))
    if not (plain and is_batched(input) and input.dim() == 2 and target.dtype == torch.int64):
        return F.cross_entropy(input, target, label_smoothing=label_smoothing, **options)
    ignored = options.get("ignore_index", -100)
    reduction = options.get("reduction", "mean")
    logits, targets = axis.unwrap(input).mT, axis.unwrap(target)
    losses = F.cross_entropy(logits, targets, ignore_index=ignored, reduction="none", label_smoothing=label_smoothing)
    if reduction != "none":
        losses = losses.sum(1)
    return axis.wrap(losses / (targets != ignored).sum(1) if reduction == "mean" else losses)


@lowers(F.mse_loss, sample=lambda op, random: op(random(5, 3), random(5, 3)))
def _mse_loss(axis: Axis, /, input: Tensor, target: Tensor, *args: Any, **options: Any) -> Any:
    if is_batched(input) == is_batched(target):
        return NotImplemented
    # vmap would leave a shared argument to broadcasting, which the kernel of MPS refuses.
    return F.mse_loss(*axis.wrap_all(axis.unwrap_all((input, target))), *args, **options)


@lowers(torch.argmax, Tensor.argmax, sample=lambda op, random: op(random(5, 3), axis=1))
def _argmax(axis: Axis, /, input: Tensor, dim: int | None = None, keepdim: bool = False, **numpy_names: Any) -> Any:
    dim, keepdim = numpy_names.pop("axis", dim), numpy_names.pop("keepdims", keepdim)
    if dim is None or numpy_names or not is_batched(input):
        return NotImplemented
    # `argmax` is slow across the layout that `_linear` leaves. Both give the first of equal maxima.
    return input.max(dim, keepdim).indices


def affine(weight: Tensor, columns: Tensor, bias: Tensor | None) -> Tensor:
    return _add_product(None if bias is None else bias.unsqueeze(2), weight, columns)


def _add_product(bias: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if suits_onednn(left, right, left.shape[-2]):
        result = onednn_product(left, right)
        return result if bias is None else result + bias
    if left.dim() == 2:
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
    return torch.bmm(left, right) if bias is None else torch.baddbmm(bias, left, right)
